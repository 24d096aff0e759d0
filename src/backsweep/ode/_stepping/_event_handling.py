"""The second half of a move: find the roots, choose each row's callback, and apply it."""

from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._events._location import (
    Sides,
    by_rule,
    crossing_rates,
    narrow,
    read_sides,
    sides_at_root,
)
from backsweep.ode._events._root_finding import Bracket
from backsweep.ode._events._switching import leaves_rest, switch
from backsweep.ode._problem._definition import LAST_EVENT, Cursor, Firing, Problem, Watch
from backsweep.ode._rows import least_column, select, take_column, take_one
from backsweep.ode._solution import Status
from backsweep.ode._stepping._attempt import Attempt, conditions_along

# Two roots of one condition pile up if they are nearer than this share of the time so far.
_COLLAPSED = 1e-10


class Roots(NamedTuple):
    bracket: Bracket
    found: Tensor  # [B]
    unsettled: Tensor  # [B]: the rows whose bracket is still wide
    tied: Tensor  # [B, C]
    due: Tensor  # [B, watched]
    offset: Tensor  # [B]; 0 in the rows without one


def find_roots(problem: Problem, watch: Watch, attempt: Attempt) -> Roots:
    assert attempt.found is not None
    piece, crosses = attempt.piece, attempt.found.armed.any(1)
    pairs = zip(watch.bracket, attempt.found.bracket, strict=True)
    bracket = Bracket(*(torch.where(watch.resumes, *pair) for pair in pairs))
    tolerance = problem.root_slack(attempt.found.bracket.far) / 4 + 1e-16 * piece.t.abs()
    if problem.system.switches is not None:  # A margin of zero is not yet across.
        tolerance = tolerance + 3e-16 * (piece.t + attempt.found.bracket.far).abs()
    bracket, tied = narrow(
        conditions_along(problem, piece, attempt.reach),
        attempt.found,
        bracket,
        tolerance,
        problem.system.switches is not None,
    )
    found = crosses & bracket.is_tight(tolerance)
    # At the far end the condition has reached zero, as an affect that tests it again expects.
    offset = torch.where(found, bracket.far.minimum(attempt.reach.h), 0)
    tied, count = tied & found.unsqueeze(1), problem.system.crossings
    due = by_rule(problem.system, tied)
    if problem.system.switches is not None and count:  # It is found again if a callback leaves it.
        due = torch.cat([due[:, :count], due[:, count:] & ~due[:, :count].any(1, keepdim=True)], 1)
    return Roots(bracket, found, crosses & ~found, tied, due, offset)


def fail(cursor: Cursor, rows: Tensor, status: Tensor | int, blame: Tensor | None = None) -> Cursor:
    return cursor._replace(
        active=cursor.active & ~rows,
        status=torch.where(rows, status, cursor.status),
        blame=cursor.blame if blame is None else torch.where(rows, blame, cursor.blame),
    )


