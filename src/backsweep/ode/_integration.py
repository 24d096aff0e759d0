"""Run a `Problem`, and make its result differentiable in the way that was asked for."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from backsweep import _torch_private
from backsweep._recording import is_recording
from backsweep._torch_private import own_saved_tensors
from backsweep.ode._adjoint import (
    FIRST_ORDER,
    Adjoint,
    attach,
    probes,
    same_autocast,
)
from backsweep.ode._backprop import backprop
from backsweep.ode._captures import HIDDEN, Captures
from backsweep.ode._continuous_adjoint import continuous_adjoint
from backsweep.ode._discrete_adjoint import discrete_adjoint
from backsweep.ode._host import largest
from backsweep.ode._march import begin, march
from backsweep.ode._problem import Problem
from backsweep.ode._replay import tables_of
from backsweep.ode._result import judge, present
from backsweep.ode._routes import backsolved, interpolated
from backsweep.ode._sensitivities import (
    Backprop,
    BacksolveAdjoint,
    DiscreteAdjoint,
    InterpolatingAdjoint,
    Sensitivity,
)
from backsweep.ode._solution import Solution, Stats
from backsweep.ode._sweep import Record
from backsweep.ode._system import detached_call
from backsweep.ode._trail import Trail
from backsweep.ode._trajectory import Ending, Trajectory

_CHECKPOINTS = 16


def integrate(problem: Problem, u0: Tensor, sensitivity: Sensitivity) -> Solution:
    is_transformed = _torch_private.in_func_transform() or _torch_private.in_dual_level()
    adjoint, trail = _choose(sensitivity, problem, is_transformed)
    may_need_gradients = torch.is_grad_enabled() or is_transformed
    captures = Captures()
    observe = detached_call if _torch_private.in_func_transform() else captures.observe
    observed = dataclasses.replace(problem, frozen=problem.system.through(observe))

    with same_autocast(u0.device)():
        with own_saved_tensors():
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
        end = judge(problem, Ending.of(trajectory.end, notes), outputs, has_gradients)

        if has_gradients and adjoint is None:
            outputs = backprop(problem, next(trail.runs(problem)), u0, captured, events)
        elif has_gradients and adjoint is not None:
            if not captures.is_complete:
                raise RuntimeError(HIDDEN)
            with own_saved_tensors():
                record = Record(problem, start, trajectory.end, outputs, notes, trail, captured)
                outputs = attach(adjoint, record, u0)
    return present(problem, end, outputs, Stats(trajectory.accepted, trajectory.rejected, False))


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
