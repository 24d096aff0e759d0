"""The solver's loop. It makes every decision and no graph, with one host synchronisation a move."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._events._location import Sides, by_rule, read_sides
from backsweep.ode._events._root_finding import Bracket
from backsweep.ode._host import largest
from backsweep.ode._problem._definition import (
    LAST_EVENT,
    NOTHING,
    Cursor,
    Firing,
    Move,
    Problem,
    Watch,
)
from backsweep.ode._problem._system import System
from backsweep.ode._rows import select, take_one
from backsweep.ode._solution import Status
from backsweep.ode._solvers._runge_kutta import Piece
from backsweep.ode._stepping._attempt import Attempt, attempt_step
from backsweep.ode._stepping._event_handling import Roots, choose_sides, fail, find_roots, fire
from backsweep.ode._stepping._step_size_control import first_step, smallest_step


def begin(problem: Problem, u: Tensor) -> Cursor:
    t, lent = problem.clock.start.detach()[:, 0].expand(len(u)), u.clone()
    modes = first_modes(problem, t, u.clone())
    slope = problem.frozen.holding(modes).field(t, lent)
    if largest(((lent != u) & ~u.isnan()).any(1))[0]:
        raise ValueError("f changed its argument u in place. It must be pure: work on u.clone().")
    return first_cursor(problem, t, u, slope, modes)


def first_modes(problem: Problem, t: Tensor, u: Tensor) -> Tensor | None:
    if (switches := problem.frozen.switches) is None:
        return None
    blank = t.new_zeros(len(t), switches.width)
    modes = switches.refresh(t, u, blank, blank + torch.nan)
    # A lag of zero must have the derivative of a positive one, or it could never be learned.
    assert problem.trained is not None
    earlier = t - (4 * torch.finfo(switches.dtype).eps * t.abs() + 1e-30)
    spared = torch.where(problem.trained, torch.nan, switches.margins(earlier, u, modes))
    return switches.refresh(earlier, u, modes, spared)


def first_cursor(
    problem: Problem, t: Tensor, u: Tensor, slope: Tensor, modes: Tensor | None
) -> Cursor:
    problem = problem.holding(modes)
    system = problem.system
    h = torch.zeros_like(t) + (
        problem.max_step if problem.first_step is None else problem.first_step
    )
    if problem.is_adaptive and problem.first_step is None:
        room = (problem.clock.end.detach()[:, 0] - t).clamp(max=problem.max_step)
        order, field = problem.method.tableau.order, problem.frozen.field
        h = first_step(field, order, problem.tolerance, t, u, slope, room)

    zero, no = torch.zeros_like(t, dtype=torch.int64), torch.zeros_like(t, dtype=torch.bool)
    pending = watch = tangent = None
    if problem.follows_steps is not None:
        pending = no.unsqueeze(1).expand(-1, len(system.rules))
    if system.watched:
        blank = t.new_zeros(len(t), len(problem.directions))
        problem.frozen.conditions(t, u)  # so that what they capture is seen
        sides = read_sides(system, t, u, slope, Sides(blank + torch.nan, blank, blank), blank > 0)
        watch = Watch(sides, blank[:, : system.watched] - torch.inf, no, Bracket(t, t, t, t))
    if problem.tangent is not None:
        tangent = problem.tangent.initial
    h = h.clamp(max=problem.longest_step)
    cursor = Cursor(
        moves=0, t=t, u=u, slope=slope, t_slope=t, h=h, stop=zero, anchor=zero + LAST_EVENT,
        saved=zero, events=zero, pending=pending, closing=no, active=~no, status=zero,
        blame=zero - 1, watch=watch, modes=modes, switched=zero, tangent=tangent,
        tangent_slope=None,
    )  # fmt: skip
    return fail(cursor, ~(u.isfinite() & slope.isfinite()).all(1), Status.NOT_FINITE)


def march(problem: Problem, cursor: Cursor) -> Iterator[Move]:
    while True:
        move = advance(problem, cursor)
        yield move
        if move.is_last:
            return
        cursor = move.end


class Outlook(NamedTuple):
    """A try at a step, and what each row would need after it."""

    attempt: Attempt
    saved: Tensor
    arrived: Tensor
    crosses: Tensor
    stuck: Tensor
    due: Tensor  # [B, rules]


class Needs(NamedTuple):
    """What any row needs. Doing more than that changes nothing."""

    has_roots: bool
    some_arrived: bool
    is_stuck: bool
    candidates: list[int]  # the ranks that are due


def advance(problem: Problem, start: Cursor) -> Move:
    start, problem = with_slope(problem, start), problem.holding(start.modes)
    outlook = attempt, saved, arrived, crosses, stuck, due = look_ahead(problem, start)
    goes_on = start.active
    if not problem.saves.right:  # A save on the right of the end takes one more move.
        goes_on = goes_on & ~(arrived & (start.stop == problem.stops.last))
    saves = saved - start.saved
    flags = ~attempt.accepted, arrived, stuck, start.status, goes_on, crosses
    counts = saves, saves * (attempt.piece.h == 0), start.events
    answers = largest(*flags, *counts, *due.unbind(1))
    some_stayed, some_arrived, is_stuck, has_failed, more, has_roots = answers[: len(flags)]
    most_saves, instant_saves, events, *are_due = answers[len(flags) :]

    candidates = [rank for rank, is_due in enumerate(are_due) if is_due]
    needs = Needs(has_roots, some_arrived, is_stuck, candidates)
    end, moved, firing = conclude(problem, start, outlook, needs, events)
    is_last = not (more or candidates) or bool(problem.throw and (is_stuck or has_failed))
    if end.moves >= problem.max_steps:
        end, is_last = fail(end, end.active, Status.TOO_MANY_STEPS), True
    return Move(
        start, end, attempt.t_step, attempt.t_last, attempt.to_stop, moved,
        not (some_stayed or has_roots), most_saves, instant_saves, firing, attempt.piece, is_last,
    )  # fmt: skip


def with_slope(problem: Problem, cursor: Cursor) -> Cursor:
    if problem.tangent is not None and (cursor.slope is None or cursor.tangent_slope is None):
        return _with_tangent_slope(problem.holding(cursor.modes), cursor)
    if cursor.slope is not None:
        return cursor
    return cursor._replace(
        slope=problem.frozen.holding(cursor.modes).field(cursor.t_slope, cursor.u)
    )


def _with_tangent_slope(problem: Problem, cursor: Cursor) -> Cursor:
    assert problem.tangent is not None
    assert cursor.tangent is not None
    slopes = problem.tangent.field(cursor.t_slope, torch.cat([cursor.u, cursor.tangent], 1))
    width = cursor.u.shape[1]
    return cursor._replace(slope=slopes[:, :width], tangent_slope=slopes[:, width:])


def look_ahead(problem: Problem, start: Cursor) -> Outlook:
    assert start.slope is not None
    attempt = attempt_step(problem, start, start.slope)
    arrived = attempt.accepted & attempt.to_stop
    return Outlook(
        attempt,
        _saved_after(problem, start, attempt),
        arrived,
        torch.zeros_like(arrived) if attempt.found is None else attempt.found.armed.any(1),
        start.active & (attempt.h < smallest_step(start.t)),
        _due(problem, start, attempt, arrived),
    )


def conclude(
    problem: Problem, start: Cursor, outlook: Outlook, needs: Needs, most_events: int
) -> tuple[Cursor, Tensor, Firing | None]:
    """Return the cursor after the move, the rows whose step stands, and the callbacks."""
    attempt, arrived, moved = outlook.attempt, outlook.arrived, outlook.attempt.accepted
    roots = firing = None
    if needs.has_roots and start.watch is not None:
        roots = find_roots(problem, start.watch, attempt)
        moved, arrived = moved & ~roots.unsettled, arrived & ~outlook.crosses
    end, passed = _land(problem, start, attempt, moved, arrived, outlook.saved, roots), arrived
    if needs.some_arrived:
        end = _cross_stop(problem, end, arrived)
    if needs.candidates:
        end, firing, passed = fire(
            problem, end, attempt, moved, arrived, roots, needs.candidates, most_events
        )
    end = _pass_stops(problem, end, passed, start.stop == problem.stops.last)
    if needs.is_stuck:
        end = _give_up(problem.system, end, attempt, outlook.stuck & end.active)
    return end, moved, firing


def _saved_after(problem: Problem, start: Cursor, attempt: Attempt) -> Tensor:
    """Return how many saves each row has made by the end of its step."""
    t = attempt.t_step
    if problem.follows_steps is None:
        slack = attempt.goal.slack * (attempt.to_stop | attempt.held)
    else:
        slack = problem.slack(t)
    if problem.saves.right:
        is_over = start.closing if start.pending is None else start.closing & ~start.pending.any(1)
        slack = torch.where(is_over, slack, -slack)
    return problem.saves.count_until(
        torch.where(attempt.accepted, t + slack, -torch.inf), start.saved
    )


def _due(problem: Problem, start: Cursor, attempt: Attempt, arrived: Tensor) -> Tensor:
    """Return the callbacks that may fire in this move, [B, rules]."""
    rules = len(problem.system.rules)
    ranks = torch.arange(rules, device=arrived.device)
    due = arrived.unsqueeze(1) & (ranks == attempt.goal.rank.unsqueeze(1))
    if start.pending is None:
        return due
    crossing = None if attempt.found is None else by_rule(problem.system, attempt.found.armed)
    waiting = _waiting(problem, start.pending, attempt.accepted & (attempt.piece.h > 0), crossing)
    return due | (waiting & start.active.unsqueeze(1))


def _waiting(problem: Problem, pending: Tensor, stepped: Tensor, crossing: Tensor | None) -> Tensor:
    assert problem.follows_steps is not None
    pending = pending | (stepped.unsqueeze(1) & problem.follows_steps)
    if crossing is None:
        return pending
    return pending | torch.nn.functional.pad(crossing, (0, pending.shape[1] - crossing.shape[1]))


def _land(
    problem: Problem,
    start: Cursor,
    attempt: Attempt,
    moved: Tensor,
    arrived: Tensor,
    saved: Tensor,
    roots: Roots | None,
) -> Cursor:
    """Return the cursor at the end of each row's step, or at its root, before any callback."""
    t, u, h, piece = attempt.t_step, attempt.stages.end, attempt.h, attempt.piece
    if roots is not None:
        t = torch.where(
            roots.found, torch.minimum(start.t + roots.offset, _latest(start, attempt)), t
        )
        u = select(roots.found, piece.at_one(problem.method, roots.offset), u)
        h = torch.where(roots.unsettled, start.h, h)
        side = -1 if problem.saves.right else 1
        slack = (problem.slack(t) + problem.root_slack(piece.h)) * side
        until_root = problem.saves.count_until(t + slack, start.saved)
        saved = torch.where(roots.found, until_root.minimum(saved), saved)
        saved = torch.where(moved, saved, start.saved)

    slope, pending, watch, stepped = None, start.pending, start.watch, moved & (piece.h > 0)
    t_slope = attempt.t_last if roots is None else torch.where(roots.found, t, attempt.t_last)
    if problem.method.tableau.ends_on_last_stage and start.slope is not None:
        slope = select(moved, attempt.stages.last, start.slope)
    if pending is not None:
        pending = _waiting(problem, pending, stepped, roots and roots.due)
        if watch is not None and attempt.found is not None:
            watch = watch._replace(
                sides=choose_sides(stepped, attempt.found.end, watch.sides),
                resumes=roots.unsettled if roots else torch.zeros_like(moved),
                bracket=roots.bracket if roots else watch.bracket,
            )
    return _land_tangent(problem, start, attempt, moved, roots)._replace(
        moves=start.moves + 1,
        t=torch.where(moved, t, start.t),
        u=select(moved, u, start.u),
        slope=slope,
        t_slope=torch.where(moved, t_slope, start.t_slope),
        h=h,
        anchor=torch.where(stepped, NOTHING, start.anchor),
        saved=saved,
        pending=pending,
        watch=watch,
    )


