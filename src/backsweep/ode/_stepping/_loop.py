"""The integration loop. It makes every decision and no graph, and the host waits once a step."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._events._location import by_callback, first_sides
from backsweep.ode._events._root_finding import Bracket
from backsweep.ode._host_sync import largest
from backsweep.ode._indexing import select, take_one
from backsweep.ode._problem._consistency import consistent_tangent, make_consistent
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._system import System
from backsweep.ode._problem._tolerance import smallest_step
from backsweep.ode._solution import Status
from backsweep.ode._solvers._dense_output import DenseOutput
from backsweep.ode._stepping._attempt import StepAttempt, attempt_step
from backsweep.ode._stepping._event_handling import StepOutcome, find_roots, handle_events
from backsweep.ode._stepping._state import (
    LAST_EVENT,
    NOTHING,
    ConditionMonitor,
    EventRecord,
    SolverState,
    StepRecord,
)
from backsweep.ode._stepping._step_size_control import first_step


def begin(problem: Problem, u: Tensor) -> SolverState:
    t, lent = problem.clock.start.detach()[:, 0].expand(len(u)), u.clone()
    modes = first_modes(problem, t, u.clone())
    slope = problem.frozen.holding(modes).field(t, lent)
    if largest(((lent != u) & ~u.isnan()).any(1))[0]:
        raise ValueError("f changed its argument u in place. It must be pure: work on u.clone().")
    return first_state(problem, t, u, slope, modes)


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


def first_state(
    problem: Problem, t: Tensor, u: Tensor, slope: Tensor, modes: Tensor | None
) -> SolverState:
    zero, no = torch.zeros_like(t, dtype=torch.int64), torch.zeros_like(t, dtype=torch.bool)
    found = None
    if problem.has_constraints:
        found = make_consistent(problem, t, u, ~no, lambda u: first_modes(problem, t, u))
        modes = first_modes(problem, t, found.u)
        u, slope = found.u, problem.frozen.holding(modes).field(t, found.u)
    problem = problem.holding(modes)
    system, rate = problem.system, problem.slope(t, u, slope)
    h = first_step(problem, problem.slope, t, u, rate).clamp(max=problem.longest_step)
    pending = monitor = None
    if problem.follows_steps is not None:
        pending = no.unsqueeze(1).expand(-1, len(system.callbacks))
    if system.monitored:
        problem.frozen.conditions(t, u)  # so that what they capture is seen
        never = t.new_zeros(len(t), system.columns) - torch.inf
        sides, waiting = first_sides(problem, t, u, rate), never > 0 if system.widest else None
        monitor = ConditionMonitor(sides, never, no, Bracket(t, t, t, t), waiting, no)
    state = SolverState(
        steps=0, t=t, u=u, slope=slope, t_slope=t, h=h, stop=zero, anchor=zero + LAST_EVENT,
        saved=zero, events=zero, pending=pending, closing=no, active=~no, status=zero,
        culprit=zero - 1, monitor=monitor, modes=modes, unlogged=zero, tangent=None,
        tangent_slope=None,
    )  # fmt: skip
    state = state.fail(~(u.isfinite() & slope.isfinite()).all(1), Status.NOT_FINITE)
    if found is not None:
        state = state._replace(equation=zero).made_consistent(found)
    return with_first_tangent(problem, state)


def with_first_tangent(problem: Problem, start: SolverState) -> SolverState:
    if problem.tangent is None:
        return start
    held, initial = problem.holding(start.modes), problem.tangent.initial
    return start._replace(tangent=consistent_tangent(held, start.t, start.u, initial))


def integration_loop(problem: Problem, state: SolverState) -> Iterator[StepRecord]:
    while True:
        step = take_step(problem, state)
        yield step
        if step.is_last:
            return
        state = step.end


class Proposal(NamedTuple):
    """A try at a step, and what each row would need after it."""

    attempt: StepAttempt
    saved: Tensor
    arrived: Tensor
    crosses: Tensor
    stuck: Tensor
    due: Tensor  # [B, callbacks]


class BatchNeeds(NamedTuple):
    """What any row needs. Doing more than that changes nothing."""

    has_roots: bool
    some_arrived: bool
    is_stuck: bool
    candidates: list[int]  # the priorities that are due


def take_step(problem: Problem, start: SolverState) -> StepRecord:
    start, problem = with_slope(problem, start), problem.holding(start.modes)
    proposal = attempt, saved, arrived, crosses, stuck, due = propose_step(problem, start)
    goes_on = start.active
    if not problem.saves.right:  # A save on the right of the end takes one more step.
        goes_on = goes_on & ~(arrived & (start.stop == problem.stops.last))
    saves = saved - start.saved
    flags = ~attempt.accepted, arrived, stuck, start.status, goes_on, crosses
    counts = saves, saves * (attempt.dense.h == 0), start.events
    answers = largest(*flags, *counts, *due.unbind(1))
    some_stayed, some_arrived, is_stuck, has_failed, more, has_roots = answers[: len(flags)]
    most_saves, instant_saves, events, *are_due = answers[len(flags) :]

    candidates = [priority for priority, is_due in enumerate(are_due) if is_due]
    needs = BatchNeeds(has_roots, some_arrived, is_stuck, candidates)
    end, moved, event = finish_step(problem, start, proposal, needs)
    if keep := problem.options.keep_dense:
        keep(start.steps, start.t, end.t, attempt.dense)
    is_last = not (more or candidates) or bool(problem.throw and (is_stuck or has_failed))
    if end.steps >= problem.max_steps:
        end, is_last = end.fail(end.active, Status.TOO_MANY_STEPS), True
    all_moved = not (some_stayed or has_roots)
    return StepRecord(
        start, end, attempt.t_step, attempt.t_last, attempt.to_stop, moved, all_moved,
        most_saves, instant_saves, events + 1, event, attempt.dense, is_last, attempt.error,
    )  # fmt: skip


def with_slope(problem: Problem, state: SolverState) -> SolverState:
    if state.slope is not None and (state.tangent is None or state.tangent_slope is not None):
        return state
    problem, width = problem.holding(state.modes), state.u.shape[1]
    if problem.tangent is None or state.tangent is None:
        return state._replace(slope=problem.frozen.field(state.t_slope, state.u))
    slopes = problem.tangent.field(state.t_slope, torch.cat([state.u, state.tangent], 1))
    return state._replace(slope=slopes[:, :width], tangent_slope=slopes[:, width:])


def propose_step(problem: Problem, start: SolverState) -> Proposal:
    assert start.slope is not None
    attempt = attempt_step(problem, start, start.slope)
    arrived = attempt.accepted & attempt.to_stop
    return Proposal(
        attempt,
        _saved_after(problem, start, attempt),
        arrived,
        torch.zeros_like(arrived) if attempt.found is None else attempt.found.armed.any(1),
        start.active & (attempt.h < smallest_step(start.t)),
        _due(problem, start, attempt, arrived),
    )


def finish_step(
    problem: Problem, start: SolverState, proposal: Proposal, needs: BatchNeeds
) -> tuple[SolverState, Tensor, EventRecord | None]:
    """Return the state after the step, the rows whose step stands, and the callbacks."""
    attempt, arrived, moved = proposal.attempt, proposal.arrived, proposal.attempt.accepted
    roots = event = None
    if needs.has_roots and start.monitor is not None:
        roots = find_roots(problem, start.monitor, attempt)
        moved, arrived = moved & ~roots.unsettled, arrived & ~proposal.crosses
    outcome = StepOutcome(attempt, moved, arrived, roots)
    end, passed = _advance_state(problem, start, outcome, proposal.saved), arrived
    if needs.some_arrived:
        end = _cross_stop(problem, end, arrived)
    if needs.candidates:
        end, event, passed = handle_events(problem, end, outcome, needs.candidates)
    end = _pass_stops(problem, end, passed, start.stop == problem.stops.last)
    if needs.is_stuck:
        end = _give_up(problem.system, end, attempt, proposal.stuck & end.active)
    return end, moved, event


def _saved_after(problem: Problem, start: SolverState, attempt: StepAttempt) -> Tensor:
    """Return how many saves each row has made by the end of its step."""
    t = attempt.t_step
    if problem.follows_steps is None:
        slack = attempt.next_stop.slack * (attempt.to_stop | attempt.held)
    else:
        slack = problem.slack(t)
    if problem.saves.right:
        is_over = start.closing if start.pending is None else start.closing & ~start.pending.any(1)
        slack = torch.where(is_over, slack, -slack)
    horizon = torch.where(attempt.accepted, t + problem.saves.slack(slack), -torch.inf)
    return problem.saves.count_until(horizon, start.saved)


def _due(problem: Problem, start: SolverState, attempt: StepAttempt, arrived: Tensor) -> Tensor:
    """Return the callbacks that may fire in this step, [B, callbacks]."""
    callbacks = len(problem.system.callbacks)
    priorities = torch.arange(callbacks, device=arrived.device)
    due = arrived.unsqueeze(1) & (priorities == attempt.next_stop.priority.unsqueeze(1))
    if start.pending is None:
        return due
    crossing = None if attempt.found is None else by_callback(problem.system, attempt.found.armed)
    waiting = _waiting(problem, start.pending, attempt.accepted & (attempt.dense.h > 0), crossing)
    return due | (waiting & start.active.unsqueeze(1))


def _waiting(problem: Problem, pending: Tensor, stepped: Tensor, crossing: Tensor | None) -> Tensor:
    assert problem.follows_steps is not None
    pending = pending | (stepped.unsqueeze(1) & problem.follows_steps)
    if crossing is None:
        return pending
    return pending | torch.nn.functional.pad(crossing, (0, pending.shape[1] - crossing.shape[1]))


def _advance_state(
    problem: Problem, start: SolverState, outcome: StepOutcome, saved: Tensor
) -> SolverState:
    """Return the state at the end of each row's step, or at its root, before any callback."""
    attempt, moved, _, roots = outcome
    t, u, h, dense = attempt.t_step, attempt.stages.end, attempt.h, attempt.dense
    if roots is not None:
        # A root is no later than the step's end, unless a straight line stands in for the step.
        latest = (
            t if start.modes is None else torch.where(dense.h > 0, t, start.t + attempt.reach.h)
        )
        t = torch.where(roots.found, torch.minimum(start.t + roots.offset, latest), t)
        u = select(roots.found, dense.at_one(problem.method, roots.offset), u)
        h = torch.where(roots.unsettled, start.h, h)
        side = -1 if problem.saves.right else 1
        slack = (problem.slack(t) + problem.root_slack(dense.h)) * side
        until_root = problem.saves.count_until(t + problem.saves.slack(slack), start.saved)
        saved = torch.where(roots.found, until_root.minimum(saved), saved)
        saved = torch.where(moved, saved, start.saved)

    slope, pending, monitor, stepped = None, start.pending, start.monitor, moved & (dense.h > 0)
    t_slope = attempt.t_last if roots is None else torch.where(roots.found, t, attempt.t_last)
    if attempt.stages.carried is not None and start.slope is not None:
        slope = select(moved, attempt.stages.carried, start.slope)
    if pending is not None:
        pending = _waiting(problem, pending, stepped, roots and roots.due)
        if monitor is not None and attempt.found is not None:
            monitor = monitor._replace(
                sides=attempt.found.end.where(stepped, monitor.sides),
                resumes=roots.unsettled if roots else torch.zeros_like(moved),
                bracket=roots.bracket if roots else monitor.bracket,
            )
            if roots is not None:
                monitor = monitor.with_waiting(roots.tied[:, : problem.system.columns])
    return _advance_tangent(problem, start, outcome)._replace(
        steps=start.steps + 1,
        t=torch.where(moved, t, start.t),
        u=select(moved, u, start.u),
        slope=slope,
        t_slope=torch.where(moved, t_slope, start.t_slope),
        h=h,
        anchor=torch.where(stepped, NOTHING, start.anchor),
        saved=saved,
        pending=pending,
        monitor=monitor,
    )