def fire(
    problem: Problem,
    cursor: Cursor,
    attempt: Attempt,
    moved: Tensor,
    arrived: Tensor,
    roots: Roots | None,
    candidates: list[int],
    most_events: int,
) -> tuple[Cursor, Firing, Tensor]:
    """Apply one callback to each row of `cursor` that has one due.

    Returns:
        The cursor after it, what was done, and the rows that are done with their stop.
    """
    none, t, before = len(problem.system.rules), cursor.t, cursor.u
    cursor, rank = _choose(problem, cursor, attempt, moved, arrived, candidates)
    passed = arrived & (rank >= attempt.goal.rank)
    slot = take_one(problem.stops.slot, cursor.stop)

    after = before
    for each in candidates:
        if (affect := problem.frozen.rules[each].affect) is not None:
            values = [problem.values[each]] if each in problem.values else []
            own = [take_one(table, torch.where(rank == each, slot, 0)) for table in values]
            after = select(rank == each, affect(t, before, *own), after)

    status = torch.where(after.isfinite().all(1), Status.OK, Status.NOT_FINITE)
    is_switch = rank == (-1 if problem.system.switches is None else problem.system.crossings)
    has_room = is_switch | (cursor.events - cursor.switched < problem.max_events)
    status = torch.where(has_room, status, Status.TOO_MANY_EVENTS)
    if roots is not None and problem.system.crossings:
        cursor, piles_up = _note_gaps(problem, cursor, roots)
        status = torch.where(piles_up, Status.EVENTS_PILE_UP, status)
    failed = (rank < none) & (status != Status.OK)
    cursor = fail(cursor, failed, status, rank)
    rank = torch.where(failed, none, rank)
    fired = rank < none
    is_callback = fired > is_switch
    after = select(fired, after, before)

    nothing = torch.zeros_like(t)
    firing = Firing(
        candidates,
        rank,
        slot,
        offset=None,
        located=nothing.bool(),
        rate=nothing,
        is_flat=nothing.bool(),
        anchor=cursor.anchor,
        before=before,
        most_events=most_events + 1,
    )
    cursor = cursor._replace(
        u=after,
        slope=None,
        anchor=torch.where(fired, LAST_EVENT, cursor.anchor),
        events=cursor.events + fired,
        switched=cursor.switched + is_switch,
        closing=cursor.closing | take_one(problem.terminal.expand(len(rank), -1), rank),
        blame=torch.where(is_callback, rank, cursor.blame),
    )
    if problem.tangent is not None and cursor.tangent is not None:
        is_jolted = is_callback
        if problem.follows_steps is not None:  # At every step, no transient would ever die down.
            follows = problem.follows_steps.expand(len(rank), -1)
            is_jolted = is_jolted & (take_column(follows, rank) == 0)
        tangent = select(is_jolted, cursor.tangent + problem.tangent.impulse, cursor.tangent)
        cursor = cursor._replace(tangent=tangent, tangent_slope=None)
    if cursor.watch is not None:
        cursor, firing = _watch_after(problem, cursor, cursor.watch, attempt, roots, firing)
    return cursor, firing, passed


def _choose(
    problem: Problem,
    cursor: Cursor,
    attempt: Attempt,
    moved: Tensor,
    arrived: Tensor,
    candidates: list[int],
) -> tuple[Cursor, Tensor]:
    """Return each row's first callback that is due and wants to fire, and strike it off."""
    rules = problem.frozen.rules
    ranks = torch.arange(len(rules), device=moved.device)
    due = arrived.unsqueeze(1) & (ranks == attempt.goal.rank.unsqueeze(1))
    if cursor.pending is not None:
        turn = attempt.goal.turn(cursor.t, cursor.closing, len(rules)).unsqueeze(1)
        due = due | (cursor.pending & (ranks < turn) & moved.unsqueeze(1))
    rank = torch.full_like(cursor.stop, len(rules))
    for each in reversed(candidates):
        wants, condition = due[:, each], rules[each].condition
        if each >= problem.system.watched and condition is not None:
            wants = wants & condition(cursor.t, cursor.u)
        rank = torch.where(wants, each, rank)
    if cursor.pending is not None:
        cursor = cursor._replace(pending=cursor.pending & ~(due & (ranks <= rank.unsqueeze(1))))
    return cursor, rank


def _note_gaps(problem: Problem, cursor: Cursor, roots: Roots) -> tuple[Cursor, Tensor]:
    """Keep the steps as short as the time between roots, and return where that has collapsed."""
    assert cursor.watch is not None
    t, fired_at = cursor.t.unsqueeze(1), cursor.watch.fired_at
    gap = torch.where(roots.due, t - fired_at, torch.inf)[:, : problem.system.crossings].amin(1)
    is_due = roots.due[:, : problem.system.crossings].any(1)
    least = _COLLAPSED * (t - problem.clock.start.detach()) + 1e-15 * t.abs()
    piles_up = is_due & ((gap <= least.squeeze(1)) | roots.bracket.near_value.isnan())
    watch = cursor.watch._replace(fired_at=torch.where(roots.due, t, fired_at))
    h = torch.minimum(cursor.h, 3 * gap) if problem.is_adaptive else cursor.h
    return cursor._replace(watch=watch, h=h), piles_up


