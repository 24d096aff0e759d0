"""Which calls of a field are switches: the jumps that the solver must hold, and step to."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from backsweep.ode._problem._inspection._continuity import is_continuous
from backsweep.ode._problem._inspection._coupling import NanReach, margins_of, nan_reaches
from backsweep.ode._problem._inspection._dataflow import STATE, TIME, dataflow
from backsweep.ode._problem._inspection._discontinuities import COMPARISONS, KINKS, ORDERINGS
from backsweep.ode._problem._inspection._trace import CallSite, CallTrace

# So few kinks in a row are located for a first derivative. Among more, their errors average out.
FEW_KINKS = 4

# These jump where a kink begins or ends a flat stretch, as in `relu(d - t) != 0`.
_TESTS_FOR_ZERO = {"eq", "ne", "bool", "logical_not", "logical_and", "logical_or"}


class Switch(NamedTuple):
    """A call whose modes are held."""

    operands: tuple[tuple[int, ...], ...]  # the shapes of its tensors
    shapes: tuple[tuple[int, ...], ...]  # of its modes
    outer: int  # Flattened, each is [outer, B, rest].
    surface: int  # the same for calls that switch together, whatever the values
    is_trained: bool  # It depends on time, and on a tensor that needs a gradient.
    is_timed: bool  # If not, the field is continuous there, and the time needs no derivative.


class SwitchSites(NamedTuple):
    by_site: dict[CallSite, Switch | None]  # with None for a call that could be one and is not
    has_kinks: bool  # The field's derivative jumps at other places too.
    mixes_rows: bool  # A switch belongs to no one row.
    obstacle: str | None  # why the switches cannot be followed


@functools.lru_cache(256)
def find_switches(trace: CallTrace, order: int, holds_kinks: bool = False) -> SwitchSites:
    """
    Args:
        order: that of the derivatives that the steps must resolve: 0, 1, or 2 for any higher.
        holds_kinks: whatever the order. In an algebraic equation, no step over one is short enough.
    """
    flow, batch = dataflow(trace), trace.tensors[0].shape[0]
    sites = (trace.calls[index].site for index in sorted({*flow.jumps, *flow.kinks}))
    by_site: dict[CallSite, Switch | None] = dict.fromkeys(sites)
    mixes_rows, obstacle = False, _late_comparison(trace)
    with trace.replaying():
        chosen, has_kinks = _choose(trace, order, holds_kinks)
        # Two masks of one comparison must agree at all times, if one indexes what the other took.
        surfaces = _surfaces(trace)
        timed = {surfaces[n]: chosen[n] for n in sorted(chosen, key=chosen.__getitem__)}
        chosen |= {n: timed[surfaces[n]] for n in flow.jumps if surfaces[n] in timed}
        found = (nan_reaches(trace) if batch > 1 and chosen else None) or []
        for index, is_timed in chosen.items():
            if (call := trace.calls[index]).is_hidden:
                obstacle = (
                    f"f uses {call.name} inside TorchScript, a torch.func transform or a "
                    "checkpoint, where the solver cannot find its jumps. Move it out into plain "
                    "torch code, or use a solver with fixed steps"
                )
                continue
            margins = margins_of(call, trace.made_up(call.operands))
            if not (margins and margins[0].numel()):
                continue
            if found and not any(each.margins[index].any() for each in found):
                continue  # It only shares its memory with what varies.
            outer = _outer(margins[0].shape[:-1], batch, found, index)
            mixes_rows = mixes_rows or outer is None
            is_trained = call.is_trained and flow.operands[index].smooth == TIME
            operands = tuple(trace.tensors[each].shape for each in call.operands)
            shapes = tuple(tuple(each.shape) for each in margins)
            by_site[call.site] = Switch(
                operands, shapes, outer or 1, surfaces[index], is_trained, is_timed
            )
    return SwitchSites(by_site, has_kinks, mixes_rows, obstacle)


def _choose(trace: CallTrace, order: int, holds_kinks: bool) -> tuple[dict[int, bool], bool]:
    """Return the calls to hold, with whether their times need derivatives; and if kinks remain."""
    flow, last_branch = dataflow(trace), max(dataflow(trace).branches, default=-1)
    chosen, kinks, upstream = dict[int, bool](), list[int](), 0
    for call, operands in zip(trace.calls, flow.operands, strict=True):
        if call.name in _TESTS_FOR_ZERO and operands.smooth:
            upstream |= operands.calls
    for index in sorted({*flow.jumps, *flow.kinks}, reverse=True):
        call, operands = trace.calls[index], flow.operands[index]
        # Before a branch, it may reach the result on the other one.
        precedes_branch = index < last_branch and call.name not in ORDERINGS
        is_reached = flow.reached >> index & 1 or precedes_branch
        if index in flow.jumps and is_reached:
            # One in time alone is located even so: a step could pass over a ramp up and down.
            may_pass = operands.smooth & STATE or _width(trace, index) > 1
            is_switch = not (may_pass and is_continuous(trace, index))
        elif index in flow.kinks and (is_reached or call.name in ORDERINGS or flow.uses_autograd):
            is_switch = not call.is_hidden and _may_make_pulse(trace, index, upstream)
        else:
            continue
        if is_switch:
            chosen[index], upstream = True, upstream | operands.calls
        else:
            kinks.append(index)

    # A second derivative jumps at a kink, and so does a field that differentiates one.
    is_timed = order > 1 or any(call.name == "grad" for call in trace.calls)
    are_few = sum(_width(trace, index) for index in kinks) <= FEW_KINKS and not flow.branches
    if is_timed or holds_kinks or (order and are_few):
        chosen |= {index: is_timed for index in kinks if not trace.calls[index].is_hidden}
    return chosen, flow.has_other_kinks or not chosen.keys() >= set(kinks)


def _surfaces(trace: CallTrace) -> list[int]:
    """Return for each call the first that compares, or otherwise uses, the very same values."""
    origins: dict[int, object] = {}  # of the tensors that calls made
    writes = [0] * len(trace.tensors)  # by storage
    firsts: dict[str, int] = {}
    found = []
    for index, call in enumerate(trace.calls):
        given = call.arguments(lambda n: [origins.get(n, n), writes[trace.tensors[n].storage]])
        name = "comparison" if call.name in COMPARISONS else call.function
        found.append(firsts.setdefault(repr((name, given)), index))
        for place, number in enumerate(call.results):
            if number in call.operands:
                writes[trace.tensors[number].storage] += 1
            else:
                origins[number] = call.name, found[-1], place
    return found


def _width(trace: CallTrace, index: int) -> float:
    """Return how many numbers of each row the call is applied to."""
    sizes = (math.prod(trace.tensors[each].shape) for each in trace.calls[index].operands)
    return max(sizes) / trace.tensors[0].shape[0]


def _may_make_pulse(trace: CallTrace, index: int, upstream: int) -> bool:
    """Whether a kink may make a pulse, as in `(u - 12).abs() < 0.1` or `relu(1 - t.abs())`."""
    name, varies = trace.calls[index].name, dataflow(trace).operands[index].smooth
    is_narrow, is_upstream = _width(trace, index) <= FEW_KINKS, bool(upstream >> index & 1)
    if varies & STATE:
        return name in KINKS and is_upstream and is_narrow
    return name in KINKS and (is_narrow or (is_upstream and name == "abs"))


def _outer(shape: Sequence[int], batch: int, found: Sequence[NanReach], index: int) -> int | None:
    """Return how many blocks of B rows an operand is made of, or None if it has no such rows."""
    if batch == 1:
        return 1
    for axis, size in enumerate(shape):
        before = math.prod(shape[:axis])
        for outer in (before, before * size // batch) if size % batch == 0 else ():
            if all(
                each.margins[index].shape == tuple(shape)
                and not (each.margins[index].reshape(outer, batch, -1) & ~each.rows[:, None]).any()
                for each in found
            ):
                return outer
    return None


def _late_comparison(trace: CallTrace) -> str | None:
    """`t.item() < d` hides its switch, and would leave `d` without that part of its gradient."""
    flow, has_escaped = dataflow(trace), False
    for call, operands in zip(trace.calls, flow.operands, strict=True):
        escapes = call.name in ("item", "float_of") and bool(operands.smooth)
        compares = call.name in COMPARISONS and type(call.args[-1]) is float and not operands.inputs
        has_escaped = has_escaped or escapes
        hides_switch = (has_escaped and compares) or (escapes and operands.inputs == TIME)
        if call.is_trained and hides_switch:
            return (
                "f takes t or u into Python, by .item(), float() or math, and there it meets a "
                "tensor that needs a gradient. The solver cannot see such a switch. Use torch's "
                "own operations on the tensors, as in t < d or (t / d).floor(). In an assert or "
                "a log, detach that tensor"
            )
    return None
