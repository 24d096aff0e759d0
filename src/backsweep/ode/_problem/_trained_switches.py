"""Noise has no adaptive solver, so only a stop can give a jump's time its gradient."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.ode._autodiff._higher_orders import is_varied
from backsweep.ode._host_sync import largest
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._inspection._dataflow import TIME, dataflow, sources
from backsweep.ode._problem._inspection._discontinuities import COMPARISONS
from backsweep.ode._problem._inspection._trace import CallSite, CallTrace, trace

_ROUNDINGS = 16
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
    unmatched: dict[CallSite, Tensor] = {}
    for stop in _trained_stops(problem) if sites else ():
        at = stop.detach().to(t.dtype).expand_as(t).clone()
        found, tensors = trace(problem.given.field, at, u.clone())
        for call in (each for each in found.calls if each.site in sites):
            args, kwargs = call.arguments(tensors.__getitem__)
            sides = [*args, *kwargs.values()][:2]
            if _leaves(sides) <= _leaves([stop]):
                left = unmatched[call.site] = _differ(sides, at) & unmatched.get(call.site, True)
                sites -= set() if largest(left.flatten())[0] else {call.site}
        if not sites:
            return
    if sites:
        raise ValueError(
            "f or noise compares t with a time that needs a gradient, and steps with noise= do not "
            "look for that switch. List that same time, with its gradient, in a PresetTimeCallback "
            "whose affect returns u."
        )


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
