"""The solvers that `method` names."""

import functools
import math

import torch

from backsweep.ode._solvers import _tableaus
from backsweep.ode._solvers._esdirk import Kvaerno5
from backsweep.ode._solvers._explicit import (
    Bosh3,
    Dopri5,
    Dopri8,
    ExplicitRungeKutta,
    FixedStep,
    Tsit5,
)
from backsweep.ode._solvers._interface import AdaptiveSolver, Method, Solver
from backsweep.ode._solvers._rosenbrock import Rodas5P
from backsweep.ode._solvers._runge_kutta import Tableau


class _HeunEuler(AdaptiveSolver):
    def _method(self, dtype: torch.dtype, device: torch.device) -> Method:
        return ExplicitRungeKutta.of(_tableaus.HEUN_EULER, dtype, device)


class _Fehlberg2(AdaptiveSolver):
    def _method(self, dtype: torch.dtype, device: torch.device) -> Method:
        return ExplicitRungeKutta.of(_tableaus.FEHLBERG2, dtype, device)


ADAPTIVE: dict[str, Solver] = {
    "dopri5": Dopri5(),
    "dopri8": Dopri8(),
    "bosh3": Bosh3(),
    "fehlberg2": _Fehlberg2(),
    "adaptive_heun": _HeunEuler(),
    "tsit5": Tsit5(),
    "kvaerno5": Kvaerno5(),
    "rodas5p": Rodas5P(),
}

# At the default tolerances, order 2 takes more steps than `solve` allows.
MAX_STEPS = {"fehlberg2": 10**6, "adaptive_heun": 10**6}

# As there, "rk4" is the 3/8 rule.
FIXED = {
    "euler": _tableaus.EULER,
    "midpoint": _tableaus.linear(2, [[1 / 2]], [0, 1]),
    "heun2": _tableaus.linear(2, [[1]], [1 / 2, 1 / 2]),
    "heun3": _tableaus.linear(3, [[1 / 3], [0, 2 / 3]], [1 / 4, 0, 3 / 4]),
    "rk4": _tableaus.linear(4, [[1 / 3], [-1 / 3, 1], [1, -1, 1]], [1 / 8, 3 / 8, 3 / 8, 1 / 8]),
}

_INSTEAD = {
    "explicit_adams": "For fixed steps of order 4, use 'rk4'.",
    "implicit_adams": "For fixed steps of order 4, use 'rk4', and for a stiff problem 'rodas5p'.",
    "fixed_adams": "For fixed steps of order 4, use 'rk4', and for a stiff problem 'rodas5p'.",
    "scipy_solver": "For RK45, RK23 or DOP853 use 'dopri5', 'bosh3' or 'dopri8', and for Radau, "
    "BDF or LSODA 'rodas5p'.",
}


def read_method(method: str | None) -> str:
    name = method or "dopri5"
    if name not in ADAPTIVE and name not in FIXED:
        remedy = _INSTEAD.get(name) or f"Choose one of {', '.join([*ADAPTIVE, *FIXED])}."
        raise ValueError(f"method={method!r} is not supported. {remedy}")
    return name


def fixed_solver(method: str, is_cubic: bool, step: float | None) -> Solver:
    """Without `step`, the solver goes from each stop to the next."""
    return _fixed_class(method, is_cubic)(step or math.inf)


class _CubicBetweenSteps(ExplicitRungeKutta):
    def __init__(self, tableau: Tableau, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(tableau, dtype, device)
        self.dense_order = min(self.order, 3)  # The cubic is no better than its ends.


class _CubicFixedStep(FixedStep):
    def _method(self, dtype: torch.dtype, device: torch.device) -> Method:
        return _CubicBetweenSteps.of(self._tableau, dtype, device)


@functools.cache
def _fixed_class(method: str, is_cubic: bool) -> type[FixedStep]:
    if is_cubic:
        return type(method, (_CubicFixedStep,), {"_tableau": _tableaus.cubic(FIXED[method])})
    return type(method, (FixedStep,), {"_tableau": FIXED[method]})