def _latest(start: Cursor, attempt: Attempt) -> Tensor:
    """Return the latest time of a root: the step's end, unless a tangent stands in for the step."""
    if start.modes is None:
        return attempt.t_step
    return torch.where(attempt.piece.h > 0, attempt.t_step, start.t + attempt.reach.h)


def _land_tangent(
    problem: Problem, start: Cursor, attempt: Attempt, moved: Tensor, roots: Roots | None
) -> Cursor:
    control, stages = problem.tangent, attempt.tangent
    if control is None or stages is None or start.tangent is None or start.tangent_slope is None:
        return start
    tangent, slope = stages.end, None
    if roots is not None:
        piece = Piece.spanning(start.t, attempt.piece.h, start.tangent, stages)
        tangent = select(roots.found, piece.at_one(problem.method, roots.offset), tangent)
    # Backward passes sum over the rows, so another row's step changes this one's slope.
    if problem.method.tableau.ends_on_last_stage and not control.is_transposed:
        slope = select(moved, stages.last, start.tangent_slope)
    if not problem.method.tableau.diagonal:
        tangent = tangent + control.jitter(problem.tolerance, attempt.reach, tangent)
    tangent, slope = control.bounded(select(moved, tangent, start.tangent), slope)
    return start._replace(tangent=tangent, tangent_slope=slope)


