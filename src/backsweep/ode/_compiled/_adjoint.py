"""The discrete adjoint, as a driver: each row repeats its steps, last first, and pulls back."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from backsweep.compiler import Bound, Machine, Table, leaf, only, pull_back
from backsweep.ode._compiled._problem import Form, Step, put_together
from backsweep.ode._implicit import pin
from backsweep.ode._jumps import apply_affects
from backsweep.ode._problem import Problem
from backsweep.ode._replay import Root, end_at_root, pin_times
from backsweep.ode._rows import select, take_one
from backsweep.ode._runge_kutta import Interval, Piece


def sweep(
    machine: Machine, form: Form, tables: Mapping[str, Table], functions: Sequence[Bound]
) -> None:
    unheld = put_together(machine, form, tables, functions)
    left = machine.variable(tables["taped"].load())
    cotangents = machine.variable((tables["of_t"].load(), tables["of_u"].load()))

    def retreat() -> None:
        index = left.get() - 1
        is_live = index >= 0
        for function in functions:
            function.rows.set(is_live)
        step = Step(*tables["steps"].load(index).unbind(1))
        modes = tables["modes"].load(index) if form.modes else None
        problem = unheld.holding(modes, step.slot.long())
        t, u, stop = map(leaf, (step.t, tables["states"].load(index), step.t_step))
        times = t, step.t_step, step.t_first, step.t_last
        t_to, t_first, t_last = pin_times(problem, times, step.to_stop != 0, stop)
        interval = Interval(t_to - t, t_first, t_last)
        stages = problem.step(interval, u, problem.system.field(t_first, u), order=1)
        piece = Piece.spanning(t, interval.h, u, stages)

        # The event and the saves are differentiated apart, since a step may have none, or many.
        reached, after = [*piece, t_to, stages.end], cotangents.get()
        of_reached = machine.variable([*map(torch.zeros_like, piece), *after])
        if form.rules:
            machine.when(
                is_live & ((step.rank < len(form.rules)) | (step.located != 0)),
                lambda: of_reached.set(_event(problem, tables, step, is_live, reached, *after)),
            )
        *of_piece, of_t_to, of_end = of_reached.get()
        of_piece = _saves(machine, problem, tables, step, piece, of_piece)

        pairs = list(zip(reached, [*of_piece, of_t_to, of_end], strict=True))
        of_t, of_u, of_stop = pull_back(pairs, [t, u, stop])
        tables["of_stops"].store(of_stop, only(step.to_stop != 0, step.stop.long()), add=True)
        cotangents.set((select(is_live, of_t, after[0]), select(is_live, of_u, after[1])))
        left.set(index)

    machine.loop(lambda: left.get() > 0, retreat)
    for name, value in zip(("of_t0", "of_u0"), cotangents.get(), strict=True):
        tables[name].store(value)


def _event(
    problem: Problem,
    tables: Mapping[str, Table],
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

    place = only(is_live & (rank < rules), step.event.long())
    of_time, of_before, of_after = (
        tables[name].load(place) for name in ("of_times", "of_before", "of_after")
    )
    pairs = [(t, of_t + of_time), (before, of_before), (after, of_u + of_after)]
    found = pull_back(pairs, [*leaves, *values.values()])
    for each, gradient in zip(values, found[len(leaves) :], strict=True):
        if gradient.is_floating_point():
            own = only(is_live & (rank == each), slot)
            tables[f"of_values{each}"].store(gradient, own, add=True)
    return found[: len(leaves)]


def _saves(
    machine: Machine,
    problem: Problem,
    tables: Mapping[str, Table],
    step: Step,
    piece: Piece,
    of_piece: list[Tensor],
) -> list[Tensor]:
    """Return `of_piece`, plus what the step's saves add to it."""
    cursor, total = machine.variable(step.saved.long()), machine.variable(of_piece)

    def save() -> None:
        slot = only(cursor.get() < step.saved_after, cursor.get())
        own, time = Piece(*map(leaf, piece)), leaf(tables["saves"].load(slot))
        y = own.at_one(problem.method, torch.where(slot >= 0, time - own.t, 0))
        *more, of_time = pull_back([(y, tables["of_ys"].load(slot))], [*own, time])
        total.add(more)
        tables["of_saves"].store(of_time, slot)
        cursor.set(cursor.get() + 1)

    machine.loop(lambda: cursor.get() < step.saved_after, save)
    return total.get()
