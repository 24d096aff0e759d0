"""The discrete adjoint's loop as a kernel: each row goes back over its own tape of steps."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from backsweep.compiler import BoundFunction, Buffer, KernelBuilder, leaf, masked_index, vjp
from backsweep.ode._adjoints._replay import Replayer
from backsweep.ode._compiled._problem import KernelSettings, TapeEntry, from_buffers
from backsweep.ode._events._derivatives import RecordedEvent, RecordedRoot
from backsweep.ode._indexing import select, take_one
from backsweep.ode._solvers._dense_output import DenseOutput

_Tensors: TypeAlias = Sequence[Tensor]


def backward_kernel(
    builder: KernelBuilder,
    settings: KernelSettings,
    buffers: Mapping[str, Buffer],
    functions: Sequence[BoundFunction],
) -> None:
    problem, count = from_buffers(builder, settings, buffers, functions), len(settings.callbacks)
    left = builder.variable(buffers["taped"].load())
    cotangents = builder.variable((buffers["of_t"].load(), buffers["of_u"].load()))

    def step_back() -> None:
        index = left.get() - 1
        is_active = index >= 0
        for function in functions:
            function.mask.set(is_active)
        step = TapeEntry(*buffers["steps"].load(index).unbind(1))
        modes = buffers["modes"].load(index) if settings.modes else None
        replay = Replayer(problem.holding(modes, step.slot.long()), order=1)
        t, u, stop = map(leaf, (step.t, buffers["states"].load(index), step.t_step))
        times, to_stop = (t, step.t_step, step.t_first, step.t_last), step.to_stop != 0
        t_to, end, dense, _ = replay.step(times, (to_stop, stop), u, end_only=False)
        assert dense is not None

        # The event and the saves are differentiated apart, since a step may have none, or many.
        reached, after = [*dense, t_to, end], cotangents.get()
        of_reached = builder.variable([*map(torch.zeros_like, dense), *after])
        if count:
            builder.if_any(
                is_active & ((step.priority < count) | (step.located != 0)),
                lambda: of_reached.set(through_event(replay, step, is_active, reached, after)),
            )
        *of_dense, of_t_to, of_end = of_reached.get()
        of_dense = through_saves(step, dense, of_dense)

        pairs = list(zip(reached, [*of_dense, of_t_to, of_end], strict=True))
        of_t, of_u, of_stop = vjp(pairs, [t, u, stop])
        buffers["of_stops"].store(of_stop, masked_index(to_stop, step.stop.long()), add=True)
        cotangents.set((select(is_active, of_t, after[0]), select(is_active, of_u, after[1])))
        left.set(index)

    def through_event(
        replay: Replayer, step: TapeEntry, rows: Tensor, reached: _Tensors, after: _Tensors
    ) -> list[Tensor]:
        """Return the cotangents of `reached`, from those of the time and state after the event."""
        *dense, t, u = leaves = [leaf(each) for each in reached]
        priority, slot = step.priority.long(), step.slot.long()
        root = RecordedRoot(step.offset, step.rate, step.located != 0)
        values = {each: leaf(take_one(table, slot)) for each, table in problem.values.items()}
        event = RecordedEvent(dict.fromkeys(range(count), False), priority, step.t_end, values)
        replayed = replay.event(
            event, root if settings.monitored else None, DenseOutput(*dense), t, u
        )

        place = masked_index(rows & (priority < count), step.event.long())
        logged = [buffers[name].load(place) for name in ("of_times", "of_before", "of_after")]
        found = vjp(replayed.pairs(after[0], after[1], logged), [*leaves, *values.values()])
        for each, gradient in zip(values, found[len(leaves) :], strict=True):
            if gradient.is_floating_point():
                own = masked_index(rows & (priority == each), slot)
                buffers[f"of_values{each}"].store(gradient, own, add=True)
        return found[: len(leaves)]

    def through_saves(step: TapeEntry, dense: DenseOutput, of_dense: list[Tensor]) -> list[Tensor]:
        """Return `of_dense`, plus what the step's saves add to it."""
        next_slot, total = builder.variable(step.saved.long()), builder.variable(of_dense)

        def save() -> None:
            slot = masked_index(next_slot.get() < step.saved_after, next_slot.get())
            own, time = DenseOutput(*map(leaf, dense)), leaf(buffers["saves"].load(slot))
            y = own.at_one(problem.method, torch.where(slot >= 0, time - own.t, 0))
            *more, of_time = vjp([(y, buffers["of_ys"].load(slot))], [*own, time])
            total.add(more)
            buffers["of_saves"].store(of_time, slot)
            next_slot.set(next_slot.get() + 1)

        builder.while_any(lambda: next_slot.get() < step.saved_after, save)
        return total.get()

    builder.while_any(lambda: left.get() > 0, step_back)
    for name, value in zip(("of_t0", "of_u0"), cotangents.get(), strict=True):
        buffers[name].store(value)
