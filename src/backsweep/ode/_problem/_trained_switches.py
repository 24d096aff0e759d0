"""Fixed steps look for no switch, so only a stop can give a jump's time its gradient."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.ode._autodiff._higher_orders import is_varied
from backsweep.ode._host_sync import largest
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._inspection._continuity import is_continuous
from backsweep.ode._problem._inspection._dataflow import TIME, dataflow, sources
from backsweep.ode._problem._inspection._discontinuities import COMPARISONS
from backsweep.ode._problem._inspection._trace import CallSite, CallTrace, trace

_ROUNDINGS = 16
# These mostly serve an interpolation that is continuous. Ours raises by itself if it is not.
_LOOK_UPS = {"searchsorted", "bucketize"}
_AFFINE = {
    *("add", "sub", "rsub", "neg", "clone", "contiguous", "detach", "to", "type_as", "float"),
    *("double", "getitem", "view", "view_as", "reshape", "reshape_as", "flatten", "squeeze"),
    *("unsqueeze", "expand", "expand_as", "broadcast_to", "repeat", "unbind", "cat", "stack"),
}


def refuse_trained_switch(problem: Problem, traced: CallTrace, t: Tensor, u: Tensor) -> None:
    """Raise unless each comparison of `t` with a trained time changes at a stop that is made of
    the same trained tensors."""
    flow = dataflow(traced)
    in_time = (traced.calls[n] for n in flow.jumps if flow.operands[n].smooth == TIME)
    sites = {call.site for call in in_time if call.is_trained}
    if sites and not sites <= set(_single_switches(traced)):
        raise ValueError(
            "f or noise may jump more than once at times that need a gradient, as with t % period "
            "or sign, and steps with noise= do not look for those switches. Write each as t < time "
            'and list it in a PresetTimeCallback, or read a "hold" Interpolation with those knots.'
        )
    if _without_stops(problem, sites, t, u):
        raise ValueError(
            "f or noise compares t with a time that needs a gradient, and steps with noise= do not "
            "look for that switch. List that same time, with its gradient, in a PresetTimeCallback "
            "whose affect returns u."
        )


def refuse_passed_switch(problem: Problem, traced: CallTrace, t: Tensor, u: Tensor) -> None:
    """Raise if `f` jumps at a trained time that no stop moves with. Without noise, a jump that
    recurs is taken to have its stops if they are made of the same trained tensors."""
    flow = dataflow(traced)
    found = [
        index
        for index in flow.jumps
        if flow.operands[index].smooth == TIME and traced.calls[index].is_trained
        if flow.reached >> index & 1 and traced.calls[index].name not in _LOOK_UPS
    ]
    if not found:
        return
    with traced.replaying():
        sites = {traced.calls[n].site for n in found if not is_continuous(traced, n)}
    single, trained = sites & set(_single_switches(traced)), _leaves(_trained_stops(problem))
    recurring = _sides(problem, sites - single, t, u).values()
    if _without_stops(problem, single, t, u, _in_span(problem, single, t, u)) or any(
        not _leaves(sides) <= trained for sides in recurring
    ):
        raise ValueError(
            "f jumps at a time that needs a gradient, and fixed steps do not look for that switch, "
            "so the gradient would lack its part. Use an adaptive solver, such as the default, or "
            "list that same time, with its gradient, in a PresetTimeCallback whose affect "
            "returns u."
        )


def _sides(
    problem: Problem, sites: set[CallSite], t: Tensor, u: Tensor
) -> dict[CallSite, list[Any]]:
    """Return the first two arguments of each of these calls, at the time `t`."""
    if not sites:
        return {}
    found, tensors = trace(problem.given.field, t.clone(), u.clone())
    given = {x.site: x.arguments(tensors.__getitem__) for x in found.calls if x.site in sites}
    return {site: [*args, *kwargs.values()][:2] for site, (args, kwargs) in given.items()}


def _in_span(
    problem: Problem, sites: set[CallSite], t: Tensor, u: Tensor
) -> dict[CallSite, Tensor]:
    """Return where each comparison changes between the ends of the span."""
    end = problem.clock.as_given(problem.clock.end.detach()[:, 0].expand(len(u)))
    first, last = (_sides(problem, sites, each, u) for each in (t, end))
    found = {}
    for site in first.keys() & last.keys():
        (a, b), (c, d) = first[site], last[site]
        found[site] = ((a < b) != (c < d)) | ((a > b) != (c > d))
    return found


def _without_stops(
    problem: Problem,
    sites: set[CallSite],
    t: Tensor,
    u: Tensor,
    entries: Mapping[CallSite, Tensor] | None = None,
) -> bool:
    """Whether a comparison changes at no trained stop, in any of its `entries`, by default all."""
    unmatched = dict(entries or {})
    sites = {x for x in sites if x not in unmatched or largest(unmatched[x].flatten())[0]}
    for stop in _trained_stops(problem) if sites else ():
        at = stop.detach().to(t.dtype).expand_as(t).clone()
        for site, sides in _sides(problem, sites, at, u).items():
            if _leaves(sides) <= _leaves([stop]):
                left = unmatched[site] = _differ(sides, at) & unmatched.get(site, True)
                sites -= set() if largest(left.flatten())[0] else {site}
        if not sites:
            break
    return bool(sites)


def _single_switches(traced: CallTrace) -> Iterator[CallSite]:
    """Yield the comparisons whose sides are affine in `t`, so that one stop can serve each."""
    timed, curved, jumps = {0}, set[int](), dataflow(traced).jumps
    for index, call in enumerate(traced.calls):
        read = [traced.tensors[each].storage for each in sources(call)]
        if not any(in_time := [each in timed for each in read]):
            continue
        is_straight = curved.isdisjoint(read)
        if is_straight and call.name in COMPARISONS:
            yield call.site
        is_scaled = {"mul": sum(in_time) == 1, "div": not any(in_time[1:])}.get(call.name)
        written = {traced.tensors[each].storage for each in call.results}
        timed |= written
        if not is_straight or index in jumps or not (call.name in _AFFINE or is_scaled):
            curved |= written


def _trained_stops(problem: Problem) -> Iterator[Tensor]:
    for times in filter(is_varied, problem.schedules.values()):
        yield from times.unbind(1)


def _differ(sides: Sequence[Tensor | float], t: Tensor) -> Tensor:
    first, second = (x.detach() if isinstance(x, Tensor) else t.new_full((), x) for x in sides)
    size = first.abs() + second.abs() + t.abs().nan_to_num(0, 0).amax()
    coarsest = max(torch.finfo(x.dtype).eps for x in (first, second, t) if x.is_floating_point())
    return ~((first - second).abs() / size <= _ROUNDINGS * coarsest) & (first != second)


def _leaves(values: Iterable[object]) -> set[object]:
    roots = (_torch.edge_of(x)[0] for x in values if isinstance(x, Tensor) and x.requires_grad)
    return {id(x) for x in map(_torch.leaf_of, _torch.walk(roots)) if x is not None}
