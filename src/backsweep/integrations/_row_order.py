"""Checking that row i is the same sample in every module that Opacus hooks.

Opacus clips row i of all the gradients together. If a model sorts its rows around one layer, a
sample is split over two clipped rows, and the bound on its influence is lost.

After each forward pass, random cotangents go back from those modules twice: plain, and with each
row scaled by a factor of its own. Every module's row i must then have been scaled by factor i.

The same hooks check that a cell's parameters are used only where their gradients are counted once.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from backsweep._dynamo import dynamo_disabled
from backsweep._torch import is_opaque_to_torch, leaf_of, tree_leaves, walk
from backsweep.kernels import send
from backsweep.nn import Recurrence
from backsweep.nn._opacus import USE_THE_TAPE, in_prepared_cell

_ATTRIBUTE = "_backsweep_row_order"  # on the object that holds Opacus's hooks
_PROXY = "backsweep.proxy"


class _HookedOutput(NamedTuple):
    name: str
    edge: GradientEdge  # The tensor itself may be changed in place later.
    like: Tensor
    samples: Tensor  # the sample of each element, by broadcasting
    batch: int


class RowOrder:
    """The check for one model. `opacus` is the object that holds Opacus's hooks."""

    def __init__(self, opacus: Any) -> None:
        self._opacus, model = opacus, opacus._module
        self._names = {module: path or "the model" for path, module in model.named_modules()}
        self._outputs: list[_HookedOutput] | None = None
        self._axis, self._input = 0 if opacus.batch_first else 1, torch.Size()
        self.is_probing = False
        modules = list(opacus.iterate_submodules(model))
        others = [module for module in modules if not isinstance(module, Recurrence)]
        # A parameter that is tied to one of another module has a use there too.
        elsewhere = {p for module in others for p in module.parameters()}
        of_cells = {p for module in modules for p in module.parameters()} - elsewhere
        self._of_cells = {p: name for name, p in model.named_parameters() if p in of_cells}
        hooks = [
            module.register_forward_hook(self._after_module)
            for module in others
            if not isinstance(module, nn.RNNBase) and type(module).__name__ != "RNNLinear"
        ]
        if any(isinstance(module, Recurrence) for module in self._names):
            hooks += [module.register_forward_pre_hook(self._before_module) for module in modules]
        hooks += (
            model.register_forward_pre_hook(self.start),
            model.register_forward_hook(self._end),
        )
        opacus.autograd_grad_sample_hooks.extend(hooks)  # so that they are removed with its own

    def add(self, module: nn.Module, result: Tensor, samples: Tensor, batch: int) -> None:
        if self._outputs is not None:
            self._outputs += _hooked(self._names[module], result, samples, batch)

    def start(self, _: nn.Module, arguments: object) -> None:
        self._outputs = [] if torch.is_grad_enabled() and self._opacus.hooks_enabled else None
        self._input = _first_tensor(arguments).shape

    @dynamo_disabled
    def _before_module(self, module: nn.Module, _: object) -> None:
        if in_prepared_cell.get():
            raise ValueError(
                f"A cell calls {self._names[module]}, which Opacus hooks as a module of its own, "
                "so its gradients would be miscounted. Make it a submodule of the cell alone. To "
                "share it, give the cell a second module with the same parameters."
            )

    @dynamo_disabled
    def _after_module(self, module: nn.Module, _: object, result: object) -> None:
        if self._outputs is not None and isinstance(result, Tensor) and result.ndim > self._axis:
            self.add(module, result, _rows_along(result, self._axis), result.shape[self._axis])

    @dynamo_disabled
    def _end(self, model: nn.Module, _: object, results: object) -> None:
        outputs, self._outputs, output = self._outputs, None, _first_tensor(results)
        if not (outputs and model.training):
            return
        self._check_cells_parameters(outputs, results)
        self._check_folding(outputs, output.shape)
        batch = outputs[0].batch
        outputs = [each for each in outputs if each.batch == batch > 1]
        # Only sizes show the output's batch axis, so one reading that fits is enough.
        is_shown = (
            output.shape[self._axis : self._axis + 1] == (batch,) and output.ndim > 2 * self._axis
        )
        axes = [axis for axis, size in enumerate(output.shape) if is_shown and size == batch > 1]
        ends = (_hooked("the model", output, _rows_along(output, axis), batch) for axis in axes)
        readings = [outputs + end for end in ends if end] or [outputs]
        self._opacus.disable_hooks()
        self.is_probing = True
        try:
            names = list(itertools.takewhile(bool, map(_first_out_of_order, readings)))
        finally:
            self.is_probing = False
            self._opacus.enable_hooks()
        if len(names) == len(readings):
            raise ValueError(
                f"Row i of {names[0]} reaches other rows later on, so Opacus would clip parts of "
                "different samples together. If rows are sorted by length, leave them in order, "
                "and pass lengths= or pack with enforce_sorted=False. Otherwise check batch_first, "
                "in the layers and in Opacus, and look for anything that mixes samples."
            )

    def _check_cells_parameters(self, outputs: list[_HookedOutput], results: object) -> None:
        if not self._of_cells:
            return
        ends = tree_leaves(results, is_leaf=is_opaque_to_torch)
        roots = [get_gradient_edge(x).node for x in ends if getattr(x, "requires_grad", False)]
        roots += [each.edge.node for each in outputs]
        for node in walk(roots, stop=lambda node: _PROXY in node.metadata):  # type: ignore[operator]
            if name := self._of_cells.get(leaf_of(node)):
                raise ValueError(
                    f"{name} is used outside its Recurrence, where Opacus would miss its gradient. "
                    "Use it in the cell alone: an initial state where the cell's state is None. "
                    f"Or tie it to the parameter of a second module, {USE_THE_TAPE}"
                )

    def _check_folding(self, outputs: list[_HookedOutput], output: torch.Size) -> None:
        sizes = {shape[self._axis : self._axis + 1] for shape in (self._input, output)}
        batch = sizes.pop()
        if sizes or not batch or not batch[0]:
            return
        for each in outputs:
            if each.batch % batch[0] == 0 and each.batch not in (0, *self._input[:2]):
                raise ValueError(
                    f"{each.name} ran on {each.batch} rows, but the model's input and output have "
                    f"{batch[0]} samples. Opacus would clip each row, not each sample. Give every "
                    f"module a row for each sample, {USE_THE_TAPE}"
                )


