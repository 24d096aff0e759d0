"""One-sweep rules for PyTorch's own operations.

A site is a node that applies the same weights to every token. Once each token's owner is known,
the cotangent of one backward pass gives every sample's gradient of those weights. Rules belong to
operations, not modules, so functional calls and subclasses have them too.
"""

import abc
import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Collection
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from backsweep._torch import UnsupportedTorchError, outputs_of, saved
from backsweep.kernels import send
from backsweep.per_sample._graph import LossGraph, kind_of, output_of
from backsweep.per_sample._readback import Array, Readback
from backsweep.per_sample.jacobian._blocks import DenseBlock, JacobianBlock, joined, row_norms
from backsweep.per_sample.jacobian._factored import LookupBlock, OuterBlock
from backsweep.per_sample.jacobian._sample_index import NO_OWNER, SampleIndex
from backsweep.per_sample.ownership._monitors import Cotangents, NodeMonitor, project, widened
from backsweep.per_sample.ownership._precision import convolves_in_tf32


class TapeRule(NodeMonitor):
    """A watched node that has a one-sweep rule.

    Args:
        slots: the node's edges that the rule covers and that lead to a parameter.
    """

    # Whether a token's numbers are mixed. If not, several samples may lie side by side in one.
    mixes_token = True

    def __init__(self, node: Node, slots: Collection[int]) -> None:
        super().__init__(node)
        self.slots = slots

    @property
    def rows_in(self) -> Tensor | None:
        """The layer's input, if it was saved."""
        return getattr(self, "x", None)

    @property
    def input_slots(self) -> Collection[int]:
        """The node's edges from which `rows_in` may have come."""
        return range(len(self.node.next_functions))

    def owners_of_rows_in(self, of_token: Array) -> Array:
        """Return the owners of `rows_in`, given those of the rows of the sketch."""
        return of_token

    @abc.abstractmethod
    def blocks(self, of_token: Array, count: int) -> dict[int, JacobianBlock]:
        """Return a term for each of `slots`, given the owner of each row of the sketch."""

    def request(self, readback: Readback) -> None:
        """Ask for what `blocks` will need on the host."""

    def capturing(self) -> contextlib.AbstractContextManager[object]:
        """Surround a pass whose cotangents will be given to `capture`."""
        return contextlib.nullcontext()

    def capture(self, cotangents: Cotangents) -> dict[int, Tensor]:
        """Return what `blocks` needs of a pass, in a form that vmap can return."""
        return {place: tensor for place, tensor in enumerate(cotangents) if tensor is not None}

    def restore(self, captured: dict[int, Tensor]) -> None:
        """Make `blocks` give those of the pass that `capture` saw."""
        self.cotangents = [captured.get(place) for place in range(len(self.cotangents))]


class _AtenRule(TapeRule):
    """A node with one cotangent."""

    def tokens(self, values: Tensor) -> Tensor:
        """Turn a tensor shaped like the node's result into [N, ...]."""
        return values

    def sketch(self, cotangents: Cotangents) -> Tensor:
        assert cotangents[0] is not None
        return project(self.tokens(cotangents[0]))

    def blocks(self, of_token: Array, count: int) -> dict[int, JacobianBlock]:
        assert self.cotangents[0] is not None
        cotangent = self.tokens(self.cotangents[0])
        owners = SampleIndex(of_token, count, cotangent.device)
        return {slot: self.block(slot, cotangent, owners) for slot in self.slots}

    @abc.abstractmethod
    def block(self, slot: int, cotangent: Tensor, owners: SampleIndex) -> JacobianBlock: ...

    def summed(self, slot: int, values: Tensor, owners: SampleIndex) -> JacobianBlock:
        """Return the term that is each sample's sum of `values`, [N, numbers in the weight]."""
        shape = output_of(self.node.next_functions[slot]).shape  # type: ignore[arg-type]
        return DenseBlock(owners.sum(values).reshape(owners.count, *shape))


