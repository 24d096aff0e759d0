"""The discrete adjoint, as a driver: each row repeats its steps, last first, and pulls back."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from backsweep.compiler import BoundFunction, Buffer, KernelBuilder, leaf, masked_index, vjp
from backsweep.ode._adjoints._replay import RecordedRoot, differentiable_times, end_at_root
from backsweep.ode._autodiff._implicit_function import straight_through
from backsweep.ode._compiled._problem import KernelSettings, TapeEntry, from_buffers
from backsweep.ode._events._derivatives import apply_affects
from backsweep.ode._problem._definition import Problem
from backsweep.ode._rows import select, take_one
from backsweep.ode._solvers._runge_kutta import DenseOutput, Interval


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
        is_live = index >= 0
        for function in functions:
            function.mask.set(is_live)
        step = TapeEntry(*buffers["steps"].load(index).unbind(1))
        modes = buffers["modes"].load(index) if settings.modes else None
        problem = unheld.holding(modes, step.slot.long())
        t, u, stop = map(leaf, (step.t, buffers["states"].load(index), step.t_step))
        times = t, step.t_step, step.t_first, step.t_last
        t_to, t_first, t_last = differentiable_times(problem, times, step.to_stop != 0, stop)
        interval = Interval(t_to - t, t_first, t_last)
        stages = problem.step(interval, u, problem.system.field(t_first, u), order=1)
        dense = DenseOutput.spanning(t, interval.h, u, stages)

        # The event and the saves are differentiated apart, since a step may have none, or many.
        reached, after = [*dense, t_to, stages.end], cotangents.get()
        of_reached = builder.variable([*map(torch.zeros_like, dense), *after])
        if settings.callbacks:
            builder.if_any(
                is_live & ((step.priority < len(settings.callbacks)) | (step.located != 0)),
                lambda: of_reached.set(_event(problem, buffers, step, is_live, reached, *after)),
            )
        *of_dense, of_t_to, of_end = of_reached.get()
        of_dense = _saves(builder, problem, buffers, step, dense, of_dense)

        pairs = list(zip(reached, [*of_dense, of_t_to, of_end], strict=True))
        of_t, of_u, of_stop = vjp(pairs, [t, u, stop])
        buffers["of_stops"].store(
            of_stop, masked_index(step.to_stop != 0, step.stop.long()), add=True
        )
        cotangents.set((select(is_live, of_t, after[0]), select(is_live, of_u, after[1])))
        left.set(index)

    builder.while_any(lambda: left.get() > 0, step_back)
    for name, value in zip(("of_t0", "of_u0"), cotangents.get(), strict=True):
        buffers[name].store(value)


def _event(
    problem: Problem,
    buffers: Mapping[str, Buffer],
    step: TapeEntry,
    is_live: Tensor,
    reached: Sequence[Tensor],
    of_t: Tensor,
    of_u: Tensor,
) -> list[Tensor]:
    """Return the cotangents of `reached`, from those after the event."""
    leaves = [leaf(each) for each in reached]
    *dense, t, before = leaves
    priority, slot, callbacks = (
        step.priority.long(),
        step.slot.long(),
        len(problem.system.callbacks),
    )
    fired = dict.fromkeys(range(callbacks), False)
    if problem.system.monitored:
        root = RecordedRoot(priority, step.offset, step.rate, step.located != 0)
        t, before = end_at_root(problem, fired, root, DenseOutput(*dense), t, before, order=1)
    t = straight_through(step.t_end, t)
    values = {each: leaf(take_one(table, slot)) for each, table in problem.values.items()}
    after = apply_affects(problem.system, fired, priority, t, before, values)

    place = masked_index(is_live & (priority < callbacks), step.event.long())
    of_time, of_before, of_after = (
        buffers[name].load(place) for name in ("of_times", "of_before", "of_after")
    )
    pairs = [(t, of_t + of_time), (before, of_before), (after, of_u + of_after)]
    found = vjp(pairs, [*leaves, *values.values()])
    for each, gradient in zip(values, found[len(leaves) :], strict=True):
        if gradient.is_floating_point():
            own = masked_index(is_live & (priority == each), slot)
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
    state, total = builder.variable(step.saved.long()), builder.variable(of_dense)

    def save() -> None:
        slot = masked_index(state.get() < step.saved_after, state.get())
        own, time = DenseOutput(*map(leaf, dense)), leaf(buffers["saves"].load(slot))
        y = own.at_one(problem.method, torch.where(slot >= 0, time - own.t, 0))
        *more, of_time = vjp([(y, buffers["of_ys"].load(slot))], [*own, time])
        total.add(more)
        buffers["of_saves"].store(of_time, slot)
        state.set(state.get() + 1)

    builder.while_any(lambda: state.get() < step.saved_after, save)
    return total.get()
