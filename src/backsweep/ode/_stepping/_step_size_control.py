"""Step-size control for each sample: the first step, and an integral controller for the rest.

The error that it sees is the larger of the state's and, if a derivative is wanted, a tangent's.

References:
    Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I, section II.4.
"""

import torch
from torch import Tensor

from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._tangent_control import TangentControl
from backsweep.ode._problem._tolerance import Controller, smallest_step
from backsweep.ode._solvers._interface import Method, StepResult
from backsweep.ode._solvers._runge_kutta import RungeKuttaMethod
from backsweep.ode._solvers._tableaus import HEUN_EULER

_DEFAULT = Controller()
_QUIET_STEPS = 20


def first_step(problem: Problem, field: RowFunction, t: Tensor, u: Tensor, slope: Tensor) -> Tensor:
    """Return the user's first step, or guess one from the first two derivatives."""
    if problem.first_step is not None or not problem.is_adaptive:
        given = problem.max_step if problem.first_step is None else problem.first_step
        return torch.zeros_like(t) + given
    room = (problem.clock.end.detach()[:, 0] - t).clamp(max=problem.max_step)
    order, tolerance = problem.method.order, problem.tolerance
    scale = tolerance.scale(u, u)
    size, speed = tolerance.norm(u / scale), tolerance.norm(slope / scale)
    trial = torch.where((size > 1e-5) & (speed > 1e-5), 0.01 * size / speed, 1e-6).minimum(room)
    turn = field(t + trial, torch.addcmul(u, trial.to(u.dtype)[:, None], slope)) - slope
    pace = torch.maximum(speed, tolerance.norm(turn / scale) / trial)
    guess = torch.minimum(100 * trial, (0.01 / pace) ** (1 / order))
    guess = guess.nan_to_num(1e-6, 1e-6).maximum(1e3 * smallest_step(t))
    return problem.options.controller.floored(guess, guess)


def next_step(
    order: int,
    ratio: Tensor,
    taken: Tensor,
    wanted: Tensor | float,
    controller: Controller = _DEFAULT,
) -> Tensor:
    """Return the step after one of length `taken`. One cut short of `wanted` is no guide down."""
    limits = controller.shrink, controller.grow
    factor = (controller.safety * ratio ** (-1 / order)).nan_to_num(*limits).clamp(*limits)
    return torch.maximum(factor * taken, wanted * (factor >= 1))


def for_method(control: TangentControl, method: Method) -> TangentControl:
    """Fit the share of its change over a step that a smooth tangent's error may be.

    For Euler's estimate that share is of order h, and the error of Heun's step is its square. With
    `rtol` itself, a solve would take 1 / rtol steps.
    """
    is_heun = isinstance(method, RungeKuttaMethod) and method.tableau is HEUN_EULER
    if control.has_kinks or not is_heun:
        return control
    tolerance = control.tolerance
    return control._replace(tolerance=tolerance._replace(rtol=tolerance.rtol.sqrt() / 2))


def within_quiet_limit(problem: Problem, h: Tensor, u: Tensor, stages: StepResult) -> Tensor:
    """Limit `h` after a step over which a field of time was constant: a pulse may be coming."""
    if not problem.uses_time or problem.least_steps is None:
        return h
    span = (problem.clock.end - problem.clock.start).detach()[:, 0]
    change = stages.slopes[-1].detach() * span.to(u.dtype).unsqueeze(1)
    is_quiet = (problem.tolerance.ratio(change, u.detach(), u.detach()) < 1e-3) & (span > 0)
    return torch.where(is_quiet, torch.minimum(h, span / _QUIET_STEPS), h)
