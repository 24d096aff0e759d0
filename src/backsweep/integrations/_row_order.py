"""Checking that row i is the same sample in every module that Opacus hooks.

Opacus clips row i of all the gradients together. If a model sorts its rows around one layer, a
sample is spread over two clipped rows, and the bound on its influence is lost.

After each forward pass, random cotangents go back from those modules twice: plain, and with each
row scaled by a factor of its own. Every module's row i must then have been scaled by factor i.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from backsweep._eager import eagerly
from backsweep._torch_private import tree_leaves


class _Site(NamedTuple):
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
        self._sites: list[_Site] | None = None
        self.is_probing = False
        hooks = [
            module.register_forward_hook(self._after_module)
            for module in opacus.iterate_submodules(model)
            if not isinstance(module, nn.RNNBase) and type(module).__name__ != "RNNLinear"
        ]
        hooks += (
            model.register_forward_pre_hook(self._start),
            model.register_forward_hook(self._end),
        )
        opacus.autograd_grad_sample_hooks.extend(hooks)  # so that they are removed with its own

    def add(self, module: nn.Module, result: Tensor, samples: Tensor, batch: int) -> None:
        if self._sites is not None and result.requires_grad and result.is_floating_point():
            edge = get_gradient_edge(result)
            self._sites.append(_Site(self._names[module], edge, result.detach(), samples, batch))

    def _add_rows(self, module: nn.Module, result: Tensor) -> None:
        axis = 0 if self._opacus.batch_first else 1
        if result.ndim > axis:
            rows = torch.arange(result.shape[axis], device=result.device)
            self.add(module, result, rows.view(-1, *[1] * (result.ndim - axis - 1)), len(rows))

    def _start(self, *_: object) -> None:
        self._sites = [] if torch.is_grad_enabled() and self._opacus.hooks_enabled else None

    @eagerly
    def _after_module(self, module: nn.Module, _: object, result: object) -> None:
        if isinstance(result, Tensor):
            self._add_rows(module, result)

    @eagerly
    def _end(self, model: nn.Module, _: object, results: object) -> None:
        if self._sites and model.training:
            batch = self._sites[0].batch
            for each in tree_leaves(results):
                # Only its size can show an output's batch axis.
                is_shown = isinstance(each, Tensor) and each.shape.count(batch) == 1
                if is_shown and (self._opacus.batch_first or each.ndim > 2):
                    self._add_rows(model, each)
        sites, self._sites = self._sites or [], None
        sites = [site for site in sites if site.batch == sites[0].batch > 1]
        if len(sites) < 2 or not model.training:
            return
        self._opacus.disable_hooks()
        self.is_probing = True
        try:
            name = _first_out_of_order(sites)
        finally:
            self.is_probing = False
            self._opacus.enable_hooks()
        if name:
            raise ValueError(
                f"Row i of {name} reaches other rows later on, so Opacus would clip parts of "
                "different samples together. If rows are sorted by length, leave them in order, "
                "and pass lengths= or pack with enforce_sorted=False. Nothing may mix samples."
            )


def _first_out_of_order(sites: list[_Site]) -> str | None:
    batch, generator = sites[0].batch, torch.Generator().manual_seed(0)
    seeds = [torch.randn(s.like.shape, generator=generator, device="cpu").to(s.like) for s in sites]

    def arriving(factors: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return what reaches each site from later ones, and the factors of its elements."""
        scales = [factors.to(site.like)[site.samples] for site in sites]
        scaled = [seed * scale for seed, scale in zip(seeds, scales, strict=True)]
        edges: Any = [site.edge for site in sites]
        totals = torch.autograd.grad(edges, edges, scaled, retain_graph=True)
        return [(t - own, s) for t, own, s in zip(totals, scaled, scales, strict=True)]

    # Powers of two scale exactly. Their number is a prime, which no pattern of rows shares.
    rows = torch.arange(batch, device="cpu")
    codes = rows % (11 if any(site.like.dtype == torch.float16 for site in sites) else 61)
    plain, coded = arriving(torch.ones_like(rows)), arriving((-1) ** codes * 2 ** (codes // 2))
    if not any(
        before.numel() and (after / scale - before).abs().max() > 0.01 * before.abs().max()
        for (before, _), (after, scale) in zip(plain, coded, strict=True)
    ):
        return None
    # A backward pass that is not linear does that too. Zeros settle it, at more cost.
    for bit in range((batch - 1).bit_length()):
        for side in 0, 1:
            for site, (values, scale) in zip(sites, arriving(rows >> bit & 1 == side), strict=True):
                if (values.nan_to_num() * (1 - scale)).any():
                    return site.name
    return None
