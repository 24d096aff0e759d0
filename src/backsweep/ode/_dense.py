"""`sol(t)`: the steps' polynomials, as saves.

A step's dense output of degree q is decided by q + 1 saves inside it. So a second solve, with the
same steps, saves at those times, and every sensitivity and gradient mode serves `sol(t)` as it does
`sol.ys`. The polynomials would lose digits in a derivative in `t`, so that one solves again.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from backsweep._torch import Nested, tree_leaves, tree_map
from backsweep.ode._arguments import as_tensor
from backsweep.ode._autodiff._higher_orders import is_varied
from backsweep.ode._host_sync import first_row, largest
from backsweep.ode._indexing import count_below, select, take
from backsweep.ode._inputs._knots import is_in_solve
from backsweep.ode._problem._analysis import first_calls
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._inspection._trace import trace
from backsweep.ode._problem._stops import order_saves
from backsweep.ode._solution import Solution, SolveError

_Solve = Callable[[Problem], Solution]

_MOST_NUMBERS = 2**30
_CHANGED = (
    "A derivative in the t of sol(t) solves again, and f or a callback has changed since the "
    "solve. Call sol(t) before any change, or give these times as saveat."
)


class _Steps(NamedTuple):
    """Each row's steps, [B, N], in solver time. Unused slots start at infinity."""

    start: Tensor
    length: Tensor

    @classmethod
    def between(cls, times: Tensor, end: Tensor) -> "_Steps":
        times = torch.minimum(times, end)
        lengths = torch.cat([times[:, 1:], end], 1) - times
        is_used = lengths > 256 * torch.finfo(times.dtype).eps * times.abs()
        [most] = largest(is_used.sum(1))
        order = (~is_used).int().argsort(dim=1, stable=True)[:, : max(most, 1)]
        pair = torch.where(is_used, times, math.inf), torch.where(is_used, lengths, 1)
        return cls(*(take(each, order) for each in pair))


