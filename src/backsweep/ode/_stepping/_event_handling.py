"""The second half of a step: find the roots, choose each row's callback, and apply it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from backsweep.ode._events import _location
from backsweep.ode._events._root_finding import Bracket
from backsweep.ode._events._switching import leaves_rest, switch
from backsweep.ode._events._vectors import fire
from backsweep.ode._indexing import least_column, select, take_column, take_one
from backsweep.ode._problem._consistency import consistent_tangent, make_consistent
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._system import Jumps, System
from backsweep.ode._solution import Status
from backsweep.ode._stepping._attempt import StepAttempt
from backsweep.ode._stepping._state import LAST_EVENT, ConditionMonitor, EventRecord, SolverState

# Two roots of one condition pile up if they are nearer than this share of the time so far.
_COLLAPSED = 1e-10


class Roots(NamedTuple):
    bracket: Bracket
    found: Tensor  # [B]
    unsettled: Tensor  # [B]: the rows whose bracket is still wide
    tied: Tensor  # [B, C]
    due: Tensor  # [B, monitored]
    offset: Tensor  # [B]; 0 in the rows without one


class StepOutcome(NamedTuple):
    """An attempt, once any roots in it are located."""

    attempt: StepAttempt
    moved: Tensor  # the rows whose step stands
    arrived: Tensor  # those that are at their next stop
    roots: Roots | None


def find_roots(problem: Problem, monitor: ConditionMonitor, attempt: StepAttempt) -> Roots:
    assert attempt.found is not None
    pairs = zip(monitor.bracket, attempt.found.bracket, strict=True)
    bracket = Bracket(*(torch.where(monitor.resumes, *pair) for pair in pairs))
    bracket, is_tight, tied = _location.refine_root(
        problem, attempt.dense, attempt.reach, attempt.found, bracket
    )
    crosses = attempt.found.armed.any(1)
    found = crosses & is_tight
    # At the far end the condition has reached zero, as an affect that tests it again expects.
    offset = torch.where(found, bracket.far.minimum(attempt.reach.h), 0)
    tied, count = tied & found.unsqueeze(1), problem.system.crossings
    due = _location.by_callback(problem.system, tied)
    if problem.system.switches is not None and count:  # It is found again if a callback leaves it.
        due = torch.cat([due[:, :count], due[:, count:] & ~due[:, :count].any(1, keepdim=True)], 1)
    return Roots(bracket, found, crosses & ~found, tied, due, offset)


def handle_events(
    problem: Problem, state: SolverState, outcome: StepOutcome, candidates: list[int]
) -> tuple[SolverState, EventRecord, Tensor]:
    """Fire each row's first callback that is due. Return too the rows that passed their stop."""
    none, t, before = len(problem.system.callbacks), state.t, state.u
    state, priority = _choose(problem, state, outcome, candidates)
    passed = outcome.arrived & (priority >= outcome.attempt.next_stop.priority)
    slot = take_one(problem.stops.slot, state.stop)

    after, crossed = before, None
    if problem.system.widest:
        state, after, slot, crossed = _fire_vectors(problem, state, priority, slot, candidates)
    for each in candidates:
        callback = problem.frozen.callbacks[each]
        if (affect := callback.affect) is not None and not callback.width:
            values = [problem.values[each]] if each in problem.values else []
            own = [take_one(table, torch.where(priority == each, slot, 0)) for table in values]
            after = select(priority == each, affect(t, before, *own), after)

    status = torch.where(after.isfinite().all(1), Status.OK, Status.NOT_FINITE)
    if state.equation is not None:
        after, found, equation = make_consistent(problem, state.t_slope, after, priority < none)
        status = torch.where(found == Status.OK, status, found)
        state = state._replace(equation=torch.where(found == Status.OK, state.equation, equation))
    is_switch = priority == (-1 if problem.system.switches is None else problem.system.crossings)
    has_room = is_switch | (state.events - state.unlogged < problem.max_events)
    status = torch.where(has_room, status, Status.TOO_MANY_EVENTS)
    if outcome.roots is not None and problem.system.crossings:
        state, piles_up = _note_gaps(problem, state, outcome.roots)
        status = torch.where(piles_up, Status.EVENTS_PILE_UP, status)
    failed = (priority < none) & (status != Status.OK)
    state = state.fail(failed, status, priority)
    priority = torch.where(failed, none, priority)
    fired = priority < none
    is_callback = fired > is_switch
    after = select(fired, after, before)

    unlocated = (zero := torch.zeros_like(t)).bool(), zero, zero.bool()
    event = EventRecord(candidates, priority, slot, state.anchor, before, *unlocated, None, crossed)
    is_unlogged = is_switch
    if state.monitor is not None and crossed is not None:
        is_unlogged = is_switch | (fired & state.monitor.goes_on)
    state = state._replace(
        u=after,
        slope=None,
        anchor=torch.where(fired, LAST_EVENT, state.anchor),
        events=state.events + fired,
        unlogged=state.unlogged + is_unlogged,
        closing=state.closing | take_one(problem.terminal.expand(len(priority), -1), priority),
        culprit=torch.where(is_callback, priority, state.culprit),
    )
    if problem.tangent is not None and state.tangent is not None:
        gets_impulse = is_callback
        if problem.follows_steps is not None:  # At every step, no transient would ever die down.
            follows = problem.follows_steps.expand(len(priority), -1)
            gets_impulse = gets_impulse & (take_column(follows, priority) == 0)
        tangent = select(gets_impulse, state.tangent + problem.tangent.impulse, state.tangent)
        state = state._replace(tangent=tangent, tangent_slope=None)
    if state.monitor is not None:
        state, event = _monitor_after(problem, state, outcome, event)
    if problem.has_constraints and state.tangent is not None:
        held = problem.holding(state.modes)
        tangent = consistent_tangent(held, state.t_slope, state.u, state.tangent)
        state = state._replace(tangent=select(fired, tangent, state.tangent))
    return state, event, passed


