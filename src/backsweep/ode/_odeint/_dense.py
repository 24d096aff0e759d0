"""The function of time that `odeint_dense` returns."""

import torch
from torch import Tensor

from backsweep._torch import Nested
from backsweep.ode._arguments import ArrayLike, as_tensor
from backsweep.ode._host_sync import largest
from backsweep.ode._odeint._state import UserState
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._time_derivatives import TimeLimit, dense_limit
from backsweep.ode._solvers._dense_output import DenseOutput, interpolate

_FIRST_ORDER = TimeLimit(
    1,
    "Derivatives above the first in the time of a dense output would be wrong, as it is a "
    "polynomial for each step. Differentiate func(t, solution(t)) instead, or give t to odeint.",
)


class DenseRecorder:
    """Collects the steps' dense outputs, as `StepOptions.keep_dense`."""

    def __init__(self) -> None:
        self.steps: list[tuple[int, Tensor, DenseOutput]] = []

    def __call__(self, number: int, start: Tensor, end: Tensor, dense: DenseOutput) -> None:
        while self.steps and self.steps[-1][0] >= number:  # The solve is being repeated.
            self.steps.pop()
        # The first step may have no length, as the span may have none.
        if not self.steps or largest(end > start)[0]:
            # Under vmap, some samples may have stayed where they were.
            self.steps.append((number, torch.where(end > start, start, torch.inf), dense))


class DenseSolution:
    """The solution from `t0` to `t1`, on the graph of the steps."""

    def __init__(self, problem: Problem, state: UserState, recorder: DenseRecorder) -> None:
        self._state, self._layout = state, problem.layout
        self._method, self._clock = problem.method, problem.clock
        _, starts, steps = zip(*recorder.steps, strict=True)
        self._starts, self._order = torch.cat(starts).sort(stable=True)
        self.steps = DenseOutput(*map(torch.cat, zip(*steps, strict=True)))
        if not problem.is_adaptive:  # Fixed steps move with t0, as the time moves within them.
            self.steps = self.steps._replace(t=dense_limit(problem)(self.steps.t))

    def __call__(self, t: ArrayLike) -> Nested:
        given = as_tensor(t, "t")
        if given.is_complex():
            raise TypeError(f"t must be real, but is {given.dtype}.")
        times = self._clock.orient(given.to(self._starts).reshape(1, -1))
        self._check(times.detach(), given.dtype)
        # The sum is contiguous, under vmap too, as searchsorted wants.
        sought = times[0].detach() + torch.zeros_like(self._starts[:1])
        begun = torch.searchsorted(self._starts, sought, right=True)
        step = self._order[(begun - 1).clamp(min=0)]
        start, h, u, slopes = (each[step] for each in self.steps)
        found = interpolate(self._method, h, u, slopes, _FIRST_ORDER(times[0]) - start)
        return self._state.of(self._layout, found.reshape(*given.shape, 1, u.shape[1]))

    def _check(self, times: Tensor, dtype: torch.dtype) -> None:
        """Allow for the rounding of the span, and of `times` if they came in float32."""
        eps = torch.finfo(torch.float32).eps * (dtype == torch.float32)
        clock = self._clock._replace(eps=max(self._clock.eps, eps))
        if times.numel() and largest(~(clock.covers(times) & times.isfinite())[0])[0]:
            ends = clock.orient(torch.cat([clock.start, clock.end], 1)).detach()
            t0, t1 = largest(*ends.unbind(1))
            raise ValueError(
                f"t must lie in the span that was solved, from {t0:.9g} to {t1:.9g}, and not be "
                "NaN. Solve over a longer span, or clamp t."
            )
