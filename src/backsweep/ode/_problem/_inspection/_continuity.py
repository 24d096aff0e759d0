"""Whether the jump of a comparison is gone again before it reaches the result.

`where(x > 0, x, x / 100)` needs no event. The trace is run on made-up values, with `x` just to
either side of its threshold and further to either side. A result that differs far more in the
second pair than in the first is continuous. Made-up values keep a jump that happens to be zero now,
as with a dose of zero, from passing for none. In any doubt the answer is no, which costs only time.
"""

import torch
from torch import Tensor

from backsweep.ode._problem._inspection._dataflow import dataflow, sources
from backsweep.ode._problem._inspection._discontinuities import COMPARISONS
from backsweep.ode._problem._inspection._trace import READS, CallTrace, TensorRef, TorchCall

_SELECTIONS = {"where", "masked_fill", "setitem"}
_ARITHMETIC = {"mul", "add", "sub", "rsub", "lerp", "addcmul"}
_FAR = 1e-2
_MOST_CALLS = 50_000  # to replay, for all comparisons of a function


def is_continuous(trace: CallTrace, index: int) -> bool:
    """Call inside `trace.replaying()`."""
    call, work = trace.calls[index], len(dataflow(trace).jumps) * len(trace.calls)
    if call.name not in {*COMPARISONS, "sign", "heaviside", "signbit"} or work > _MOST_CALLS:
        return False
    given = [*call.args, *dict(call.kwargs).values()]
    left, right = given[:2] if call.name in COMPARISONS else (call.args[0], 0)
    try:
        return trace.is_replayable and any(
            all(_vanishes(trace, index, n, level, sign) for n, sign in _preimages(trace, x))
            for x, level in ((left, right), (right, left))
            if isinstance(x, TensorRef)
        )
    except (RuntimeError, TypeError, ValueError, IndexError):  # The made-up values do not suit it.
        return False


def _preimages(trace: CallTrace, x: TensorRef) -> list[tuple[int, int]]:
    """Return the tensors to set, and the signs to give the threshold, so that `x` meets it."""
    for call in trace.calls:
        if call.name == "abs" and call.results == (x.number,) != call.operands:
            return [(call.operands[0], 1), (call.operands[0], -1)]
    return [(x.number, 1)]


def _vanishes(trace: CallTrace, index: int, x: int, level: TensorRef | float, sign: int) -> bool:
    """Whether the result is continuous where tensor `x` crosses `sign * level`."""
    entries, calls = trace.tensors, trace.calls
    base = trace.made_up()
    for call in calls[:index]:
        if call.name not in READS:
            call.run(base)
    threshold = sign * (base[level.number] if isinstance(level, TensorRef) else level)
    threshold = torch.zeros_like(base[x]) + threshold
    near = threshold.abs() * torch.finfo(threshold.dtype).eps + 1e-30
    far = _FAR * (1 + threshold.abs())
    slope = float((near / far).max())

    # `x` is set once it is complete, so that every use of it sees the same.
    aliases = {n for n, each in enumerate(entries) if each.storage == entries[x].storage}
    writes = (
        place
        for place, call in enumerate(calls[:index])
        if x in call.results or aliases.intersection(call.operands, call.results)
    )
    ready = max(writes, default=-1) + 1
    runs = [trace.made_up() for _ in range(4)]
    jumping: set[int] = set()  # storages
    for place, call in enumerate(calls):
        if place == ready:
            for values, shift in zip(runs, (near, -near, far, -1.3 * far), strict=True):
                values[x].copy_(threshold + shift)
        reached = [each for each in sources(call) if entries[each].storage in jumping]
        if call.name in READS:
            if reached:
                return False
            continue
        may_cancel = _may_cancel(call, [[values[n] for values in runs] for n in reached])
        for values in runs:
            call.run(values)
        for number in call.results if reached or place == index else ():
            if not (may_cancel and _is_smooth([values[number] for values in runs], slope)):
                jumping.add(entries[number].storage)
    return entries[trace.result].storage not in jumping


def _may_cancel(call: TorchCall, operands: list[list[Tensor]]) -> bool:
    """Only a jump that is there can be seen to vanish: elsewhere a mask may be hiding it."""
    if call.name in _SELECTIONS:
        operands = [each for each in operands if each[0].dtype == torch.bool]
    elif call.name not in _ARITHMETIC:
        return False
    return bool(operands) and all(
        above.shape == below.shape and bool((above != below).all()) for above, below, *_ in operands
    )


def _is_smooth(results: list[Tensor], slope: float) -> bool:
    above, below, far_above, far_below = results
    if not above.is_floating_point():
        return False
    change = (far_above - above).abs() + (far_below - below).abs()
    allowed = 30 * slope * change + 8 * torch.finfo(above.dtype).eps * above.abs()
    return bool(((change > 0) & ((above - below).abs() <= allowed)).all())
