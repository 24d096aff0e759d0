"""Run a `Problem`, and make its result differentiable in the way that was asked for."""

import contextlib
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from backsweep import _torch_private
from backsweep._recording import is_recording
from backsweep.ode._adjoint import FIRST_ORDER, Adjoint, attach, probes, same_autocast
from backsweep.ode._backprop import backprop
from backsweep.ode._captures import HIDDEN, Captures
from backsweep.ode._continuous_adjoint import continuous_adjoint
from backsweep.ode._discrete_adjoint import discrete_adjoint
from backsweep.ode._failures import raise_failure
from backsweep.ode._host import largest
from backsweep.ode._march import begin, march
from backsweep.ode._problem import Cursor, Problem
from backsweep.ode._replay import tables_of
from backsweep.ode._routes import backsolved, interpolated
from backsweep.ode._rows import select, take, take_one
from backsweep.ode._sensitivities import (
    Backprop,
    BacksolveAdjoint,
    DiscreteAdjoint,
    InterpolatingAdjoint,
    Sensitivity,
)
from backsweep.ode._solution import Events, Solution, Stats, Status
from backsweep.ode._sweep import Record
from backsweep.ode._system import detached_call
from backsweep.ode._timetable import FOREVER
from backsweep.ode._trail import Trail
from backsweep.ode._trajectory import Notes, Outputs, Trajectory

_CHECKPOINTS = 16


def integrate(problem: Problem, u0: Tensor, sensitivity: Sensitivity) -> Solution:
    is_transformed = _torch_private.in_func_transform() or _torch_private.in_dual_level()
    adjoint, trail = _choose(sensitivity, problem, is_transformed)
    may_need_gradients = torch.is_grad_enabled() or is_transformed
    captures = Captures()
    observe = detached_call if _torch_private.in_func_transform() else captures.observe
    observed = dataclasses.replace(problem, frozen=problem.system.through(observe))

    with same_autocast(u0.device)():
        with _own_saved_tensors():
            start = begin(observed, u0.detach().clone())
            # A callback that never fires still has its result checked, and gradients of zero.
            for function, arguments in probes(problem, start.t, start.u)[1:]:
                observe(function, *arguments)
            trajectory = Trajectory(problem, start)
            for move in march(observed, start):
                trajectory.add(move)
                if may_need_gradients:
                    trail.add(move)

        captured = captures.tensors
        inputs = u0, problem.clock.start, *tables_of(problem).values(), *captured
        has_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        has_gradients = has_gradients or is_transformed or not captures.is_complete
        [events] = largest(trajectory.end.events)
        outputs, notes = trajectory.read(events)
        end = _judge(problem, trajectory.end, outputs, notes, has_gradients)

        if has_gradients and adjoint is None:
            outputs = backprop(problem, next(trail.runs(problem)), u0, captured, events)
        elif has_gradients and adjoint is not None:
            if not captures.is_complete:
                raise RuntimeError(HIDDEN)
            with _own_saved_tensors():
                record = Record(problem, start, trajectory.end, outputs, notes, trail, captured)
                outputs = attach(adjoint, record, u0)
    return _solution(
        problem, outputs, notes, end, Stats(trajectory.accepted, trajectory.rejected, False)
    )


def _choose(
    sensitivity: Any, problem: Problem, is_transformed: bool
) -> tuple[Adjoint | None, Trail]:
    """Return the backward pass, or None for autograd's own, and the trail that it needs."""
    if not isinstance(sensitivity, Sensitivity):
        raise TypeError(
            "sensitivity must be an object such as bs.ode.DiscreteAdjoint() or "
            f"bs.ode.InterpolatingAdjoint(), not {sensitivity!r}."
        )
    # The default has the very derivative of Backprop, and no promise about memory to keep.
    needs_graph = is_transformed or is_recording.get()
    if isinstance(sensitivity, Backprop) or (needs_graph and sensitivity == DiscreteAdjoint()):
        return None, Trail(None, with_pieces=False)
    if is_transformed:
        raise RuntimeError(FIRST_ORDER.format("forward mode and torch.func transforms"))
    if isinstance(sensitivity, DiscreteAdjoint):
        return discrete_adjoint, Trail(sensitivity.checkpoints, with_pieces=False)
    limit = None if sensitivity == InterpolatingAdjoint(checkpointing=False) else _CHECKPOINTS
    if not problem.is_adaptive:  # Without error control, only this one agrees with the result.
        return discrete_adjoint, Trail(limit, with_pieces=False)
    if isinstance(sensitivity, BacksolveAdjoint):  # Its checkpoints only show if f has changed.
        return functools.partial(continuous_adjoint, backsolved), Trail(limit, False, stride=1)
    return functools.partial(continuous_adjoint, interpolated), Trail(limit, with_pieces=True)


def _own_saved_tensors() -> contextlib.AbstractContextManager[object]:
    """Hide our passing graphs from a checkpoint or an offloader around the solve."""
    if not _torch_private.has_saved_tensor_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _judge(
    problem: Problem, end: Cursor, outputs: Outputs, notes: Notes, has_gradients: bool
) -> Cursor:
    """Add the failures that show only at the end, and raise any if the user wants that."""
    if problem.clock.is_endless:
        end = end._replace(status=torch.where(end.t >= FOREVER, Status.NEVER_ENDS, end.status))
    if has_gradients and problem.system.watched and notes.is_flat.shape[1]:
        is_flat, first = notes.is_flat.any(1), notes.is_flat.argmax(1)
        end = end._replace(
            status=torch.where(is_flat, Status.FLAT_CROSSING, end.status),
            blame=torch.where(is_flat, take_one(notes.rank, first), end.blame),
            t=torch.where(is_flat, take_one(outputs.times, first), end.t),
        )
    if problem.throw and largest(end.status)[0]:
        raise_failure(problem, end)
    return end


def _solution(
    problem: Problem, outputs: Outputs, notes: Notes, end: Cursor, stats: Stats
) -> Solution:
    """Put time first, in the user's direction, and nest the states."""
    clock, device = problem.clock, end.t.device

    def nest(states: Tensor) -> Any:
        return clock.layout.nest(states.transpose(0, 1).contiguous())

    ys, places = outputs.ys, problem.saves.places
    slots = torch.arange(ys.shape[1], device=device) if places is None else places
    valid = slots < end.saved.unsqueeze(1)
    fired = torch.arange(notes.rank.shape[1], device=device) < end.events.unsqueeze(1)
    indices = torch.tensor([*(rule.place for rule in problem.system.rules), -1], device=device)
    events = Events(
        times=clock.orient(outputs.times).T.contiguous(),
        before=nest(outputs.before),
        after=nest(outputs.after),
        callback=select(fired, indices[notes.rank], -1).T.contiguous(),
        valid=fired.T.contiguous(),
        rate=notes.rate.abs().T.contiguous(),
    )
    return Solution(
        ys=nest(ys if places is None else take(ys, places)),
        valid=valid.T.contiguous(),
        t_final=clock.orient(outputs.t.unsqueeze(1))[:, 0].contiguous(),
        u_final=clock.layout.nest(outputs.u),
        events=events,
        status=end.status.clone(),
        stats=stats,
    )
