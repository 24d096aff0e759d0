"""Which backward pass serves a sensitivity."""

from collections.abc import Callable

from torch import Tensor

from backsweep._tape_context import is_recording
from backsweep.ode._adjoints._backsolve import backsolve_adjoint
from backsweep.ode._adjoints._backward_pass import BackwardPass, History
from backsweep.ode._adjoints._checkpoints import Checkpoints
from backsweep.ode._adjoints._discrete import discrete_adjoint
from backsweep.ode._adjoints._interpolating import interpolating_adjoint
from backsweep.ode._adjoints._node import FIRST_ORDER
from backsweep.ode._problem._definition import Problem
from backsweep.ode._sensitivities import (
    Backprop,
    BacksolveAdjoint,
    DiscreteAdjoint,
    InterpolatingAdjoint,
    Sensitivity,
)

_CHECKPOINTS = 16


def checkpoint_limit(sensitivity: Sensitivity) -> int | None:
    """Return the most states that it may keep."""
    if isinstance(sensitivity, DiscreteAdjoint):
        return sensitivity.checkpoints
    keeps_all = sensitivity in (Backprop(), InterpolatingAdjoint(checkpointing=False))
    return None if keeps_all else _CHECKPOINTS


def choose_adjoint(
    sensitivity: Sensitivity, problem: Problem, is_transformed: bool
) -> tuple[Callable[[History, BackwardPass], list[Tensor]] | None, Checkpoints]:
    """Return the backward pass, or None for autograd's own, and the checkpoints that it needs."""
    # The default has the very derivative of Backprop, and no promise about memory to keep.
    needs_graph = is_transformed or is_recording.get()
    if isinstance(sensitivity, Backprop) or (needs_graph and sensitivity == DiscreteAdjoint()):
        return None, Checkpoints(None, keeps_dense=False)
    if is_transformed:
        raise RuntimeError(FIRST_ORDER.format("forward mode and torch.func transforms"))
    limit = checkpoint_limit(sensitivity)
    # Without error control, only this one agrees with the result.
    if isinstance(sensitivity, DiscreteAdjoint) or not problem.is_adaptive:
        return discrete_adjoint, Checkpoints(limit, keeps_dense=False)
    if isinstance(sensitivity, BacksolveAdjoint):  # Its checkpoints only show if f has changed.
        return backsolve_adjoint, Checkpoints(limit, keeps_dense=False, stride=1)
    return interpolating_adjoint, Checkpoints(limit, keeps_dense=True)