def _fire_vectors(
    problem: Problem, state: SolverState, priority: Tensor, slot: Tensor, candidates: list[int]
) -> tuple[SolverState, Tensor, Tensor, Tensor]:
    """Return too the state after those affects, each row's slot, and the conditions that fired."""
    system, monitor, after = problem.frozen, state.monitor, state.u
    assert monitor is not None
    assert monitor.waiting is not None
    assert state.pending is not None
    waiting = list(monitor.waiting.split(system.widths, 1))
    crossed = monitor.waiting.new_zeros(len(after), system.widest)
    goes_on = torch.zeros_like(monitor.goes_on)
    for each in candidates:
        if width := system.callbacks[each].width:
            rows, affect = priority == each, system.callbacks[each].affect
            firing = fire(affect, state.t, state.u, waiting[each], problem.terminal[each])
            after, slot = select(rows, firing.after, after), torch.where(rows, firing.column, slot)
            crossed = select(rows, pad(firing.crossed, (0, system.widest - width)), crossed)
            waiting[each] = select(rows, waiting[each] & ~firing.crossed, waiting[each])
            goes_on = goes_on | (rows & waiting[each].any(1))
    priorities = torch.arange(state.pending.shape[1], device=priority.device)
    pending = state.pending | (goes_on.unsqueeze(1) & (priorities == priority.unsqueeze(1)))
    monitor = monitor._replace(waiting=torch.cat(waiting, 1), goes_on=goes_on)
    return state._replace(monitor=monitor, pending=pending), after, slot, crossed


def _choose(
    problem: Problem, state: SolverState, outcome: StepOutcome, candidates: list[int]
) -> tuple[SolverState, Tensor]:
    """Return each row's first callback that is due and wants to fire, and strike it off."""
    (attempt, moved, arrived, _), callbacks = outcome, problem.frozen.callbacks
    priorities = torch.arange(len(callbacks), device=moved.device)
    due = arrived.unsqueeze(1) & (priorities == attempt.next_stop.priority.unsqueeze(1))
    if state.pending is not None:
        turn = attempt.next_stop.turn(state.t, state.closing, len(callbacks)).unsqueeze(1)
        due = due | (state.pending & (priorities < turn) & moved.unsqueeze(1))
    priority = torch.full_like(state.stop, len(callbacks))
    for each in reversed(candidates):
        wants, condition = due[:, each], callbacks[each].condition
        if each >= problem.system.monitored and condition is not None:
            wants = wants & condition(state.t, state.u)
        priority = torch.where(wants, each, priority)
    if state.pending is not None:
        is_done = due & (priorities <= priority.unsqueeze(1))
        state = state._replace(pending=state.pending & ~is_done)
    return state, priority


def _note_gaps(problem: Problem, state: SolverState, roots: Roots) -> tuple[SolverState, Tensor]:
    """Keep the steps as short as the time between roots, and return where that has collapsed."""
    assert state.monitor is not None
    t, fired_at = state.t.unsqueeze(1), state.monitor.fired_at
    tied = roots.tied[:, : problem.system.columns]
    gap, is_due = torch.where(tied, t - fired_at, torch.inf).amin(1), tied.any(1)
    least = _COLLAPSED * (t - problem.clock.start.detach()) + 1e-15 * t.abs()
    piles_up = is_due & ((gap <= least.squeeze(1)) | roots.bracket.near_value.isnan())
    monitor = state.monitor._replace(fired_at=torch.where(tied, t, fired_at))
    h = torch.minimum(state.h, 3 * gap) if problem.is_adaptive else state.h
    return state._replace(monitor=monitor, h=h), piles_up


