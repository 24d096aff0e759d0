"""Second derivatives of a `Backprop` solve whose field has kinks.

A first derivative does not notice when a kink is crossed, but a second does, so it needs an event
at each. That is too slow to do for nothing, and only the backward pass learns of `create_graph`.
Such a pass therefore solves again, with every kink located, and differentiates that solve.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep.ode._autodiff._row_derivatives import Substitution
from backsweep.ode._host_sync import largest
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._definition import SAVES, STOPS, Problem
from backsweep.ode._solution import SolveError
from backsweep.ode._stepping._outputs import Outputs

_CHANGED = (
    "A second derivative through the kinks of f solves again in the backward pass, and f or a "
    "callback has changed since the solve. Take the gradient first, or use torch.func."
)


def solved_again_for_graphs(
    outputs: Outputs,
    problem: Problem,
    u0: Tensor,
    captured: Sequence[Tensor],
    solve: Callable[[Problem, Tensor], Outputs],
) -> Outputs:
    """Return `outputs`, for which `solve(problem, u0)` stands in under `create_graph=True`."""
    tables = problem.tables
    inputs = [u0, problem.clock.start, *tables.values(), *captured]

    def pull_back(cotangents: Sequence[Tensor]) -> Sequence[Tensor | None]:
        # One input may be made of another, so each is differentiated through a view of its own.
        u, start, *others = views = [each.view_as(each) for each in inputs]
        own = dict(zip(tables, others, strict=False))
        swaps = dict(zip(map(id, captured), others[len(tables) :], strict=True))

        def call(function: RowFunction, *arguments: Tensor) -> Tensor:
            with Substitution(lambda tensor: swaps.get(id(tensor), tensor)):
                return function(*arguments)

        again = dataclasses.replace(
            problem,
            clock=problem.clock._replace(start=start),
            stops=problem.stops._replace(given=own.pop(STOPS)),
            saves=problem.saves._replace(given=own.pop(SAVES)),
            values=own,
        )
        found = solve(again.with_functions(problem.given.through(call)), u)
        _refuse_changes(problem, expected, found)
        wanted = [each for each in views if each.requires_grad]
        gradients = iter(
            torch.autograd.grad(found, wanted, cotangents, None, True, allow_unused=True)
        )
        return [next(gradients) if each.requires_grad else None for each in views]

    expected = Outputs(*(each.detach() for each in outputs))
    return Outputs(*_SolveAgainForGraphs.apply(pull_back, *outputs, *inputs))


def _refuse_changes(problem: Problem, expected: Outputs, found: Outputs) -> None:
    if any(a.shape != b.shape for a, b in zip(expected, found, strict=True)):
        raise SolveError(_CHANGED)
    peak = expected.u.abs().amax(1, keepdim=True).expand_as(expected.u)
    distance = problem.tolerance.ratio(found.u.detach() - expected.u, peak, peak)
    if largest(distance > 1e3)[0]:
        raise SolveError(_CHANGED)


class _SolveAgainForGraphs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pull_back: Any, *tensors: Tensor) -> Any:
        count = len(Outputs._fields)
        ctx.pull_back, ctx.others = pull_back, len(tensors) - count
        return tuple(each.clone() for each in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return None, *cotangents, *[None] * ctx.others
        return None, *[None] * len(cotangents), *ctx.pull_back(cotangents)