class MatmulRule(_AtenRule):
    """`x @ weight`, or `beta * bias + alpha * x @ weight`."""

    def __init__(self, node: Node, slots: Collection[int]) -> None:
        super().__init__(node, slots)
        has_bias = kind_of(node) == "Addmm"
        self.alpha: float = saved(node, "alpha") if has_bias else 1
        self.beta: float = saved(node, "beta") if has_bias else 0
        self.x = saved(node, "mat1" if has_bias else "self") if any(slots) else None

    def block(self, slot: int, cotangent: Tensor, owners: SampleIndex) -> JacobianBlock:
        scale = self.alpha if slot else self.beta
        cotangent = cotangent if scale == 1 else cotangent * scale
        if self.x is None or not slot:
            return self.summed(slot, cotangent, owners)
        return OuterBlock.of(self.x, cotangent, owners)


class EmbeddingRule(_AtenRule):
    takes_activations = False  # A table of positions is shared by the batch.
    taken: Array  # `indices` on the host

    def __init__(self, node: Node, slots: Collection[int]) -> None:
        super().__init__(node, slots)
        self.indices = saved(node, "indices").reshape(-1).long()
        names = "weight_sym_argsize_0", "padding_idx", "scale_grad_by_freq"
        self.rows, self.padding, self.by_frequency = (saved(node, name) for name in names)

    @property
    def rows_in(self) -> Tensor:
        return self.indices  # type: ignore[no-any-return]

    def tokens(self, values: Tensor) -> Tensor:
        return values.reshape(len(self.indices), values.shape[-1])

    def request(self, readback: Readback) -> None:
        # A trace takes memory that NumPy can write to for data.
        indices = self.indices.clone() if self.indices.is_cpu else self.indices
        readback.request(functools.partial(setattr, self, "taken"), indices)

    def block(self, slot: int, cotangent: Tensor, owners: SampleIndex) -> JacobianBlock:
        rows, padding, taken = self.rows, self.padding, self.taken
        if 0 <= padding < rows:
            of_token = np.where(taken == padding, NO_OWNER, owners.on_host)
            owners = SampleIndex(of_token, owners.count, owners.device)
        if self.by_frequency:
            cotangent = cotangent / send(np.bincount(taken)[taken, None], owners.device)
        return LookupBlock(rows, self.indices, cotangent, owners, taken)


class ConvolutionRule(_AtenRule):
    def __init__(self, node: Node, slots: Collection[int]) -> None:
        super().__init__(node, slots)
        self.x, self.groups = saved(node, "input"), saved(node, "groups")
        names = "stride", "padding", "dilation", "transposed", "output_padding"
        self.geometry = {name: saved(node, name) for name in names}
        self.mixes_token = self.groups == 1

    def block(self, slot: int, cotangent: Tensor, owners: SampleIndex) -> JacobianBlock:
        if slot == 1:
            return _ConvolutionBlock(self, cotangent, owners)
        return self.summed(slot, _over_positions(cotangent), owners)