def _watch_after(
    problem: Problem,
    cursor: Cursor,
    watch: Watch,
    attempt: Attempt,
    roots: Roots | None,
    firing: Firing,
) -> tuple[Cursor, Firing]:
    """Find the rate of each crossing, and read the conditions again after the affects."""
    system, piece, rank = problem.system, attempt.piece, firing.rank
    values = problem.frozen.conditions(cursor.t, firing.before)
    old, tied = watch.sides._replace(value=values), torch.zeros_like(values, dtype=torch.bool)
    found, offset = firing.located, firing.rate
    if roots is not None and attempt.found is not None:
        found, offset, tied = roots.found, roots.offset, roots.tied
        old = choose_sides(found, sides_at_root(attempt.found, values), old)

    # A condition that waited decides its own time only if the affects before it left it at zero.
    is_continuous = rank < system.watched
    waited = is_continuous & attempt.held & (take_column(old.band, rank) > 0)

    def path(offset: Tensor) -> tuple[Tensor, Tensor]:
        return piece.t + offset, piece.at_one(problem.method, offset)

    margins, is_switch = values[:, system.crossings :], is_continuous & (rank == system.crossings)
    if system.switches is not None:
        firing = firing._replace(slot=torch.where(is_switch, least_column(margins), firing.slot))
        system = system.holding(cursor.modes, firing.slot)
    rate = crossing_rates(system, firing.candidates, rank, path, offset) * (found | waited)
    is_flat = found & is_continuous & (rate == 0)
    if system.switches is not None and attempt.found is not None:
        is_start = leaves_rest(attempt.found, system.crossings + firing.slot, rate)
        assert problem.timed is not None
        is_kink = take_column(problem.timed.expand(len(rank), -1), firing.slot) == 0
        is_frozen = is_switch & (is_kink | is_start)
        rate, is_flat = rate * ~is_frozen, is_flat & ~is_frozen
        cursor = _switch_after(problem, cursor, firing, margins, is_switch)
        problem = problem.holding(cursor.modes)
        system = problem.system
    firing = firing._replace(offset=offset, located=found | waited, rate=rate, is_flat=is_flat)

    slope = problem.frozen.field(cursor.t_slope, cursor.u)
    new = read_sides(system, cursor.t, cursor.u, slope, old, tied)
    # A condition without a slope, such as a sign, cannot say where it is heading.
    is_callback = torch.arange(tied.shape[1], device=tied.device) < system.crossings
    is_blind = tied & is_flat.unsqueeze(1) & is_callback
    new = Sides(new.value, new.side * ~is_blind, torch.where(is_blind, 0, new.band))
    sides = choose_sides(rank < len(system.rules), new, choose_sides(found, old, watch.sides))
    return cursor._replace(slope=slope, watch=watch._replace(sides=sides)), firing


def _switch_after(
    problem: Problem, cursor: Cursor, firing: Firing, margins: Tensor, is_switch: Tensor
) -> Cursor:
    """Give the rows that fired their new modes."""
    assert cursor.modes is not None
    columns = torch.arange(margins.shape[1], device=margins.device)
    chosen = is_switch.unsqueeze(1) & (columns == firing.slot.unsqueeze(1))
    modes, slides, jump = switch(problem, cursor, firing.before, margins, chosen)
    fired = firing.rank < len(problem.system.rules)
    cursor = cursor._replace(modes=select(fired, modes, cursor.modes))
    if cursor.tangent is not None:  # The derivative in the switch's time, scaled to hide no other.
        jump = jump / jump.abs().amax(1, keepdim=True).clamp(min=1)
        jump = select(is_switch, jump, 0.0).repeat(1, cursor.tangent.shape[1] // jump.shape[1])
        cursor = cursor._replace(tangent=cursor.tangent + jump)
    return fail(cursor, slides, Status.SLIDING)


def choose_sides(rows: Tensor, chosen: Sides, others: Sides) -> Sides:
    return Sides(*(select(rows, *pair) for pair in zip(chosen, others, strict=True)))
