"""The times that a condition picks out, and that steps would otherwise pass over."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from backsweep.ode._host_sync import largest
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._inspection._dataflow import TIME, dataflow
from backsweep.ode._problem._inspection._discontinuities import COMPARISONS
from backsweep.ode._problem._inspection._trace import CallTrace, TensorRef, trace
from backsweep.ode._problem._system import Jumps

SAWTOOTHS = {"remainder", "fmod", "frac"}
_EQUALITIES = {"eq", "ne", "isclose", "isin"}
_RESHAPES = {"getitem", "unsqueeze", "squeeze", "reshape", "view", "expand", "clone", "to"}


class Instants(NamedTuple):
    """Times, as the condition gives them."""

    points: list[Any]  # as in `t == 4`, or `(t - 4).abs() < 1e-6`
    gaps: list[Any]  # as in `t != 4`
    edges: list[Any]  # as in `t >= 4`


def instants_tested(condition: RowFunction, t: Tensor, u: Tensor, name: str) -> Instants:
    """Raise if the condition may pick out instants that cannot be told."""
    traced, tensors = trace(condition, t, u)
    flow, found = dataflow(traced), Instants([], [], [])
    times, centres, dependent = {TensorRef(0)}, {}, {TensorRef(0), TensorRef(1)}

    def refuse(reason: str, remedy: str = "") -> ValueError:
        return ValueError(
            f"The condition of {name} {reason}. It is tested only where steps happen to end, which "
            f"could miss its moment. Give it the instants to test as times={remedy}."
        )

    if flow.branches or flow.escapes_time:
        raise refuse("decides in Python, by an if, and, or, in or .item()", ", or write & and |")
    for call, operands in zip(traced.calls, flow.operands, strict=True):
        dependent.update(map(TensorRef, call.results if operands.inputs else ()))
        if operands.inputs != TIME or not (call.results and call.args):
            continue
        others, other = [each for each in call.args[:2] if each not in times], None
        if len(others) == 1 < len(call.args) and others[0] not in dependent:
            other = tensors[others[0].number] if isinstance(others[0], TensorRef) else others[0]
        jumps = (traced.calls[n].name for n in flow.jumps if operands.calls >> n & 1)
        is_rounded = any(each not in COMPARISONS for each in jumps)
        if call.name in _RESHAPES and call.args[0] in times:
            times.add(TensorRef(call.results[0]))
        elif call.name in ("sub", "rsub") and other is not None:
            centres[TensorRef(call.results[0])] = other
        elif call.name in ("abs", "pow", "square") and call.args[0] in centres:
            found.points.append(centres[call.args[0]])
        elif call.name in COMPARISONS and other is not None:
            found.edges.append(other)
        elif call.name in _EQUALITIES and other is not None:
            if call.is_trained:
                raise refuse("picks out a time that needs a gradient")
            (found.gaps if call.name == "ne" else found.points).append(other)
        elif (call.name in _EQUALITIES and (operands.smooth or is_rounded)) or (
            call.name in COMPARISONS and operands.smooth and is_rounded
        ):
            raise refuse("picks out times by a formula", ", or use PeriodicCallback")
    return found


def condition_jumps(traces: Iterable[CallTrace]) -> Jumps:
    found = Jumps.NONE
    for traced in traces:
        flow = dataflow(traced)
        for index, (call, operands) in enumerate(zip(traced.calls, flow.operands, strict=True)):
            if call.is_at_stops or index in flow.jumps:
                moves = call.is_trained or operands.inputs != TIME
                found = max(found, Jumps.ANYWHERE if moves else Jumps.AT_FIXED_TIMES)
    return found


def shortest_period(condition: RowFunction, t: Tensor, u: Tensor) -> float:
    """Return that of any sawtooth in time, such as `t % 24`, which gives no warning of its jump."""
    delay, phases = 1 + 1e-2 * t.abs(), []
    for time in t, t + delay:
        traced, tensors = trace(condition, time, u)
        sawtooths = (
            call.arguments(tensors.__getitem__)[0]
            for call, operands in zip(traced.calls, dataflow(traced).operands, strict=True)
            if call.name in SAWTOOTHS and operands.smooth == TIME
        )
        phases.append([(x / (rest[0] if rest else 1)).detach() for x, *rest in sawtooths])
    turns = [(b - a).abs().flatten().nan_to_num(0, 0) for a, b in zip(*phases, strict=False)]
    most = max((largest(each)[0] for each in turns), default=0)
    return -largest(-delay)[0] / most if most else math.inf
