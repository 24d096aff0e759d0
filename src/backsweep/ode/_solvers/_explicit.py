"""The solvers that `solve` takes."""

from dataclasses import dataclass
from typing import ClassVar

from backsweep.ode._arguments import positive
from backsweep.ode._solvers import _tableaus


@dataclass(frozen=True)
class Solver:
    """The base class of the solvers. It is not meant to be extended."""

    _tableau: ClassVar[_tableaus.Tableau]


class Tsit5(Solver):
    """Tsitouras's explicit pair of order 5. The default."""

    _tableau = _tableaus.TSIT5


class Dopri5(Solver):
    """Dormand and Prince's explicit pair of order 5."""

    _tableau = _tableaus.DOPRI5


class Bosh3(Solver):
    """Bogacki and Shampine's explicit pair of order 3, for loose tolerances and rough fields."""

    _tableau = _tableaus.BOSH3


class Kvaerno5(Solver):
    """Kværnø's L-stable implicit pair of order 5, for stiff problems.

    It forms each sample's Jacobian, and evaluates the field up to 23% of a step beyond its end.
    """

    _tableau = _tableaus.KVAERNO5


@dataclass(frozen=True)
class FixedStep(Solver):
    """Steps of `dt`, counted afresh from each callback. The tolerances are not used."""

    dt: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "dt", positive(self.dt, "dt"))


class Euler(FixedStep):
    """Euler's method, of order 1, in steps of `dt`."""

    _tableau = _tableaus.EULER


class Heun(FixedStep):
    """Heun's method, of order 2, in steps of `dt`."""

    _tableau = _tableaus.HEUN


class RK4(FixedStep):
    """The classical Runge-Kutta method, of order 4, in steps of `dt`."""

    _tableau = _tableaus.RK4
