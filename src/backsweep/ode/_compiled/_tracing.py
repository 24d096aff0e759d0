"""A problem's functions as graphs, with the field's switches held."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep import _torch, compiler
from backsweep.compiler import TracedFunction, Unsupported
from backsweep.ode._autodiff._higher_orders import is_varied
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._analysis import find_field, with_switches, within_periods
from backsweep.ode._problem._definition import Problem, UserCall
from backsweep.ode._problem._inspection._condition_times import SAWTOOTHS, condition_jumps
from backsweep.ode._problem._inspection._discontinuities import JUMPS, KINKED
from backsweep.ode._problem._inspection._switches import FEW_KINKS
from backsweep.ode._problem._inspection._trace import trace

_JUMPS = JUMPS.keys() - {"to", "div"} | {"eq", "ne"}

# Whether each callback has a condition, and an affect; and the length of any vector of conditions.
Roles = tuple[tuple[bool, bool, int | None], ...]


class Traced(NamedTuple):
    """
    Attributes:
        problem: with any switches.
        functions: the field, the callbacks' functions, and the switches' margins and refresh.
        own: the field and the callbacks' functions as the user wrote them, and their `roles`.
        inputs: like those of the first of `functions`.
        has_kinks: whether any remain that no step ends on.
    """

    problem: Problem
    functions: Sequence[TracedFunction]
    own: Sequence[TracedFunction]
    roles: Roles
    inputs: Sequence[Tensor]
    uses_time: bool
    has_kinks: bool

    @property
    def callbacks(self) -> Roles:
        """The roles, with the switches' callback."""
        if (given := self.problem.given).switches is None:
            return self.roles
        return *self.roles[: given.crossings], (False, False, None), *self.roles[given.crossings :]


def trace_problem(
    f: object, problem: Problem, u0: Tensor, order_for: Callable[[Sequence[TracedFunction]], int]
) -> Traced:
    """
    Args:
        f: the user's field, in a list with any noise. None if the functions are known to have no
            side effects.
        order_for: that of the derivatives that the steps must resolve, given what is captured.
    """
    t = _first_time(problem, u0)
    calls = list(problem.callback_calls(problem.given, t, u0))
    found = {(call.priority, call.role) for call in calls}
    roles = tuple(
        ((n, "condition") in found, (n, "affect") in found, each.width)
        for n, each in enumerate(problem.given.callbacks)
    )
    requests = [_request_for(call, problem.given.monitored) for call in calls]
    drive = [] if problem.path is None else [u0.new_zeros(len(u0), problem.path.width + 2)]
    name = "f or noise" if drive else "f"
    requests.insert(0, _request(name, f, problem.given.field, t, u0, *drive))
    own = _trace_pure(requests) if f is not None else [_trace_again(x.name, x) for x in requests]
    if problem.knots is not None:
        problem.knots.settle()

    field, order = _traits(own[0].graph), order_for(own)
    uses_time, has_kinks = field.uses_time, field.kinks > 0
    if any(_traits(each.graph).has_sawtooth for each in own[1:]):
        problem = within_periods(problem, u0)
    jumping = [
        call
        for call, function in zip(calls, own[1:], strict=True)
        if call.role == "condition" and call.priority < problem.given.crossings
        if _traits(function.graph).may_jump
    ]
    if jumping:
        traces = (trace(call.function, t.detach().clone(), u0.detach())[0] for call in jumping)
        problem = dataclasses.replace(problem, condition_jumps=condition_jumps(traces))
    is_few = order and field.kinks <= FEW_KINKS
    holds_kinks = has_kinks and (uses_time or order > 1 or is_few or problem.has_constraints)
    is_checked = order and field.may_jump and (problem.path is not None or _may_move_jump(own[0]))
    if (holds_kinks or field.may_jump) if problem.is_adaptive else is_checked:
        arguments = t.detach(), u0.detach()
        analysis = find_field(problem, trace(problem.given.field, *arguments)[0], arguments, order)
        problem, has_kinks = with_switches(problem, analysis), analysis.has_kinks
        uses_time = problem.uses_time
    if (switches := problem.given.switches) is None:
        return Traced(problem, own, own, roles, (t, u0), uses_time, has_kinks)

    modes, precise = t.new_zeros(len(t), switches.width, dtype=torch.float64), t.to(switches.dtype)
    held, *monitors = (
        _trace_again((f, each.name), each)
        for each in (
            _request("field", f, problem.given.field, t, u0, modes),
            _request("margins", f, switches.margins, precise, u0, modes)._replace(needs_grad=True),
            _request("refresh", f, switches.refresh, precise, u0, modes, modes),
        )
    )
    functions = [held, *own[1:], *monitors]
    return Traced(problem, functions, own, roles, (t, u0, modes), uses_time, has_kinks)


