"""The times that a discrete condition picks out, and that steps would otherwise pass over."""

from typing import Any, NamedTuple

from torch import Tensor

from backsweep.ode._inspection._dataflow import TIME, dataflow
from backsweep.ode._inspection._jumps import COMPARISONS
from backsweep.ode._inspection._trace import Ref, trace
from backsweep.ode._system import Function

_EQUALITIES = {"eq", "isclose", "isin"}
_RESHAPES = {"getitem", "unsqueeze", "squeeze", "reshape", "view", "expand", "clone", "to"}


class Instants(NamedTuple):
    """Times, as the condition gives them."""

    points: list[Any]  # as in `t == 4`, or `(t - 4).abs() < 1e-6`
    edges: list[Any]  # as in `t >= 4`


def instants_tested(condition: Function, t: Tensor, u: Tensor, name: str) -> Instants:
    traced, tensors = trace(condition, t, u)
    flow, found = dataflow(traced), Instants([], [])
    times, centres = {Ref(0)}, {}
    for call, operands in zip(traced.calls, flow.operands, strict=True):
        if operands.inputs != TIME or not (call.results and call.args):
            continue
        others = [each for each in call.args[:2] if each not in times]
        other = None
        if len(others) == 1 < len(call.args) and isinstance(others[0], Ref | float | int):
            other = tensors[others[0].number] if isinstance(others[0], Ref) else others[0]
        if call.name in _RESHAPES and call.args[0] in times:
            times.add(Ref(call.results[0]))
        elif call.name in ("sub", "rsub") and other is not None:
            centres[Ref(call.results[0])] = other
        elif call.name == "abs" and call.args[0] in centres:
            found.points.append(centres[call.args[0]])
        elif call.name in COMPARISONS and other is not None:
            found.edges.append(other)
        elif call.name in _EQUALITIES and other is not None:
            found.points.append(other)
        elif call.name in _EQUALITIES and operands.smooth:
            raise ValueError(
                f"The condition of {name} tests a function of t for equality, but only where steps "
                "happen to end, so it would miss. Give it the instants to test as times=, or use "
                "PresetTimeCallback or PeriodicCallback."
            )
    return found
