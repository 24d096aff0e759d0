"""Derivative and batching rules for a compiled solve, `y = F(x)`.

Two families of kernels give every derivative: the tangent `Dᵏ F [v₁, ..., vₖ]`, and the adjoint
`ȳ Dᵏ⁺¹ F [v₁, ..., vₖ, ·]`. Both are linear in each `v` and in `ȳ`, and derivatives are symmetric.
So a derivative of either, in either mode, is in one of the two again, and one autograd node has
them all. `vmap` becomes an axis of groups.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from backsweep import _torch
from backsweep.ode._adjoints._node import FIRST_ORDER
from backsweep.ode._compiled._kernels import (
    COTANGENT,
    GROUP,
    POINT,
    Operands,
    SolveKernels,
)
from backsweep.ode._stepping._outputs import Outputs
from backsweep.recurrence import fold_into_groups, wanted_gradients

_Named = Mapping[str, Tensor]


@dataclass(slots=True)
class _Call:
    """The solve itself if `order` is 0 and nothing is wanted; else a tangent or an adjoint."""

    kernels: SolveKernels
    keys: tuple[tuple[int, str], ...]  # of the operands
    order: int
    wanted: tuple[str, ...]  # the inputs whose gradients an adjoint gives

    @property
    def is_solve(self) -> bool:
        return not (self.order or self.wanted)

    @property
    def results(self) -> Sequence[str]:
        if self.is_solve and self.kernels.plan.is_mapped:
            return *Outputs._fields, *self.kernels.plan.constant_results
        return self.wanted or Outputs._fields


def solve_with_rules(kernels: SolveKernels, inputs: _Named) -> dict[str, Tensor]:
    """Return the results, given those of the solve's tensors that are differentiated or mapped."""
    found = _derivative(kernels, {POINT: inputs}, ())
    return found if kernels.plan.is_mapped else found | kernels.constants


def _derivative(
    kernels: SolveKernels, operands: Operands, wanted: Sequence[str]
) -> dict[str, Tensor]:
    """Directions are numbered anew, in an order that lets equal patterns share a kernel."""
    directions = sorted((x for role, x in operands.items() if role > POINT), key=sorted)
    operands = {role: x for role, x in operands.items() if role <= POINT} | dict(
        enumerate(directions, 1)
    )
    keys = tuple((role, name) for role, tensors in operands.items() for name in tensors)
    call = _Call(kernels, keys, len(directions), tuple(wanted))
    return dict(zip(call.results, _run(call, [operands[x][name] for x, name in keys]), strict=True))


def _run(call: _Call, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    def enter(tensors: Sequence[Tensor]) -> Any:
        if _torch.in_func_transform():
            return _Solve.apply(call, *tensors)
        builds_graph = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if builds_graph or _torch.in_dual_level():
            return _torch.apply_untransformed(_Solve, call, *tensors)
        with torch.no_grad():
            return _Solve.forward(call, *map(_torch.untransformed, tensors))

    with _torch.own_saved_tensors():
        return _torch.without_legacy_vmap(enter, tensors, functools.partial(_fold, call))


def _fold(call: _Call, *arguments: Any) -> Any:
    return fold_into_groups([call.kernels.rank(*key) for key in call.keys], *arguments)


def _by_role(
    keys: Sequence[tuple[int, str]], tensors: Sequence[Tensor | None]
) -> dict[int, dict[str, Tensor]]:
    found: dict[int, dict[str, Tensor]] = {}
    for (role, name), tensor in zip(keys, tensors, strict=True):
        if tensor is not None:
            found.setdefault(role, {})[name] = tensor
    return found


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        operands = _by_role(call.keys, tensors)
        if call.is_solve:
            return call.kernels.solve(operands.get(POINT, {}))
        found = call.kernels.derivative(operands, call.order, call.wanted)
        # Forward mode cannot give a tangent to a view of what it never saw.
        return tuple(x.detach() for x in found) if _torch.in_dual_level() else found

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, *tensors = inputs
        ctx.present, ctx.keys = range(len(tensors)), ctx.call.keys
        if ctx.call.is_solve and ctx.call.kernels.plan.is_mapped:
            ctx.mark_non_differentiable(*output[len(Outputs._fields) :])
            ctx.keys, tensors = (*ctx.keys, (GROUP, "group")), [*tensors, output[-1]]
        # The kernels have their own copy of the point, so its tensors may change in place.
        ctx.point = [
            x if role == POINT else None for (role, _), x in zip(ctx.keys, tensors, strict=True)
        ]
        others = [x if point is None else None for point, x in zip(ctx.point, tensors, strict=True)]
        # The last shows a graph that is freed.
        ctx.save_for_backward(*others, output[0].new_empty(0))
        ctx.save_for_forward(*others, None)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        tensors, call = _operands_of(ctx), ctx.call
        kernels, operands = call.kernels, _by_role(ctx.keys, tensors)
        plan = kernels.plan
        if torch.is_grad_enabled() and (plan.is_interpolating or plan.checkpoints is not None):
            raise RuntimeError(FIRST_ORDER.format("create_graph=True and second derivatives"))
        given = {name: x for name, x in zip(call.results, cotangents, strict=True) if x is not None}
        needed = (
            x if need else None
            for x, need in zip(tensors, wanted_gradients(ctx, len(call.keys)), strict=False)
        )
        found: dict[tuple[int, str], Tensor] = {}
        for role, wanted in _by_role(call.keys, list(needed)).items() if given else ():
            others = {own: x for own, x in operands.items() if own != role or role == POINT}
            others[call.order + 1 if call.wanted else COTANGENT] = given
            results = _derivative(kernels, others, () if role == COTANGENT else list(wanted))
            found |= {(role, name): results[name] for name in wanted}
        if not _torch.keeps_graph():
            del ctx.call, ctx.point
        return None, *map(found.get, call.keys)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        call, totals = ctx.call, dict[str, Tensor]()
        # Without this, forward mode over forward mode silently loses its second-order terms.
        with _torch.forward_ad_enabled():
            primals = [forward_ad.unpack_dual(each, level=0)[0] for each in _operands_of(ctx)]
            operands = _by_role(ctx.keys, primals)
            for role, changes in _by_role(call.keys, tangents).items():
                changed = {**operands, call.order + 1 if role == POINT else role: changes}
                for name, term in _derivative(call.kernels, changed, call.wanted).items():
                    totals[name] = totals[name] + term if name in totals else term
        return tuple(map(totals.get, call.results))

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], call: _Call, *tensors: Tensor) -> Any:
        run = functools.partial(_run, call)
        results = tuple(_fold(call, run, tensors, dims[1:], info.batch_size))
        return results, (0,) * len(results)


def _operands_of(ctx: Any) -> list[Tensor]:
    saved = ctx.saved_tensors  # It raises if they were freed.
    return [x if point is None else point for point, x in zip(ctx.point, saved, strict=False)]
