"""The failures that show only at the end, and the error for a sample that failed."""

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.ode._host_sync import first_row, largest
from backsweep.ode._indexing import take_one
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._stiffness import limiting_rate
from backsweep.ode._problem._time_span import FOREVER
from backsweep.ode._solution import SolveError, Status
from backsweep.ode._stepping._outputs import EventLog, FinalStatus

_CAUSES = {
    Status.STEP_UNDERFLOW: (
        "the step size shrank to nothing",
        "The solution may blow up there. If it does not, loosen rtol and atol, or use float64.",
    ),
    Status.NOT_FINITE: (
        "the state, the field or a callback is not finite",
        "Check u0, the parameters, the domain of each function and the range of each index. With a "
        "fixed step, shorten dt.",
    ),
    Status.TOO_MANY_STEPS: (
        "it took more than max_steps={problem.max_steps} steps",
        "Raise max_steps{or_loosen}.",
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
        "a condition crossed zero with a slope of zero, or by a jump that moves, so that the "
        "event's time has no gradient",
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
    Status.INCONSISTENT: (
        "no consistent state was found, as {equation} stays away from zero",
        "Check that equation, and give its algebraic states a nearer guess, in u0 or the affect.",
    ),
    Status.HIGHER_INDEX: (
        "the algebraic equations do not decide the algebraic states, so the index is above 1",
        "Differentiate each constraint in time until it has an algebraic state in it, and use that "
        "equation in its place.",
    ),
}


def with_flat_crossings(end: FinalStatus, log: EventLog, times: Tensor) -> FinalStatus:
    """Fail the rows in which the time of an event has no gradient."""
    if not log.is_flat.shape[1]:
        return end
    is_flat, first = log.is_flat.any(1), log.is_flat.argmax(1)
    return end._replace(
        status=torch.where(is_flat, Status.FLAT_CROSSING, end.status),
        culprit=torch.where(is_flat, take_one(log.priority, first), end.culprit),
        t=torch.where(is_flat, take_one(times, first), end.t),
    )


def check_status(problem: Problem, end: FinalStatus, u: Tensor) -> FinalStatus:
    """Fail the rows that never ended, and raise for any failure if the user wants that."""
    if problem.clock.is_endless:
        end = end._replace(status=torch.where(end.t >= FOREVER, Status.NEVER_ENDS, end.status))
    if problem.throw and largest(end.status)[0]:
        raise _failure(problem, end, u.detach())
    return end


def describe(
    problem: Problem, status: Status, stiff_rate: float = 0, equation: int = 0
) -> tuple[str, str]:
    """Return the cause and the remedy.

    Args:
        stiff_rate: from `limiting_rate`, for too many steps.
    """
    cause, remedy = _CAUSES[status]
    if status == Status.TOO_MANY_STEPS and stiff_rate:
        cause += f", because the problem is stiff: a mode at the rate {stiff_rate:.2g} limits them"
        remedy = "Use solver=bs.ode.Rodas5P()."
    elif status == Status.TOO_MANY_STEPS and problem.clock.is_endless:
        other, remedy = _CAUSES[Status.NEVER_ENDS]
        cause = f"{cause}; {other}"
    or_loosen = ", or loosen rtol and atol" * problem.is_adaptive
    name = _equation_name(problem, equation)
    return cause.format(problem=problem, equation=name), remedy.format(or_loosen=or_loosen)


def _equation_name(problem: Problem, row: int) -> str:
    if problem.mass is not None and problem.mass.combination is not None:
        with _torch.outside_func_transforms():
            rows = problem.mass.combination[:, row].nonzero().flatten().tolist()
        if len(rows) > 1:
            return f"the algebraic equation that rows {rows} of f and mass_matrix combine to"
    return f"the algebraic equation in row {row} of f"


def _failure(problem: Problem, end: FinalStatus, u: Tensor) -> SolveError:
    failed, zero = end.status != Status.OK, torch.zeros_like(end.t)
    time, rates = problem.clock.orient(end.t.unsqueeze(1))[:, 0], zero
    if end.h is not None and largest(end.status == Status.TOO_MANY_STEPS)[0]:
        rates = limiting_rate(problem, end.t, u, end.h)
    equations = zero if end.equation is None else end.equation
    row, t, code, culprit, rate, equation = first_row(
        failed, time, end.status, end.culprit, rates, equations
    )
    [others] = largest(failed.cumsum(0) - 1)
    cause, remedy = describe(problem, Status(int(code)), rate, int(equation))
    callbacks = problem.system.callbacks
    place = f", its last callback being {callbacks[int(culprit)].name}" if culprit >= 0 else ""
    also = f" So far {others} more failed too." if others else ""
    who = f"Sample {row}" if problem.layout.is_batched else "The solve"
    aim = "go on with the other samples" if problem.layout.is_batched else "keep what it reached"
    return SolveError(
        f"{who} failed at t = {t:.9g}{place}: {cause}.{also} "
        f"{remedy} To {aim}, pass throw=False and read sol.status."
    )
