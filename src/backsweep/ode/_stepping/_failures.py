"""The error for a sample that failed."""

from typing import NoReturn

from backsweep.ode._host_sync import first_row, largest
from backsweep.ode._problem._definition import Problem
from backsweep.ode._solution import SolveError, Status
from backsweep.ode._stepping._outputs import FinalStatus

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


def describe(problem: Problem, status: Status) -> tuple[str, str]:
    """Return the cause and the remedy."""
    cause, remedy = _CAUSES[status]
    if status == Status.TOO_MANY_STEPS and problem.clock.is_endless:
        other, remedy = _CAUSES[Status.NEVER_ENDS]
        cause = f"{cause}; {other}"
    return cause.format(problem=problem), remedy


def raise_failure(problem: Problem, end: FinalStatus) -> NoReturn:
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
    raise SolveError(
        f"{who} failed at t = {t:.9g}{place}: {cause}.{also} "
        f"{remedy} To {aim}, pass throw=False and read sol.status."
    )
