"""The discrete adjoint, as a driver: each row repeats its steps, last first, and pulls back."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from backsweep.compiler import BoundFunction, Buffer, KernelBuilder, leaf, masked_index, vjp
from backsweep.ode._adjoints._replay import Root, end_at_root, pin_times
from backsweep.ode._autodiff._implicit_function import pin
from backsweep.ode._compiled._problem import Form, Step, put_together
from backsweep.ode._events._derivatives import apply_affects
from backsweep.ode._problem._definition import Problem
from backsweep.ode._rows import select, take_one
from backsweep.ode._solvers._runge_kutta import Interval, Piece


def sweep(
    builder: KernelBuilder,
    form: Form,
    buffers: Mapping[str, Buffer],
    functions: Sequence[BoundFunction],
) -> None:
    unheld = put_together(builder, form, buffers, functions)
    left = builder.variable(buffers["taped"].load())
    cotangents = builder.variable((buffers["of_t"].load(), buffers["of_u"].load()))

    def retreat() -> None:
        index = left.get() - 1
        is_live = index >= 0
        for function in functions:
            function.mask.set(is_live)
        step = Step(*buffers["steps"].load(index).unbind(1))
        modes = buffers["modes"].load(index) if form.modes else None
        problem = unheld.holding(modes, step.slot.long())
        t, u, stop = map(leaf, (step.t, buffers["states"].load(index), step.t_step))
        times = t, step.t_step, step.t_first, step.t_last
        t_to, t_first, t_last = pin_times(problem, times, step.to_stop != 0, stop)
        interval = Interval(t_to - t, t_first, t_last)
        stages = problem.step(interval, u, problem.system.field(t_first, u), order=1)
        piece = Piece.spanning(t, interval.h, u, stages)

        # The event and the saves are differentiated apart, since a step may have none, or many.
        reached, after = [*piece, t_to, stages.end], cotangents.get()
        of_reached = builder.variable([*map(torch.zeros_like, piece), *after])
        if form.rules:
            builder.if_any(
                is_live & ((step.rank < len(form.rules)) | (step.located != 0)),
                lambda: of_reached.set(_event(problem, buffers, step, is_live, reached, *after)),
            )
        *of_piece, of_t_to, of_end = of_reached.get()
        of_piece = _saves(builder, problem, buffers, step, piece, of_piece)

        pairs = list(zip(reached, [*of_piece, of_t_to, of_end], strict=True))
        of_t, of_u, of_stop = vjp(pairs, [t, u, stop])
        buffers["of_stops"].store(
            of_stop, masked_index(step.to_stop != 0, step.stop.long()), add=True
        )
        cotangents.set((select(is_live, of_t, after[0]), select(is_live, of_u, after[1])))
        left.set(index)

    builder.while_any(lambda: left.get() > 0, retreat)
    for name, value in zip(("of_t0", "of_u0"), cotangents.get(), strict=True):
        buffers[name].store(value)


def _event(
    problem: Problem,
    buffers: Mapping[str, Buffer],
    step: Step,
    is_live: Tensor,
    reached: Sequence[Tensor],
    of_t: Tensor,
    of_u: Tensor,
) -> list[Tensor]:
    """Return the cotangents of `reached`, from those after the event."""
    leaves = [leaf(each) for each in reached]
    *piece, t, before = leaves
    rank, slot, rules = step.rank.long(), step.slot.long(), len(problem.system.rules)
    fired = dict.fromkeys(range(rules), False)
    if problem.system.watched:
        root = Root(rank, step.offset, step.rate, step.located != 0)
        t, before = end_at_root(problem, fired, root, Piece(*piece), t, before, order=1)
    t = pin(step.t_end, t)
    values = {each: leaf(take_one(table, slot)) for each, table in problem.values.items()}
    after = apply_affects(problem.system, fired, rank, t, before, values)

    place = masked_index(is_live & (rank < rules), step.event.long())
    of_time, of_before, of_after = (
        buffers[name].load(place) for name in ("of_times", "of_before", "of_after")
    )
    pairs = [(t, of_t + of_time), (before, of_before), (after, of_u + of_after)]
    found = vjp(pairs, [*leaves, *values.values()])
    for each, gradient in zip(values, found[len(leaves) :], strict=True):
        if gradient.is_floating_point():
            own = masked_index(is_live & (rank == each), slot)
            buffers[f"of_values{each}"].store(gradient, own, add=True)
    return found[: len(leaves)]


def _saves(
    builder: KernelBuilder,
    problem: Problem,
    buffers: Mapping[str, Buffer],
    step: Step,
    piece: Piece,
    of_piece: list[Tensor],
) -> list[Tensor]:
    """Return `of_piece`, plus what the step's saves add to it."""
    cursor, total = builder.variable(step.saved.long()), builder.variable(of_piece)

    def save() -> None:
        slot = masked_index(cursor.get() < step.saved_after, cursor.get())
        own, time = Piece(*map(leaf, piece)), leaf(buffers["saves"].load(slot))
        y = own.at_one(problem.method, torch.where(slot >= 0, time - own.t, 0))
        *more, of_time = vjp([(y, buffers["of_ys"].load(slot))], [*own, time])
        total.add(more)
        buffers["of_saves"].store(of_time, slot)
        cursor.set(cursor.get() + 1)

    builder.while_any(lambda: cursor.get() < step.saved_after, save)
    return total.get()
