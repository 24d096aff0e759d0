"""A state that is the solver's one row: given without a batch, or with rows that are coupled."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep._torch import tree_map
from backsweep.ode._arguments import as_tensor
from backsweep.ode._host_sync import largest
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._solution import Solution

_MOST_SAVED = 2**28  # numbers, when coupled rows are each saved at all the rows' times


class SharedTimes(NamedTuple):
    span: tuple[Tensor, Tensor]
    saveat: Any
    slots: Tensor | None  # [T, B]: where each row's saves are, if they differ


def shared_times(
    culprit: str, layout: StateLayout, span: Any, saveat: Any, own: str | None
) -> SharedTimes:
    """Return the times for one system of all the rows, or raise if they cannot be one.

    Args:
        own: what else each row has of its own, if anything.
    """
    t0, t1 = ends = [as_tensor(each, "span").reshape(-1) for each in span]
    is_own = any(
        len(each) > 1 and (each.requires_grad or largest(each != each[0])[0]) for each in ends
    )
    if own or is_own:
        raise ValueError(
            f"The rows of u0 are taken to be {layout.batch} independent samples, each with its own "
            f"{own or 'span'}, but {culprit} mixes them. If u0 is one "
            "system, pass batched=False. If it is a batch, compute each row from its own state and "
            "time alone: write u[:, 0] for u[0], t[:, None] beside a state [B, D], and torch.where "
            "for an if. An assert on a comparison counts as an if."
        )
    times = None if saveat is None else as_tensor(saveat, "saveat")
    if times is None or times.ndim < 2 or times.shape[1] == 1:
        return SharedTimes((t0[0], t1[0]), saveat, None)
    if times.numel() * layout.batch * layout.width > _MOST_SAVED:
        raise ValueError(
            f"{culprit} mixes the rows of u0, so each is saved at all {times.numel():,} times of "
            f"saveat, which takes more than {_MOST_SAVED:,} numbers. Give saveat as [T]."
        )
    order = (times.detach().flatten() * (t1[0] - t0[0]).detach().sign().to(times)).argsort()
    slots = order.argsort().view_as(times).to(layout.device)
    return SharedTimes((t0[0], t1[0]), times.flatten()[order], slots)


def _with_rows(solution: Solution, change: Callable[[Tensor], Tensor]) -> Solution:
    """Apply `change` to all that has the solver's rows as its last axis. The states have none."""

    def changed(record: Any, *names: str) -> Any:
        return dataclasses.replace(record, **{n: change(getattr(record, n)) for n in names})

    whole: Solution = changed(solution, "valid", "t_final", "status", "ts")
    events = changed(solution.events, "times", "callback", "valid", "rate")
    if events.fired is not None:
        events = dataclasses.replace(events, fired=change(events.fired.mT))
    return dataclasses.replace(
        whole,
        events=events,
        stats=changed(solution.stats, "accepted", "rejected"),
    )


def without_batch(solution: Solution) -> Solution:
    return _with_rows(solution, lambda each: each.squeeze(-1))


def as_batch(solution: Solution, batch: int, slots: Tensor | None) -> Solution:
    solution = _with_rows(solution, lambda each: each.repeat_interleave(batch, -1))
    if slots is None:
        return solution
    rows = torch.arange(batch, device=slots.device)
    ys, valid, ts = tree_map(lambda x: x[slots, rows], (solution.ys, solution.valid, solution.ts))
    return dataclasses.replace(solution, ys=ys, valid=valid, ts=ts)