def _monitor_after(
    problem: Problem, state: SolverState, outcome: StepOutcome, event: EventRecord
) -> tuple[SolverState, EventRecord]:
    """Find the rate of each crossing, and read the conditions again after the affects."""
    assert state.monitor is not None
    attempt, roots, monitor = outcome.attempt, outcome.roots, state.monitor
    system, priority = problem.system, event.priority
    values = problem.frozen.conditions(state.t, event.before)
    old, tied = monitor.sides._replace(value=values), torch.zeros_like(values, dtype=torch.bool)
    found, offset = event.located, event.rate
    if roots is not None and attempt.found is not None:
        found, offset, tied = roots.found, roots.offset, roots.tied
        old = _location.sides_at_root(attempt.found, values).where(found, old)

    # A condition that waited decides its own time only if the affects before it left it at zero.
    is_continuous = priority < system.monitored
    waited = is_continuous & attempt.held & (take_column(old.band, _column(system, event)) > 0)
    path = functools.partial(attempt.dense.point, problem.method)
    margins = values[:, system.columns :]
    is_switch = is_jump = is_continuous & (priority == system.crossings)
    if system.switches is not None:
        event = event._replace(slot=torch.where(is_switch, least_column(margins), event.slot))
    system = system.holding(state.modes, event.slot)
    rate = _location.crossing_rates(system, event.candidates, priority, path, offset) * (
        found | waited
    )
    is_flat = is_sudden = found & is_continuous & (rate == 0)
    if problem.condition_jumps and roots is not None and attempt.found is not None:
        is_past = _location.has_jumped(problem, state.t, attempt.found.bracket, roots.bracket, rate)
        is_past = is_past & found & (priority < system.crossings)
        is_flat = is_sudden = is_flat | is_past
        if problem.condition_jumps == Jumps.AT_FIXED_TIMES:
            rate, is_flat = torch.where(is_past, torch.inf, rate), is_flat & ~is_past
    if system.switches is not None and attempt.found is not None:
        is_start = leaves_rest(attempt.found, system.columns + event.slot, rate)
        assert problem.timed is not None
        is_kink = take_column(problem.timed.expand(len(priority), -1), event.slot) == 0
        is_frozen, is_jump = is_switch & (is_kink | is_start), is_switch & ~is_kink
        rate, is_flat = rate * ~is_frozen, is_flat & ~is_frozen
        state = _switch_after(problem, state, event, margins, is_switch)
        problem = problem.holding(state.modes)
        system = problem.system
    event = event._replace(offset=offset, located=found | waited, rate=rate, is_flat=is_flat)

    slope = problem.frozen.field(state.t_slope, state.u)
    heading = problem.slope(state.t_slope, state.u, slope)
    new = _location.read_sides(problem, state.t, state.u, heading, old, tied)
    # A condition without a slope, such as a sign, cannot say where it is heading.
    is_callback = torch.arange(tied.shape[1], device=tied.device) < system.columns
    is_blind = tied & is_sudden.unsqueeze(1) & is_callback
    new = _location.Sides(new.value, new.side * ~is_blind, torch.where(is_blind, 0, new.band))
    sides = new.where(priority < len(system.callbacks), old.where(found, monitor.sides))
    state = state._replace(slope=slope, monitor=monitor._replace(sides=sides))
    if problem.has_constraints and system.switches is not None and system.crossings:
        state = _with_crossings_due(problem, state, old, new, is_jump)
    return state, event


def _column(system: System, event: EventRecord) -> Tensor:
    """Return the condition of each row's event, among all the user's. A switch has the next."""
    if not system.widest:
        return event.priority
    column = torch.full_like(event.priority, system.columns)
    for each, callback in enumerate(system.callbacks[: system.crossings]):
        own = sum(system.widths[:each]) + event.slot * bool(callback.width)
        column = torch.where(event.priority == each, own, column)
    return column


def _with_crossings_due(
    problem: Problem, state: SolverState, old: _location.Sides, new: _location.Sides, rows: Tensor
) -> SolverState:
    """A switch in `rows` has moved algebraic states. What that carried over zero fires next."""
    assert state.pending is not None
    assert state.monitor is not None
    was_off_zero = (old.side != 0) & (old.band == 0)
    fires = was_off_zero & (new.side != old.side) & (old.side != problem.directions)
    crossed = fires[:, : problem.system.columns] & rows.unsqueeze(1)
    due = torch.stack([each.any(1) for each in crossed.split(problem.system.widths, 1)], 1)
    due = pad(due, (0, state.pending.shape[1] - due.shape[1]))
    return state._replace(pending=state.pending | due, monitor=state.monitor.with_waiting(crossed))


def _switch_after(
    problem: Problem, state: SolverState, event: EventRecord, margins: Tensor, is_switch: Tensor
) -> SolverState:
    """Give the rows that fired their new modes."""
    assert state.modes is not None
    columns = torch.arange(margins.shape[1], device=margins.device)
    chosen = is_switch.unsqueeze(1) & (columns == event.slot.unsqueeze(1))
    fired = event.priority < len(problem.system.callbacks)
    modes, slides, jump, found = switch(
        problem, state.t, state.t_slope, state.h, event.before, state.u, margins, chosen, fired
    )
    state = state._replace(modes=select(fired, modes, state.modes))
    state = state if found is None else state.made_consistent(found)
    if state.tangent is not None:  # The derivative in the switch's time, scaled to hide no other.
        jump = jump / jump.abs().amax(1, keepdim=True).clamp(min=1)
        jump = select(is_switch, jump, 0.0).repeat(1, state.tangent.shape[1] // jump.shape[1])
        state = state._replace(tangent=state.tangent + jump)
    return state.fail(slides, Status.SLIDING)