def _advance_tangent(problem: Problem, start: SolverState, outcome: StepOutcome) -> SolverState:
    attempt, moved, _, roots = outcome
    control, stages = problem.tangent, attempt.tangent
    if control is None or stages is None or start.tangent is None or start.tangent_slope is None:
        return start
    tangent, slope = stages.end, None
    if roots is not None:
        dense = DenseOutput.spanning(start.t, attempt.dense.h, start.tangent, stages)
        tangent = select(roots.found, dense.at_one(problem.method, roots.offset), tangent)
    # Backward passes sum over the rows, so another row's step changes this one's slope.
    if stages.carried is not None and not control.is_transposed:
        slope = select(moved, stages.carried, start.tangent_slope)
    if not problem.method.is_a_stable:
        tangent = tangent + control.jitter(attempt.reach, tangent)
    tangent, slope = control.bounded(select(moved, tangent, start.tangent), slope)
    return start._replace(tangent=tangent, tangent_slope=slope)


def _cross_stop(problem: Problem, state: SolverState, arrived: Tensor) -> SolverState:
    """Have the rows that arrived read the field anew, on the far side of their stop."""
    after = torch.maximum(take_one(problem.stops.after, state.stop), state.t_slope)
    return state._replace(
        slope=None,
        t_slope=torch.where(arrived, after, state.t_slope),
        anchor=torch.where(arrived, state.stop, state.anchor),
    )


def _pass_stops(
    problem: Problem, state: SolverState, passed: Tensor, at_end: Tensor
) -> SolverState:
    """Go on to the next stop, and end the rows that have nothing left to do."""
    closing = is_over = state.closing | (passed & at_end)
    if state.pending is not None:
        is_over = is_over & ~state.pending.any(1)
    if problem.saves.right:
        reached = problem.saves.count_until(state.t + problem.slack(state.t), state.saved)
        is_over = is_over & (reached == state.saved)
    stop = state.stop + (passed & ~at_end)
    return state._replace(stop=stop, closing=closing, active=state.active & ~is_over)


def _give_up(system: System, state: SolverState, attempt: StepAttempt, rows: Tensor) -> SolverState:
    status = torch.where(attempt.is_finite, Status.STEP_UNDERFLOW, Status.NOT_FINITE)
    culprit = state.culprit
    if attempt.found is not None:
        undefined = by_callback(system, attempt.found.undefined)
        priority = undefined.int().argmax(1)
        culprit = torch.where(take_one(undefined, priority), priority, culprit)
    return state.fail(rows, status, culprit)