class _ConvolutionBlock(JacobianBlock):
    """A convolution's weight. The samples become further groups of one convolution."""

    splits_rows = False

    def __init__(self, rule: ConvolutionRule, cotangent: Tensor, owners: SampleIndex) -> None:
        shape = output_of(rule.node.next_functions[1]).shape  # type: ignore[arg-type]
        super().__init__(owners.count, shape, rule.x.device)
        self.x, self.cotangent, self.owners = rule.x, cotangent, owners
        self.groups, self.geometry = rule.groups, rule.geometry
        self.skips_tokens = not owners.is_grid

    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        dtype = torch.promote_types(out.dtype, torch.float32)
        x, cotangent = (
            self.owners.gather(tensor, samples).transpose(0, 1).flatten(1, 2).to(dtype)
            for tensor in (self.x, self.cotangent)
        )
        gradients = self._gradient(x, cotangent, len(out))
        out.copy_(gradients.reshape(len(out), self.rows, self.columns)[:, rows])

    def weighted(self, weights: Tensor) -> Tensor:
        if self._is_rounded(weights.dtype):
            return super().weighted(weights)
        cotangent = self.owners.scale(self.cotangent.to(weights.dtype), weights)
        return self._gradient(self.x.to(weights.dtype), cotangent, 1).reshape(self.rows, -1)

    def for_two_passes(self, dtype: torch.dtype) -> JacobianBlock:
        is_small = 3 * self.numbers < self.x.numel() + self.cotangent.numel()
        return DenseBlock(self.dense(dtype)) if is_small and not self.skips_tokens else self

    def uncancelled_norms(self, dtype: torch.dtype) -> Tensor | None:
        if self._is_rounded(dtype):
            return None
        # Each number of one factor meets `columns` numbers of the other, which is cut in patches.
        patched = self.cotangent if self.geometry["transposed"] else self.x
        norms = self.owners.norm(row_norms(self.x, dtype) * row_norms(self.cotangent, dtype))
        return norms * math.sqrt(self.columns / math.prod(patched.shape[1:]))

    def _is_rounded(self, dtype: torch.dtype) -> bool:
        """Whether a weighted cotangent would round so differently as to spoil a clipped norm."""
        return dtype == torch.float32 and convolves_in_tf32(self.device)

    def _gradient(self, x: Tensor, cotangent: Tensor, copies: int) -> Tensor:
        weight = x.new_empty(copies * self.rows, *self.shape[1:])  # Only its shape is read.
        wanted = False, True, False
        return torch.ops.aten.convolution_backward(  # type: ignore[no-any-return]
            cotangent, x, weight, None, *self.geometry.values(), copies * self.groups, wanted
        )[1]


class NormalisationRule(_AtenRule):
    """`normalised * weight + bias`, in a layer, RMS, group or batch norm."""

    def __init__(self, node: Node, slots: Collection[int]) -> None:
        super().__init__(node, slots)
        kind, self.x = kind_of(node), saved(node, "input")
        self.per_channel = "Layer" not in kind and "Rms" not in kind
        self.mixes_token = not self.per_channel
        if not self.per_channel:
            self.width = math.prod(saved(node, "normalized_shape"))
        if "Rms" in kind:
            self.scale = saved(node, "result1")
            self.mean = torch.zeros_like(self.scale)
        elif "Batch" in kind and ("NoTraining" in kind or not saved(node, "training")):
            eps = saved(node, "eps" if kind.startswith("Native") else "epsilon")
            variance = widened(saved(node, "running_var"))
            self.mean, self.scale = saved(node, "running_mean"), (variance + eps).rsqrt()
        else:
            self.mean, self.scale = saved(node, "result1"), saved(node, "result2")
        # A view of the input whose middle axis is that of the statistics.
        self.layout = len(self.x) if "Batch" in kind else 1, self.mean.numel(), -1

    def tokens(self, values: Tensor) -> Tensor:
        return values if self.per_channel else values.reshape(-1, self.width)

    def block(self, slot: int, cotangent: Tensor, owners: SampleIndex) -> JacobianBlock:
        if slot == 1:
            x = widened(self.x).reshape(self.layout)
            normalised = (x - self.mean.reshape(-1, 1)).mul_(self.scale.reshape(-1, 1))
            cotangent = normalised.reshape(cotangent.shape).mul_(cotangent)
        return self.summed(slot, _over_positions(cotangent), owners)


