"""Which calls of a field are switches: the jumps that the solver must hold, and step to."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from backsweep.ode._inspection._continuity import is_continuous
from backsweep.ode._inspection._coupling import Spread, margins_of, spreads
from backsweep.ode._inspection._dataflow import STATE, dataflow
from backsweep.ode._inspection._jumps import KINKS, ORDERINGS
from backsweep.ode._inspection._trace import Site, Trace


class Switch(NamedTuple):
    """A call whose modes are held."""

    operands: tuple[tuple[int, ...], ...]  # the shapes of its tensors
    shapes: tuple[tuple[int, ...], ...]  # of its modes
    outer: int  # Flattened, each is [outer, B, rest].


class Switches(NamedTuple):
    by_site: dict[Site, Switch | None]  # with None for a call that could be one and is not
    has_kinks: bool  # The field's derivative jumps at other places too.
    mixes_rows: bool  # A switch belongs to no one row.
    obstacle: str | None  # why the switches cannot be followed


@functools.lru_cache(256)
def find_switches(trace: Trace, with_kinks: bool) -> Switches:
    """`with_kinks` is for second derivatives, which see the jumps of the first."""
    flow, calls, batch = dataflow(trace), trace.calls, trace.tensors[0].shape[0]
    last_branch = max(flow.branches, default=-1)
    # A field that differentiates a kink jumps there.
    with_kinks = with_kinks or any(call.name == "grad" for call in calls)
    candidates = sorted({*flow.jumps, *flow.kinks})
    by_site: dict[Site, Switch | None] = {calls[index].site: None for index in candidates}
    has_kinks = flow.has_kinks and not with_kinks
    mixes_rows, obstacle, upstream = False, _late_comparison(trace), 0
    with trace.replaying():
        for index in reversed(candidates):
            call, varies = calls[index], flow.operands[index].smooth
            # Before a branch, it may reach the result on the other one.
            is_reached = flow.reached >> index & 1
            is_reached = is_reached or (index < last_branch and call.name not in ORDERINGS)
            is_narrow = math.prod(trace.tensors[call.operands[0]].shape) <= batch
            if index in flow.jumps and is_reached:
                # A narrow one is located even so: a step could pass over a whole ramp up and down.
                may_pass = not with_kinks and (varies & STATE or not is_narrow)
                if may_pass and is_continuous(trace, index):
                    has_kinks = True
                    continue
            elif (
                index not in flow.kinks
                or call.is_hidden
                or not (with_kinks or (call.name in KINKS and _sharpens(trace, index, upstream)))
            ):
                continue
            if call.is_hidden:
                obstacle = (
                    f"f uses {call.name} inside TorchScript or a torch.func transform, where the "
                    "solver cannot find its jumps. Move it out into plain torch code, or use a "
                    "solver with fixed steps"
                )
                continue
            values = trace.made_up(call.operands)
            shapes = tuple(tuple(each.shape) for each in margins_of(call, values))
            found = spreads(trace) if batch > 1 else None
            if not (shapes and math.prod(shapes[0])):
                continue
            if found and not any(each.margins[index].any() for each in found):
                continue  # It only shares its memory with what varies.
            outer = _outer(shapes[0][:-1], batch, found or [], index)
            mixes_rows = mixes_rows or outer is None
            operands = tuple(trace.tensors[each].shape for each in call.operands)
            by_site[call.site] = Switch(operands, shapes, outer or 1)
            upstream |= flow.operands[index].calls
    return Switches(by_site, has_kinks, mixes_rows, obstacle)


def _sharpens(trace: Trace, index: int, upstream: int) -> bool:
    """Whether a kink may give a switch's margin a spike, as in `(t - 12).abs() < 0.1`."""
    flow, call = dataflow(trace), trace.calls[index]
    is_narrow = math.prod(trace.tensors[call.operands[0]].shape) <= trace.tensors[0].shape[0]
    is_timed = call.name == "abs" and not flow.operands[index].smooth & STATE
    return bool(upstream >> index & 1) and (is_narrow or is_timed)


def _outer(shape: Sequence[int], batch: int, found: Sequence[Spread], index: int) -> int | None:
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


def _late_comparison(trace: Trace) -> str | None:
    """`t.item() < d` hides its switch, and would leave `d` without that part of its gradient."""
    flow, has_escaped = dataflow(trace), False
    for call, operands in zip(trace.calls, flow.operands, strict=True):
        has_escaped = has_escaped or (call.name in ("item", "float_of") and bool(operands.smooth))
        if has_escaped and call.compares_trained and not operands.inputs:
            return (
                "f takes t or u into Python, by .item() or float(), and then compares a number "
                "with a tensor that needs a gradient. The solver cannot see that switch. Compare "
                "the tensors themselves, as in t < d"
            )
    return None
