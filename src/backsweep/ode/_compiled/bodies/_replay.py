"""The solve once more, along its tape. The compiler differentiates this kernel in forward mode."""

from collections.abc import Mapping, Sequence

import torch

from backsweep.compiler import BoundFunction, Buffer, KernelBuilder, leaf, masked_index
from backsweep.ode._autodiff._implicit_function import straight_through
from backsweep.ode._compiled.bodies._problem import from_buffers
from backsweep.ode._compiled.bodies._taped_step import Reached, ReplaySettings, TapedStep
from backsweep.ode._indexing import select


def replay_kernel(
    builder: KernelBuilder,
    settings: ReplaySettings,
    buffers: Mapping[str, Buffer],
    functions: Sequence[BoundFunction],
) -> None:
    problem, count = (
        from_buffers(builder, settings.solve, buffers, functions),
        buffers["taped"].load(),
    )
    t0, u0 = problem.clock.start[:, 0], buffers["u0"].load()
    if problem.has_constraints:
        first = TapedStep(problem, settings, buffers, masked_index(count > 0, 0 * count))
        u0 = first.consistent_start(t0, u0)
    done, point = builder.variable(0 * count), builder.variable((t0, u0))

    def step_on() -> None:
        index = masked_index(done.get() < count, done.get())
        step, (t, u) = TapedStep(problem, settings, buffers, index), point.get()
        # The values are the tape's, so that no rounding can grow.
        start = leaf(straight_through(step.entry.t, t)), straight_through(step.state, u)
        for name, value in zip(("starts", "start_states"), start, strict=True):
            buffers[name].store(value, index)
        reached = step.take(*start, leaf(step.stop_time))
        saves(step, reached)
        point.set((torch.where(step.is_active, reached.t, t), select(step.is_active, reached.u, u)))
        if step.callbacks:
            builder.if_any(step.has_event, lambda: event(step, reached))
        done.set(done.get() + 1)

    def event(step: TapedStep, reached: Reached) -> None:
        replayed, (t, u) = step.event(reached, step.values()), point.get()
        for (name, slot), value in zip(step.log_slots.items(), replayed, strict=True):
            buffers[name].store(value, slot)
        point.set(
            (torch.where(step.is_active, replayed.t, t), select(step.is_active, replayed.u, u))
        )

    def saves(step: TapedStep, reached: Reached) -> None:
        next_slot = builder.variable(step.entry.saved.long())

        def save() -> None:
            slot = masked_index(next_slot.get() < step.entry.saved_after, next_slot.get())
            buffers["ys"].store(step.save(reached.dense, slot, buffers["saves"].load(slot)), slot)
            next_slot.set(next_slot.get() + 1)

        builder.while_any(lambda: next_slot.get() < step.entry.saved_after, save)

    builder.while_any(lambda: done.get() < count, step_on)
    for name, value in zip(("t", "u"), point.get(), strict=True):
        buffers[name].store(value)