class BroadcastRule(_AtenRule):
    """An operand that is repeated along some axes, each place on which is a token."""

    takes_activations = mixes_token = False

    def __init__(self, node: Node, slots: Collection[int], shape: list[int]) -> None:
        super().__init__(node, slots)
        result = outputs_of(node)[0].shape
        shape = [1] * (len(result) - len(shape)) + shape
        # Each axis is split in two, copies and then the operand's own, which also covers `repeat`.
        self.split = [
            n for whole, own in zip(result, shape, strict=True) for n in (whole // own, own)
        ]
        self.order = [*range(0, len(self.split), 2), *range(1, len(self.split), 2)]
        self.width = math.prod(shape)

    def tokens(self, values: Tensor) -> Tensor:
        return values.reshape(self.split).permute(self.order).reshape(-1, self.width)

    def block(self, slot: int, cotangent: Tensor, owners: SampleIndex) -> JacobianBlock:
        if kind_of(self.node) not in ("Expand", "Repeat"):
            # The node returns a gradient for each element, and leaves the sum to the engine.
            cotangent = self.tokens(self.node(self.cotangents[0])[slot])  # type: ignore[operator]
        return self.summed(slot, cotangent, owners)


class FusedCellRule(TapeRule):
    """The gates of torch's LSTM or GRU cell on a GPU, where one kernel also adds the biases."""

    GATES: ClassVar = {3: 0, 4: 1}  # from the slot of each bias to that of the gates it is added to

    def sketch(self, cotangents: Cotangents) -> Tensor:
        return project(joined([each for each in cotangents if each is not None], 1))

    def blocks(self, of_token: Array, count: int) -> dict[int, JacobianBlock]:
        gradients = self.node(*self.cotangents)  # type: ignore[operator]
        gates = {slot: gradients[self.GATES[slot]] for slot in self.slots}
        return {
            s: DenseBlock(SampleIndex(of_token, count, g.device).sum(g)) for s, g in gates.items()
        }


def _over_positions(values: Tensor) -> Tensor:
    return values if values.ndim == 2 else widened(values).flatten(2).sum(2)


_NORMALISATIONS = (
    *("NativeLayerNorm", "FusedRmsNorm", "NativeGroupNorm"),
    *("NativeBatchNorm", "NativeBatchNormLegitNoTraining", "CudnnBatchNorm", "MiopenBatchNorm"),
)
_RULES: dict[str, tuple[type[TapeRule], tuple[int, ...]]] = {
    "Addmm": (MatmulRule, (0, 2)),
    "Mm": (MatmulRule, (1,)),
    "Embedding": (EmbeddingRule, (0,)),
    "Convolution": (ConvolutionRule, (1, 2)),
    **dict.fromkeys(("ThnnFusedLstmCell", "ThnnFusedGruCell"), (FusedCellRule, (3, 4))),
    **dict.fromkeys(_NORMALISATIONS, (NormalisationRule, (1, 2))),
}
_BROADCASTS = {"Add", "Sub", "Mul", "Div", "Addcmul", "Where", "PreluKernel", "Expand", "Repeat"}


def aten_rules(
    graph: LossGraph, node: Node, activations: Collection[Node | None]
) -> list[TapeRule]:
    """Return the sites at `node`, if it has any. `activations` have another site upstream."""
    kind, edges = kind_of(node), graph.edges[node]
    if not (kind in _RULES or kind in _BROADCASTS) or isinstance(
        node, BackwardCFunction
    ):  # a namesake
        return []
    result = outputs_of(node)[0]
    if result.is_nested_tensor or not result.dtype.is_floating_point or 0 in result.shape:
        return []
    operands = {
        slot: output_of((child, number)).shape
        for slot, (child, number) in enumerate(edges)
        if child is not None and child in graph.edges
    }
    if kind in _BROADCASTS:
        repeated: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for slot, shape in operands.items():
            is_statistic = edges[slot][0] in activations and shape[-1:] != result.shape[-1:]
            if math.prod(shape) < math.prod(result.shape) and not is_statistic:
                repeated[*shape].append(slot)
        return [BroadcastRule(node, slots, list(shape)) for shape, slots in repeated.items()]
    if kind == "Addmm" and operands.get(0) not in (result.shape[1:], [1, result.shape[1]]):
        operands.pop(0, None)  # not a bias
    rule_type, slots = _RULES[kind]
    if rule_type is FusedCellRule:  # The node gives no gradient to gates that need none.
        slots = tuple(slot for slot in slots if edges[FusedCellRule.GATES[slot]][0] is not None)
    if not (present := [slot for slot in slots if slot in operands]):
        return []
    try:
        rule = rule_type(node, present)
    except (AttributeError, UnsupportedTorchError):  # It has other names for what is saved.
        return []
    x = getattr(rule, "x", None)
    return [rule] if x is None or x.layout == torch.strided else []