class DenseSolution:
    """
    Args:
        solve: from `problem`, or one with other saves, to its solution.
        solution: that of `problem`, whose `step_times` it has filled. Its rows are the solver's.
    """

    def __init__(self, solve: _Solve, problem: Problem, u0: Tensor, solution: Solution) -> None:
        assert problem.step_times is not None
        self._solve, self._problem, self._u0 = solve, problem, u0
        clock, layout, count = problem.clock, problem.layout, problem.method.dense_order + 1
        self._end, events = (
            clock.orient(each.detach())
            for each in (solution.t_final[:, None], solution.events.times.T)
        )
        events = torch.where(solution.events.valid.T, events, math.inf)
        self._jumps = torch.cat([clock.start.detach().expand_as(self._end), events], 1)
        self._steps = steps = _Steps.between(problem.step_times[0], self._end)
        if steps.start.numel() * count * u0.shape[1] > _MOST_NUMBERS:
            raise ValueError(
                f"dense=True would keep more than {_MOST_NUMBERS:,} numbers, for "
                f"{steps.start.shape[1]:,} steps. Give the times that you need as saveat."
            )
        angles = (
            torch.arange(0.5, count, dtype=torch.float64, device=layout.device) * math.pi / count
        )
        self._nodes = (1 - angles.cos()) / 2
        inside = (steps.start.unsqueeze(2) + steps.length.unsqueeze(2) * self._nodes).flatten(1)
        times = torch.cat([self._jumps[:, :1], torch.where(inside < math.inf, inside, math.nan)], 1)
        saves = order_saves(clock, times, "left", layout.batch)._replace(has_ties=False)
        self._saved = self._with_rows(self._solve_for(saves).ys)
        self._final = self._with_rows(tree_map(lambda x: x[None].clone(), solution.u_final))
        self._has_graph = torch.is_grad_enabled()
        self._first_results, leaves = self._calls_at_start()
        self._leaves = [weakref.ref(each) for each in leaves]

    def __deepcopy__(self, memo: object) -> "DenseSolution":
        return self  # Nothing changes it.

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A solution with dense=True holds f and the callbacks, and cannot be pickled. Save "
            "sol(times), or dataclasses.replace(sol), which has all but the dense output."
        )

    def __call__(self, given: Any) -> Nested:
        layout, t = self._problem.layout, as_tensor(given, "t")
        batch = layout.samples or layout.batch
        if t.ndim > 2 or t.shape[1:] not in ((), (1,), (batch,)) or t.is_complex():
            raise ValueError(
                f"sol(t) takes a number, [T], or [T, {batch}] with a column for each sample, but t "
                f"has shape {list(t.shape)}. Time comes first."
            )
        eps = torch.finfo(t.dtype if t.is_floating_point() else torch.float64).eps
        times = t.to(layout.device, torch.float64)
        is_own = t.ndim == 2 and t.shape[1] > 1
        times = times.T if is_own and layout.is_batched else times.reshape(1, t.numel())
        found = self._at(self._problem.clock.orient(times).expand(layout.batch, -1), eps)
        if not layout.is_batched:
            found = tree_map(lambda x: x.squeeze(1), found)
        if is_own and layout.samples:  # The one row was read at every sample's times.
            return tree_map(
                lambda x: x.unflatten(0, t.shape).diagonal(0, 1, 2).movedim(-1, 1), found
            )
        return found if t.ndim else tree_map(lambda x: x[0], found)

    def _at(self, times: Tensor, eps: float) -> Nested:
        """Return [T, B, ...] for solver times [B, T]."""
        clock = self._problem.clock
        clock, t = clock._replace(eps=max(float(clock.eps), eps)), times.detach()
        slack, start = clock.slack(t), self._jumps[:, :1]
        outside = (t + slack < start) | (t - slack > self._end)
        if t.numel() and largest(outside.any(1))[0]:
            raise self._outside(t, outside)
        found = self._interpolated(t, slack)
        if not (t.numel() and is_varied(times)):
            return found
        if is_in_solve():
            raise ValueError(
                "sol(t) cannot be differentiated inside another solve. Read it at many times "
                "beforehand, and call bs.ode.Interpolation(times, sol(times), 'cubic') there."
            )
        if times.requires_grad and not self._has_graph:
            raise ValueError(
                "t needs a gradient, but this solve ran under torch.no_grad(), and has no graph. "
                "Solve with gradients enabled, or pass t.detach()."
            )

        order = t.argsort(dim=1)
        saves = order_saves(clock, take(times, order), self._side, len(t))
        again = self._with_rows(self._solve_for(saves, clock=clock).ys)
        again = tree_map(lambda x: _read(x, order.argsort(1)), again)
        self._refuse_changes(found, again)
        return again

    def _interpolated(self, t: Tensor, slack: Tensor) -> Nested:
        steps, jumps, count = self._steps, self._jumps, len(self._nodes)
        is_used, right = ~t.isnan(), self._problem.saves.right
        t = torch.where(is_used, t, jumps[:, :1])
        # A time that ties with an event is on its side of it, as a save is.
        near = count_below(jumps, t + slack, True) - 1 if right else count_below(jumps, t - slack)
        near = take(jumps, near.clamp(0, jumps.shape[1] - 1))
        number = (
            count_below(steps.start, torch.where((near - t).abs() <= slack, near, t), right) - 1
        )
        is_first, number = number < 0, number.clamp(min=0)
        is_last = (t + slack >= self._end) & right
        theta = (t - take(steps.start, number)) / take(steps.length, number)
        weights = _lagrange(self._nodes, theta.clamp(-0.01, 1.01)).transpose(0, 1)
        slots = 1 + count * number.unsqueeze(2) + torch.arange(count, device=t.device)

        def interpolate(saved: Tensor, final: Tensor) -> Tensor:
            terms = (_read(saved, each) for each in slots.unbind(2))
            shares = weights.to(saved.dtype.to_real()).view(*weights.shape, *[1] * (saved.ndim - 2))
            value = sum(x * share for x, share in zip(terms, shares.unbind(2), strict=True))
            value = select(~is_first.T, value, saved[:1])  # type: ignore[arg-type]
            return select(is_used.T, select(~is_last.T, value, final), 0.0)

        return tree_map(interpolate, self._saved, self._final)

    @property
    def _side(self) -> str:
        return "right" if self._problem.saves.right else "left"

    def _solve_for(self, saves: Any, **changes: Any) -> Solution:
        changes |= {"saves": saves, "plans": None, "step_times": None}
        return self._solve(dataclasses.replace(self._problem, **changes))

    def _with_rows(self, states: Nested) -> Nested:
        if self._problem.layout.is_batched:
            return states
        return tree_map(lambda each: each.unsqueeze(1), states)

    def _calls_at_start(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return each function's result, and the trained tensors that they read."""
        calls = first_calls(self._problem, self._u0)
        traces = [trace(function, *arguments) for _, function, arguments in calls]
        results = [tensors[traced.result].detach().double() for traced, tensors in traces]
        leaves = [
            tensor
            for traced, tensors in traces
            for tensor, entry in zip(tensors, traced.tensors, strict=True)
            if entry.is_given and tensor.requires_grad and tensor.is_leaf
        ]
        return results, leaves

    def _refuse_changes(self, expected: Nested, found: Nested) -> None:
        """The start shows the smallest change, and the states one that acts only later."""
        results, leaves = self._calls_at_start()
        earlier = {id(leaf) for each in self._leaves if (leaf := each()) is not None}
        if not earlier <= set(map(id, leaves)):
            raise SolveError(_CHANGED)
        pairs = zip(self._first_results, results, strict=True)
        changed = [((a - b).abs() > 0).any() for a, b in pairs]
        rtol, atol = (each.amax() for each in self._problem.tolerance[:2])
        for a, b in zip(tree_leaves(expected), tree_leaves(found), strict=True):
            size = a.detach().abs().amax() if a.numel() else 0
            changed.append(((a - b).detach().abs() > 1e3 * (atol + rtol * size)).any())
        if largest(torch.stack(changed))[0]:
            raise SolveError(_CHANGED)

    def _outside(self, t: Tensor, outside: Tensor) -> ValueError:
        times = take(t, outside.int().argmax(1, keepdim=True)), self._jumps[:, :1], self._end
        row, time, t0, t1 = first_row(
            outside.any(1), *self._problem.clock.orient(torch.cat(times, 1)).unbind(1)
        )
        who = f"sample {row}" if self._problem.layout.is_batched else "the solution"
        return ValueError(
            f"t = {time:.9g} is outside the span of {who}, which runs from {t0:.9g} to {t1:.9g}. "
            "Solve over a longer span, or put NaN for the times that are past sol.t_final."
        )


def _read(table: Tensor, slots: Tensor) -> Tensor:
    """Return [T, B, ...] from [N, B, ...], for `slots` [B, T]."""
    return take(table.transpose(0, 1), slots).transpose(0, 1)


def _lagrange(nodes: Tensor, x: Tensor) -> Tensor:
    """Return the weight of each node at `x`, on one more axis."""
    is_own = torch.eye(len(nodes), dtype=torch.bool, device=x.device)
    ratios = (x[..., None, None] - nodes) / (nodes.unsqueeze(1) - nodes)
    return torch.where(is_own, 1, ratios).prod(-1)
