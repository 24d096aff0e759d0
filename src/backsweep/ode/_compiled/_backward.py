"""The discrete adjoint's loop as a kernel: each row goes back over its own tape of steps."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from backsweep.compiler import BoundFunction, Buffer, KernelBuilder, leaf, masked_index, vjp
from backsweep.ode._adjoints._replay import RecordedEvent, StepTimes, replay_event, replay_step
from backsweep.ode._compiled._problem import KernelSettings, TapeEntry, from_buffers
from backsweep.ode._events._derivatives import RecordedRoot
from backsweep.ode._problem._definition import Problem
from backsweep.ode._rows import select, take_one
from backsweep.ode._solvers._dense_output import DenseOutput


def backward_kernel(
    builder: KernelBuilder,
    settings: KernelSettings,
    buffers: Mapping[str, Buffer],
    functions: Sequence[BoundFunction],
) -> None:
    unheld = from_buffers(builder, settings, buffers, functions)
    left = builder.variable(buffers["taped"].load())
    cotangents = builder.variable((buffers["of_t"].load(), buffers["of_u"].load()))

    def step_back() -> None:
        index = left.get() - 1
        is_active = index >= 0
        for function in functions:
            function.mask.set(is_active)
        step = TapeEntry(*buffers["steps"].load(index).unbind(1))
        modes = buffers["modes"].load(index) if settings.modes else None
        problem = unheld.holding(modes, step.slot.long())
        t, u, stop = map(leaf, (step.t, buffers["states"].load(index), step.t_step))
        times = StepTimes(t, step.t_step, step.t_first, step.t_last)
        t_to, end, dense, _ = replay_step(problem, times, (step.to_stop != 0, stop), u, order=1)
        assert dense is not None

        # The event and the saves are differentiated apart, since a step may have none, or many.
        reached, after = [*dense, t_to, end], cotangents.get()
        of_reached = builder.variable([*map(torch.zeros_like, dense), *after])
        if settings.callbacks:
            builder.if_any(
                is_active & ((step.priority < len(settings.callbacks)) | (step.located != 0)),
                lambda: of_reached.set(_event(problem, buffers, step, is_active, reached, *after)),
            )
        *of_dense, of_t_to, of_end = of_reached.get()
        of_dense = _saves(builder, problem, buffers, step, dense, of_dense)

        pairs = list(zip(reached, [*of_dense, of_t_to, of_end], strict=True))
        of_t, of_u, of_stop = vjp(pairs, [t, u, stop])
        buffers["of_stops"].store(
            of_stop, masked_index(step.to_stop != 0, step.stop.long()), add=True
        )
        cotangents.set((select(is_active, of_t, after[0]), select(is_active, of_u, after[1])))
        left.set(index)

    builder.while_any(lambda: left.get() > 0, step_back)
    for name, value in zip(("of_t0", "of_u0"), cotangents.get(), strict=True):
        buffers[name].store(value)


def _event(
    problem: Problem,
    buffers: Mapping[str, Buffer],
    step: TapeEntry,
    is_active: Tensor,
    reached: Sequence[Tensor],
    of_t: Tensor,
    of_u: Tensor,
) -> list[Tensor]:
    """Return the cotangents of `reached`, from those after the event."""
    leaves = [leaf(each) for each in reached]
    *dense, t, u = leaves
    priority, slot, count = step.priority.long(), step.slot.long(), len(problem.system.callbacks)
    root = (
        RecordedRoot(step.offset, step.rate, step.located != 0)
        if problem.system.monitored
        else None
    )
    values = {each: leaf(take_one(table, slot)) for each, table in problem.values.items()}
    event = RecordedEvent(dict.fromkeys(range(count), False), priority, step.t_end, root, values)
    replayed = replay_event(problem, event, DenseOutput(*dense), t, u, order=1)

    place = masked_index(is_active & (priority < count), step.event.long())
    logged = [buffers[name].load(place) for name in ("of_times", "of_before", "of_after")]
    found = vjp(replayed.pairs(of_t, of_u, logged), [*leaves, *values.values()])
    for each, gradient in zip(values, found[len(leaves) :], strict=True):
        if gradient.is_floating_point():
            own = masked_index(is_active & (priority == each), slot)
            buffers[f"of_values{each}"].store(gradient, own, add=True)
    return found[: len(leaves)]


def _saves(
    builder: KernelBuilder,
    problem: Problem,
    buffers: Mapping[str, Buffer],
    step: TapeEntry,
    dense: DenseOutput,
    of_dense: list[Tensor],
) -> list[Tensor]:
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
