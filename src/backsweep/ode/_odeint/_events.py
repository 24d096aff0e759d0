"""torchdiffeq's `event_fn`, as terminal callbacks."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from backsweep.ode._callbacks import ContinuousCallback
from backsweep.ode._problem._inspection._dataflow import STATE, dataflow
from backsweep.ode._problem._inspection._trace import trace
from backsweep.ode._problem._layout import StateLayout

EventFn = Callable[[Tensor, Any], Any]


def _entries(event_fn: EventFn, t: Tensor, y: Any) -> Tensor:
    value = event_fn(t, y)
    return (value if isinstance(value, Tensor) else torch.full_like(t, value)).flatten().double()


def first_zero(event_fn: EventFn, t0: Tensor, y0: Any) -> list[ContinuousCallback]:
    """End the solve when any entry reaches zero. Any that start there are monitored apart."""
    signs = _entries(event_fn, t0, y0).detach().sign()

    def least(chosen: Tensor, signs: Tensor | int) -> ContinuousCallback:
        def condition(t: Tensor, y: Any) -> Tensor:
            value = (_entries(event_fn, t, y) * signs).expand(count)[chosen].min()
            if t.requires_grad and not value.requires_grad:
                value = value - (t - t.detach())  # A constant ends the solve at a fixed time.
            return value

        return ContinuousCallback(condition, terminal=True)

    apart, others, count = (signs == 0).nonzero(), signs.nonzero(), len(signs)
    return [*(least(each, 1) for each in apart), *([least(others, signs)] if len(others) else [])]


def refuse_lost_gradient(event_fn: EventFn, layout: StateLayout, t: Tensor, u: Tensor) -> None:
    """Have the backward pass raise, if the event was a constant that Python chose by the state."""
    if not u.requires_grad:
        return

    def entries(t: Tensor, u: Tensor) -> Tensor:
        return _entries(event_fn, t[0], layout.nest(u))

    traced, tensors = trace(entries, t.detach().to(u.dtype), u.detach())
    flow = dataflow(traced)
    compared = (tensors[each] for index in flow.jumps for each in traced.calls[index].operands)
    moves = any(flow.operands[index].inputs & STATE for index in flow.branches)
    if not flow.result.smooth and (
        moves or flow.escapes & STATE or any(x.requires_grad for x in compared)
    ):
        for each in t, u:
            if each.requires_grad:
                each.register_hook(_refuse)


def _refuse(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "event_fn ended the solve with a constant, which says nothing of how the event's time "
        "moves with y or a parameter. Return a value that crosses zero there, such as y - level."
    )
