"""Where along a solve the functions that may read `u` into Python are checked."""

from collections.abc import Sequence

from torch import Tensor

from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._inspection._python_numbers import NumberWatch, Point, has_any
from backsweep.ode._stepping._outputs import Outputs
from backsweep.ode._stepping._state import SolverState, StepRecord


class NumberChecks:
    """The field is checked at each step, and the callbacks at each event.

    Args:
        readers: the name of each function, itself, and the arguments of its first call.
    """

    def __init__(
        self, problem: Problem, readers: Sequence[tuple[str, RowFunction, list[Tensor]]]
    ) -> None:
        self._clock, self._is_adaptive = problem.clock, problem.is_adaptive
        watches = {name: NumberWatch(name, each, given[2:]) for name, each, given in readers}
        self._field, self._callbacks = watches.pop("f", None), list(watches.values())
        self._is_joined = False  # to the last point, with no event between

    def check_step(self, step: StepRecord) -> None:
        event, start = step.event, step.start
        end = self._point(step.end.t, step.end.u if event is None else event.before)
        for callback in self._callbacks if event else ():
            callback.check(end)
        if self._field and has_any(step.moved):
            if not self._is_joined:
                self._field.check_path(self._point(start.t_slope, start.u), False)
            # The gradient of fixed steps owes nothing to the time of a jump.
            self._field.check_path(end, self._is_adaptive)
            self._is_joined = True
        self._is_joined &= event is None

    def check_ends(self, start: SolverState, end: Outputs) -> None:
        """For scheduled steps, which are not seen one by one."""
        for watch in filter(None, [self._field, *self._callbacks]):
            watch.check(self._point(start.t, start.u))
            watch.check(self._point(end.t, end.u))

    def _point(self, t: Tensor, u: Tensor) -> Point:
        return Point(self._clock.as_given(t.detach()), u.detach())