def _first_time(problem: Problem, u0: Tensor) -> Tensor:
    def t() -> Tensor:
        return problem.clock.as_given(problem.clock.start[:, 0].expand(len(u0))).contiguous()

    if problem.plans is None:
        return t()
    if "t" not in problem.plans:
        with _torch.outside_func_transforms():
            problem.plans["t"] = t()
    return problem.plans["t"]  # type: ignore[no-any-return]


class _Traits(NamedTuple):
    uses_time: bool
    kinks: int  # in a row
    may_jump: bool
    has_sawtooth: bool
    timing: set[tuple[str, int]]  # the sources of each jump that reads the time


@functools.lru_cache(256)
def _traits(graph: compiler.RowGraph) -> _Traits:
    kinks, may_jump, timing = 0, graph.searches, set[tuple[str, int]]()
    for name, arguments, keywords in graph.operations:
        is_whole = name == "to" and arguments[1] in (torch.int32, torch.int64, torch.bool)
        if name in _JUMPS or is_whole or dict(keywords).get("rounding_mode"):
            targets = (x for each in arguments for x in getattr(each, "targets", ()))
            sources = set[tuple[str, int]]().union(*(graph.node_sources[x] for x in targets))
            may_jump, timing = True, timing | sources if ("input", 0) in sources else timing
        kinks += math.prod(arguments[0].shape) if name in KINKED else 0
    has_sawtooth = any(each.operation in SAWTOOTHS for each in graph.operations)
    return _Traits(("input", 0) in graph.sources[0], kinks, may_jump, has_sawtooth, timing)


def _may_move_jump(field: TracedFunction) -> bool:
    """Whether a jump reads both the time and a tensor that is being differentiated."""
    tensors = {"argument": field.arguments, "weight": field.weights}
    timing = _traits(field.graph).timing
    return any(is_varied(tensors[kind][place]) for kind, place in timing if kind in tensors)


def _request(
    name: str, site: object, function: RowFunction, *inputs: Tensor
) -> compiler.TraceRequest:
    return compiler.TraceRequest(lambda *inputs: [function(*inputs)], site, inputs, name)


def _request_for(call: UserCall, monitored: int) -> compiler.TraceRequest:
    site = getattr(call.callback.given, call.role, None)
    request = _request(call.name, site, call.function, *call.inputs)
    # The solver itself differentiates a continuous condition.
    return request._replace(needs_grad=call.role == "condition" and call.priority < monitored)


def _trace_pure(calls: Sequence[compiler.TraceRequest]) -> list[TracedFunction]:
    try:
        return compiler.trace_pure(calls)
    except compiler.Uninitialised:
        for call in calls:
            call.function(*(each.detach().clone() for each in call.inputs))
    return compiler.trace_pure(calls)


def _trace_again(site: object, call: compiler.TraceRequest) -> TracedFunction:
    """Trace a function that is known by now to have no side effects."""
    try:
        with torch.set_grad_enabled(call.needs_grad or torch.is_grad_enabled()):
            return compiler.trace(call.function, site, *call.inputs)
    except Unsupported as obstacle:
        raise Unsupported(f"f cannot be compiled: {obstacle}") from None
