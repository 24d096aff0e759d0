"""Gradients under `create_graph=True`, from a solve that is repeated as one graph.

Only the backward pass learns of `create_graph`. The discrete adjoint has kept no graph by then. And
`Backprop` has passed over the field's kinks, which a first derivative does not notice. A second one
does, so it needs an event at each, and that is too slow to do for nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._torch import edge_of, frontier, walk
from backsweep.ode._autodiff._captures import HIDDEN, is_hooked
from backsweep.ode._autodiff._row_derivatives import Substitution
from backsweep.ode._host_sync import largest
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._definition import SAVES, STOPS, Problem
from backsweep.ode._solution import SolveError
from backsweep.ode._stepping._outputs import Outputs

SolveWithGraph = Callable[[Problem, Tensor], Outputs]

_CHANGED = (
    "A second derivative solves again in the backward pass, and has found another solution: f or a "
    "callback has changed since the solve, or the problem is chaotic. Take the gradient before any "
    "change, or use torch.func."
)


def inputs_of(problem: Problem, u0: Tensor, captured: Sequence[Tensor]) -> list[Tensor]:
    """Return all that a solve is differentiated in."""
    tables = [table for table in problem.tables.values() if table.requires_grad]
    return [problem.clock.start[:, 0].expand(len(u0)), u0, *tables, *captured]


def gradients_with_graph(
    problem: Problem,
    inputs: Sequence[Tensor],
    expected: Outputs,
    solve: SolveWithGraph,
    cotangents: Sequence[Tensor],
) -> Sequence[Tensor | None]:
    # One input may be made of another, so each is differentiated through a view of its own.
    with _torch.outside_func_transforms():
        t0, u0, *others = views = [each.view_as(each) for each in inputs]
        trained = [key for key, table in problem.tables.items() if table.requires_grad]
        tables = problem.tables | dict(zip(trained, others, strict=False))
        first = 2 + len(trained)
        swaps = dict(zip(map(id, inputs[first:]), views[first:], strict=True))

        def call(function: RowFunction, *arguments: Tensor) -> Tensor:
            with Substitution(lambda tensor: swaps.get(id(tensor), tensor)):
                result = function(*arguments)
            return swaps.get(id(result), result)

        again = dataclasses.replace(
            problem,
            clock=problem.clock._replace(start=t0.unsqueeze(1))
            if t0.requires_grad
            else problem.clock,
            stops=problem.stops._replace(given=tables.pop(STOPS)),
            saves=problem.saves._replace(given=tables.pop(SAVES)),
            values=tables,
        )
        found = solve(again.with_functions(problem.given.through(call)), u0)
        _refuse_changes(problem, expected, found)
    targets = _targets(found, inputs, views)
    wanted = [each for each in targets if each.requires_grad]
    gradients = iter(torch.autograd.grad(found, wanted, cotangents, None, True, allow_unused=True))
    return [next(gradients) if each.requires_grad else None for each in targets]


def _targets(found: Outputs, inputs: Sequence[Tensor], views: Sequence[Tensor]) -> list[Tensor]:
    """Return the views, but the input itself where that has escaped, as into a custom function."""
    places = {edge_of(x): n for n, x in enumerate(inputs) if x.requires_grad}
    ends = {node for node, _ in places} | {each.grad_fn for each in views}
    root, targets = torch.stack([each.sum().double() for each in found]), list(views)
    for edge in frontier(root, ends.__contains__) & places.keys():
        targets[places[edge]] = own = inputs[places[edge]]
        others = (x for x in inputs if x.requires_grad and x is not own)
        if is_hooked(own) or any(edge[0] in walk([x.grad_fn]) for x in others if x.grad_fn):
            raise RuntimeError(HIDDEN)
    return targets


def solved_again_for_graphs(
    outputs: Outputs, problem: Problem, inputs: Sequence[Tensor], solve: SolveWithGraph
) -> Outputs:
    """Return `outputs`, for which `solve(problem, u0)` stands in under `create_graph=True`."""
    expected = Outputs(*(each.detach() for each in outputs))
    pull_back = functools.partial(gradients_with_graph, problem, inputs, expected, solve)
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
