"""Trace the user's functions, run the two kernels on them, and join those as one autograd node."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from backsweep import compiler
from backsweep._tape_context import is_recording
from backsweep._torch import own_saved_tensors
from backsweep.compiler import KernelSpec, Unsupported
from backsweep.ode._adjoints._node import as_node, refusing_nan
from backsweep.ode._autodiff._directions import may_hide
from backsweep.ode._compiled._direction_scales import scales_from_tape
from backsweep.ode._compiled._forward import forward_kernel
from backsweep.ode._compiled._launch import CompiledAdjoint, run_forward
from backsweep.ode._compiled._problem import KernelSettings, directions, to_buffers
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._analysis import find_field, with_switches, within_periods
from backsweep.ode._problem._definition import Problem, UserCall
from backsweep.ode._problem._inspection._condition_times import SAWTOOTHS
from backsweep.ode._problem._inspection._discontinuities import JUMPS, KINKED
from backsweep.ode._problem._inspection._switches import FEW_KINKS
from backsweep.ode._problem._inspection._trace import trace
from backsweep.ode._sensitivities import SENSITIVITIES, DiscreteAdjoint, Sensitivity
from backsweep.ode._solution import Solution, Stats
from backsweep.ode._stepping._failures import check_status
from backsweep.ode._stepping._result import to_solution, without_switches

_DEFAULT = DiscreteAdjoint()
_LARGEST_STATE = 4096
_JUMPS = JUMPS.keys() - {"to", "div"} | {"eq", "ne"}


def integrate_compiled(
    f: object, problem: Problem, u0: Tensor, sensitivity: Sensitivity
) -> Solution:
    """Raises `Unsupported` before it has done anything that shows."""
    compiler.check_device([u0])
    _check_options(problem, u0, sensitivity)
    layout, t0 = problem.layout, problem.clock.start[:, 0].expand(len(u0))
    t, as_set_up = problem.clock.as_given(t0), problem
    calls = list(problem.callback_calls(problem.given, t, u0))
    roles = {(call.priority, call.role) for call in calls}
    priorities = range(len(problem.given.callbacks))
    callbacks = [((n, "condition") in roles, (n, "affect") in roles) for n in priorities]
    requests = [_request_for(call, problem.given.monitored) for call in calls]
    field, *functions = _trace([_call("f", f, problem.given.field, t, u0), *requests])
    uses_time = ("input", 0) in field.graph.sources[0]
    kinks = [each.arguments[0].shape for each in field.graph.operations if each.operation in KINKED]
    has_kinks, has_few = bool(kinks), 0 < sum(map(math.prod, kinks)) <= FEW_KINKS
    if any(each.operation in SAWTOOTHS for x in functions for each in x.graph.operations):
        problem = within_periods(problem, u0)
    order = int(problem.requires_grad(u0, (x for g in (field, *functions) for x in g.tensors)))
    times_kinks = (has_few and order) or (kinks and uses_time)
    if problem.is_adaptive and (times_kinks or _may_jump(field.graph)):
        arguments = t.detach(), u0.detach()
        found = find_field(problem, trace(problem.given.field, *arguments)[0], arguments, order)
        problem, has_kinks = with_switches(problem, found), found.has_kinks
        uses_time = problem.uses_time
    if problem.given.switches is not None:
        field, *monitors = _trace_switches(f, problem, t, u0)
        functions += monitors
        callbacks.insert(problem.given.crossings, (False, False))
    functions = [field, *functions]
    given = {key: table for key, table in problem.tables.items() if table.requires_grad}
    captured = [tensor for function in functions for tensor in function.tensors]
    inputs = [t0, u0, *given.values(), *(each for each in captured if each.requires_grad)]
    has_gradients = problem.requires_grad(u0, captured)
    if has_gradients and sensitivity != _DEFAULT:
        raise Unsupported(f"only DiscreteAdjoint() has a kernel, not sensitivity={sensitivity}")

    switches, has_tangent = problem.system.switches, has_gradients and problem.is_adaptive
    settings = KernelSettings(
        problem.method, tuple(layout.sizes), tuple(callbacks),
        problem.system.monitored, problem.saves.right, problem.first_step is not None,
        problem.clock.dtype, switches.width if switches else 0,
        switches.dtype if switches else t.dtype, has_tangent, has_kinks and has_tangent,
        uses_time and problem.least_steps is not None,
    )  # fmt: skip
    rows, tables = to_buffers(problem, u0.requires_grad or t0.requires_grad)
    rows |= directions(field, {}) if has_tangent else {}
    spec = KernelSpec(
        "a solve", forward_kernel, settings, len(u0), u0.dtype, rows, tables, functions
    )
    spec = spec._replace(key=spec.signature())
    outputs, end, counts, tape = run_forward(spec, u0, has_gradients)
    if has_tangent and may_hide(uses_time, [x for x in field.tensors if x.requires_grad]):
        scales = scales_from_tape(field, problem.clock, tape, counts.taped)
        spec = spec._replace(per_row=rows | directions(field, scales))
        outputs, end, counts, tape = run_forward(spec, u0, has_gradients)
    end = check_status(problem, end, outputs, has_gradients)
    if has_gradients:
        pullback = CompiledAdjoint(spec, counts.taped, tape, given)
        pullback.prepare(outputs)
        with own_saved_tensors():
            outputs = as_node(outputs, refusing_nan(problem, pullback, inputs), inputs, ())
    stats = Stats(counts.accepted, counts.rejected, True)
    return to_solution(as_set_up, *without_switches(problem, end, outputs), stats)


def _check_options(problem: Problem, u0: Tensor, sensitivity: Sensitivity) -> None:
    if not isinstance(sensitivity, SENSITIVITIES):
        raise Unsupported("of its sensitivity")  # The eager path has the error for it.
    if not problem.method.is_explicit:
        raise Unsupported("only explicit solvers have kernels, not solver=Kvaerno5()")
    if is_recording.get() and torch.is_grad_enabled():
        raise Unsupported("bs.record needs its graph")
    if u0.shape[1] > _LARGEST_STATE:
        raise Unsupported(f"a sample has more than {_LARGEST_STATE:,} states")


def _call(name: str, site: object, function: RowFunction, *inputs: Tensor) -> compiler.TraceRequest:
    return compiler.TraceRequest(lambda *inputs: [function(*inputs)], site, inputs, name)


def _request_for(call: UserCall, monitored: int) -> compiler.TraceRequest:
    request = _call(
        call.name, getattr(call.callback.given, call.role, None), call.function, *call.inputs
    )
    # The solver itself differentiates a continuous condition.
    return request._replace(needs_grad=call.role == "condition" and call.priority < monitored)


def _trace(calls: Sequence[compiler.TraceRequest]) -> list[compiler.TracedFunction]:
    try:
        return compiler.trace_pure(calls)
    except compiler.Uninitialised:
        for call in calls:
            call.function(*(each.detach().clone() for each in call.inputs))
    return compiler.trace_pure(calls)


def _trace_again(site: object, function: RowFunction, *inputs: Tensor) -> compiler.TracedFunction:
    """Trace a function that is made of `f`, which is known by now to have no side effects."""
    try:
        return compiler.trace(lambda *inputs: [function(*inputs)], site, *inputs)
    except Unsupported as obstacle:
        raise Unsupported(f"f cannot be compiled: {obstacle}") from None


def _may_jump(graph: compiler.RowGraph) -> bool:
    for name, arguments, keywords in graph.operations:
        is_whole = name == "to" and arguments[1] in (torch.int32, torch.int64, torch.bool)
        if name in _JUMPS or is_whole or dict(keywords).get("rounding_mode"):
            return True
    return False


def _trace_switches(
    f: object, problem: Problem, t: Tensor, u: Tensor
) -> list[compiler.TracedFunction]:
    """Return the field with its modes held, its margins, and the refresh of its modes."""
    assert problem.given.switches is not None
    margins, refresh, width, dtype = problem.given.switches
    modes = t.new_zeros(len(t), width, dtype=torch.float64)
    field = _trace_again((f, "field"), problem.given.field, t, u, modes)
    with torch.enable_grad():
        monitor = _trace_again((f, "margins"), margins, t.to(dtype), u, modes)
    return [field, monitor, _trace_again((f, "refresh"), refresh, t.to(dtype), u, modes, modes)]
