"""The failures that show only at the end, and the error for a sample that failed."""

import torch

from backsweep.ode._host_sync import first_row, largest
from backsweep.ode._indexing import take_one
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._time_span import FOREVER
from backsweep.ode._solution import SolveError, Status
from backsweep.ode._stepping._outputs import FinalStatus, Outputs

_CAUSES = {
    Status.STEP_UNDERFLOW: (
        "the step size shrank to nothing",
        "The solution may blow up there. If it does not, loosen rtol and atol, or use float64.",
    ),
    Status.NOT_FINITE: (
        "the state, the field or a callback is not finite",
        "Check u0, the parameters, and the domain of each function. With a fixed step, shorten dt.",
    ),
    Status.TOO_MANY_STEPS: (
        "it took more than max_steps={problem.max_steps} steps",
        "If the problem is stiff, use solver=bs.ode.Kvaerno5(). Otherwise raise max_steps.",
    ),
    Status.TOO_MANY_EVENTS: (
        "it had more than max_events={problem.max_events} events",
        "Raise max_events if that many are meant.",
    ),
    Status.EVENTS_PILE_UP: (
        "its events pile up, with no time between them",
        "Let the affect switch to a resting mode below some speed, or end the solve earlier.",
    ),
    Status.FLAT_CROSSING: (
        "a condition crossed zero with a slope of zero, so that the event's time has no gradient",
        "Make the condition smooth and do not detach it, use DiscreteCallback, or solve under "
        "torch.no_grad().",
    ),
    Status.NEVER_ENDS: (
        "t1 is infinite, and no terminal event came",
        "Check the condition and its direction, or give a finite t1.",
    ),
    Status.SLIDING: (
        "the field leads into one of its switches from both sides, so that the solution would "
        "slide along it",
        "Smooth the switch, as with torch.tanh(x / 1e-3) for torch.sign(x). Or keep the mode in "
        "the state, with one for sliding, and let a ContinuousCallback change it.",
    ),
}


def check_status(
    problem: Problem, end: FinalStatus, outputs: Outputs, has_gradients: bool
) -> FinalStatus:
    """Add the failures that show only at the end, and raise any if the user wants that."""
    if problem.clock.is_endless:
        end = end._replace(status=torch.where(end.t >= FOREVER, Status.NEVER_ENDS, end.status))
    if has_gradients and problem.system.monitored and end.is_flat.shape[1]:
        is_flat, first = end.is_flat.any(1), end.is_flat.argmax(1)
        end = end._replace(
            status=torch.where(is_flat, Status.FLAT_CROSSING, end.status),
            culprit=torch.where(is_flat, take_one(end.priority, first), end.culprit),
            t=torch.where(is_flat, take_one(outputs.times, first), end.t),
        )
    if problem.throw and largest(end.status)[0]:
        raise _failure(problem, end)
    return end


def describe(problem: Problem, status: Status) -> tuple[str, str]:
    """Return the cause and the remedy."""
    cause, remedy = _CAUSES[status]
    if status == Status.TOO_MANY_STEPS and problem.clock.is_endless:
        other, remedy = _CAUSES[Status.NEVER_ENDS]
        cause = f"{cause}; {other}"
    return cause.format(problem=problem), remedy


def _failure(problem: Problem, end: FinalStatus) -> SolveError:
    failed = end.status != Status.OK
    time = problem.clock.orient(end.t.unsqueeze(1))[:, 0]
    row, t, code, culprit = first_row(failed, time, end.status, end.culprit)
    [others] = largest(failed.cumsum(0) - 1)
    cause, remedy = describe(problem, Status(int(code)))
    callbacks = problem.system.callbacks
    place = f", its last callback being {callbacks[int(culprit)].name}" if culprit >= 0 else ""
    also = f" So far {others} more failed too." if others else ""
    who = f"Sample {row}" if problem.layout.is_batched else "The solve"
    aim = "go on with the other samples" if problem.layout.is_batched else "keep what it reached"
    return SolveError(
        f"{who} failed at t = {t:.9g}{place}: {cause}.{also} "
        f"{remedy} To {aim}, pass throw=False and read sol.status."
    )