def row_order_of(opacus: Any) -> RowOrder:
    if _ATTRIBUTE not in vars(opacus):
        vars(opacus)[_ATTRIBUTE] = RowOrder(opacus)
    return vars(opacus)[_ATTRIBUTE]  # type: ignore[no-any-return]


def mark_proxy(parameters: Tensor) -> None:
    """Note the use of a layer's parameters whose gradient Opacus gets."""
    if (node := parameters.grad_fn) is not None:
        node.metadata[_PROXY] = True  # type: ignore[index]


def find_opacus(model: nn.Module, arguments: object) -> None:
    """A forward pre-hook that starts the check if no layer has, since all of ours are frozen."""
    for handle in getattr(model, "autograd_grad_sample_hooks", ())[:1]:
        opacus = getattr(handle.hooks_dict_ref().get(handle.id), "__self__", None)
        if hasattr(opacus, "capture_backprops_hook") and _ATTRIBUTE not in vars(opacus):
            row_order_of(opacus).start(model, arguments)


def _first_tensor(structure: object) -> Tensor:
    """Return a 0-d tensor if there is none."""
    leaves = tree_leaves(structure, is_leaf=is_opaque_to_torch)
    return next((each for each in leaves if isinstance(each, Tensor)), torch.empty(()))


def _rows_along(result: Tensor, axis: int) -> Tensor:
    """Return each element's index on `axis`, by broadcasting."""
    rows = torch.arange(result.shape[axis], device=result.device)
    return rows.view(-1, *[1] * (result.ndim - axis - 1))


def _hooked(name: str, result: Tensor, samples: Tensor, batch: int) -> list[_HookedOutput]:
    if not (result.requires_grad and result.is_floating_point()):
        return []
    return [_HookedOutput(name, get_gradient_edge(result), result.detach(), samples, batch)]


def _first_out_of_order(outputs: list[_HookedOutput]) -> str | None:
    if len(outputs) < 2:
        return None
    batch, devices = outputs[0].batch, {each.like.device for each in outputs}
    generators = {device: torch.Generator(device).manual_seed(0) for device in devices}
    seeds = [
        each.like.new_empty(each.like.shape).normal_(generator=generators[each.like.device])
        for each in outputs
    ]

    def arriving(factors: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return what reaches each output from later ones, and the factors of its elements."""
        scales = [send(factors.to(s.like.dtype), s.like.device)[s.samples] for s in outputs]
        scaled = [seed * scale for seed, scale in zip(seeds, scales, strict=True)]
        edges: Any = [each.edge for each in outputs]
        totals = torch.autograd.grad(edges, edges, scaled, retain_graph=True)
        return [(t - own, s) for t, own, s in zip(totals, scaled, scales, strict=True)]

    # Powers of two scale exactly. Their number is a prime, which no pattern of rows shares.
    rows = torch.arange(batch, device="cpu")
    codes = rows % (11 if any(each.like.dtype == torch.float16 for each in outputs) else 61)
    plain, coded = arriving(torch.ones_like(rows)), arriving((-1) ** codes * 2 ** (codes // 2))
    mismatches = [
        (after / scale - before).abs().max() > 0.01 * before.abs().max()
        for (before, _), (after, scale) in zip(plain, coded, strict=True)
        if before.numel()
    ]
    if not sum(mismatch.to(outputs[0].like.device) for mismatch in mismatches):  # one wait for all
        return None
    # A backward pass that is not linear does that too. Zeros settle it, at more cost.
    for bit in range((batch - 1).bit_length()):
        for side in 0, 1:
            arrived = arriving(rows >> bit & 1 == side)
            for each, (values, scale) in zip(outputs, arrived, strict=True):
                if (values.nan_to_num() * (1 - scale)).any():
                    return each.name
    return None