def _cross_stop(problem: Problem, cursor: Cursor, arrived: Tensor) -> Cursor:
    """Have the rows that arrived read the field anew, on the far side of their stop."""
    after = torch.maximum(take_one(problem.stops.after, cursor.stop), cursor.t_slope)
    return cursor._replace(
        slope=None,
        t_slope=torch.where(arrived, after, cursor.t_slope),
        anchor=torch.where(arrived, cursor.stop, cursor.anchor),
    )


def _pass_stops(problem: Problem, cursor: Cursor, passed: Tensor, at_end: Tensor) -> Cursor:
    """Go on to the next stop, and end the rows that have nothing left to do."""
    closing = is_over = cursor.closing | (passed & at_end)
    if cursor.pending is not None:
        is_over = is_over & ~cursor.pending.any(1)
    if problem.saves.right:
        reached = problem.saves.count_until(cursor.t + problem.slack(cursor.t), cursor.saved)
        is_over = is_over & (reached == cursor.saved)
    stop = cursor.stop + (passed & ~at_end)
    return cursor._replace(stop=stop, closing=closing, active=cursor.active & ~is_over)


def _give_up(system: System, cursor: Cursor, attempt: Attempt, rows: Tensor) -> Cursor:
    status = torch.where(attempt.is_finite, Status.STEP_UNDERFLOW, Status.NOT_FINITE)
    blame = cursor.blame
    if attempt.found is not None:
        undefined = by_rule(system, attempt.found.undefined)
        rank = undefined.int().argmax(1)
        blame = torch.where(take_one(undefined, rank), rank, blame)
    return fail(cursor, rows, status, blame)
