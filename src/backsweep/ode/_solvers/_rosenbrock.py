"""Rosenbrock methods: a step is one Jacobian, one factorisation and a linear solve for each stage.

The order rests on an exact Jacobian, so a gradient needs the field's second derivatives. The stages
are kept as differences from the first, as in `_runge_kutta.py`. The coefficients are in the form of
Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.7.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from backsweep import _torch
from backsweep.ode._solvers._esdirk import KVAERNO5, Esdirk
from backsweep.ode._solvers._interface import (
    AdaptiveSolver,
    AdjointMethod,
    Interval,
    Method,
    StepResult,
    VectorField,
)
from backsweep.ode._solvers._jacobians import check_size
from backsweep.ode._solvers._runge_kutta import Row

_T = TypeVar("_T", Tensor, float)

_TESTED_AT = 0.4  # of a step


class Rodas5P(AdaptiveSolver):
    """Steinebach's L-stable Rosenbrock pair of order 5, with an embedded order of 4.

    A step has 8 stages, each a linear solve, and a dense output of order 4. It is the first choice
    for stiff problems and for a `mass_matrix`. It forms each sample's Jacobian, of at most 4,096
    states, and for a gradient it differentiates `f` twice.

    Example:
        >>> def stiff(t, u):
        ...     return 1e6 * (t.cos() - u)
        >>> bs.ode.solve(stiff, torch.ones(1), (0, 1), solver=bs.ode.Rodas5P()).u_final
        tensor([0.5403])

    References:
        Steinebach, Construction of Rosenbrock-Wanner method Rodas5P and numerical benchmarks within
        the Julia Differential Equations package, BIT Numerical Mathematics 63, 2023.
    """

    def _method(self, dtype: torch.dtype, device: torch.device) -> Method:
        return _method_of(RODAS5P, dtype, device)


@dataclass(frozen=True, eq=False)
class RosenbrockTableau:
    """Stage `i` solves `(M / (γ h) - J) k = f(u + Σ a k) + M Σ c k / h + d h ∂f/∂t`.

    The end is the last stage's state plus its `k`, which is thus the error estimate.
    """

    order: int
    a: Sequence[Row]  # from the second stage on, like `c`
    c: Sequence[Row]
    d: Row  # The first is γ.
    dense: Sequence[Row]  # for `θ (1 - θ) h`, times 1, θ and θ²


class Rosenbrock(Method):
    is_adaptive = is_a_stable = needs_exact_jacobian = True
    dense_order = 4

    def __init__(self, tableau: RosenbrockTableau, dtype: torch.dtype, device: torch.device):
        self.tableau, self.order, count = tableau, tableau.order, len(tableau.d)
        self._gamma = gamma = tableau.d[0]
        a, c = (
            np.array([[*row, *[0] * (count - len(row))] for row in x])
            for x in (tableau.a, tableau.c)
        )
        mean, (linear, square, cube) = a[-1] + np.eye(count)[-1], np.array(tableau.dense)
        # The dense output's terms, as `extension` weighs them.
        terms = mean + linear, cube - square, -cube, -2 * linear - square - cube
        self._nodes = [1.0 if abs(x - 1) < 1e-12 else float(x) for x in a @ tableau.d]
        with torch.inference_mode(False), _torch.outside_func_transforms():
            # [s - 1, 2 s + 3, 1, 1]: each later stage's share in the states, in the sums of `c`,
            # in the mean slope and in those terms
            shares = gamma * np.vstack([a, c, mean, *terms])[:, 1:].T
            self._columns = torch.tensor(shares[..., None, None], dtype=dtype, device=device)
            nodes = [*self._nodes, _TESTED_AT]
            self._times = torch.tensor(nodes, dtype=torch.float64, device=device)[:, None]
        self._adjoint = Esdirk.of(KVAERNO5, dtype, device)

    def __repr__(self) -> str:
        return f"Rosenbrock({self.tableau})"

    def check_size(self, batch: int, size: int) -> None:
        check_size("Rodas5P", batch, size)

    def step(
        self, field: VectorField, interval: Interval, u: Tensor, first: Tensor, end_only: bool
    ) -> StepResult:
        f, gamma, count = field.function, self._gamma, len(self._nodes)
        h, (*times, t_tested) = interval.h.to(u.dtype).unsqueeze(1), interval.at(self._times)
        jacobian = field.jacobian(interval.first, u)
        solve = field.stage_solver(jacobian, gamma * h)
        slope = field.damped_slope(solve, jacobian, first, gamma * h)
        forcing = field.mass_times(slope)
        lag, sums, difference = forcing - first, None, slope
        for stage, (node, time) in enumerate(zip(self._nodes, times, strict=True)):
            drift, right = node * slope, torch.add(-forcing, lag, alpha=self._lag(stage))
            if sums is not None:
                drift, right = drift + sums[stage], right + field.mass_times(sums[count + stage])
            right = right + f(time, torch.addcmul(u, h, drift))
            difference = solve(field.unless_instant(right, h))
            column = self._columns[stage]
            sums = column * difference if sums is None else torch.addcmul(sums, column, difference)
        assert sums is not None
        mean, start, *others = sums[2 * count :].unbind()
        end, terms = torch.addcmul(u, h, slope + mean), [slope + start, *others]
        error = gamma * h * difference
        if not field.order:
            # The pair is blind to a stiff component between the ends, and to a wrong Jacobian, as
            # where `f` detaches a tensor. The dense output's defect shows both.
            drift, rate = (_weighted(terms, each) for each in _weights_tested())
            state = torch.addcmul(u, h, drift, value=_TESTED_AT)
            defect = field.unless_instant(field.mass_times(rate) - f(t_tested, state), h)
            error = torch.maximum(error.abs(), (gamma * h * solve(defect)).abs())
        return StepResult(end, error, terms, None)

    def _lag(self, stage: int) -> float:
        return self.tableau.d[stage + 1] / self._gamma

    def extension(self, theta: Tensor) -> Tensor:
        return torch.cat([torch.ones_like(theta), *_weights(theta)], -1)

    def adjoint_methods(self) -> Sequence[AdjointMethod]:
        return [self._adjoint]


_method_of = functools.lru_cache(16)(Rosenbrock)


def _weights(theta: _T) -> list[_T]:
    return [theta * (theta - 1.5), theta * (theta * theta - 2), theta / 2]


def _weights_tested() -> tuple[Row, Row]:
    """Return the later terms' weights in the mean slope up to that point, and in its slope."""
    x = _TESTED_AT
    return _weights(x), [3 * x * (x - 1), 4 * x * (x * x - 1), x]


def _weighted(terms: Sequence[Tensor], weights: Row) -> Tensor:
    total, *others = terms
    for term, weight in zip(others, weights, strict=True):
        total = torch.add(total, term, alpha=weight)
    return total


# fmt: off
_SIXTH = [-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
          0.030198172008377946]
RODAS5P = RosenbrockTableau(
    5,
    a=[
        [3.0],
        [2.849394379747939, 0.45842242204463923],
        [-6.954028509809101, 2.489845061869568, -10.358996098473584],
        [2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641],
        _SIXTH,
        [*_SIXTH, 1],
        [*_SIXTH, 1, 1],
    ],
    c=[
        [-14.155112264123755],
        [-17.97296035885952, -2.859693295451294],
        [147.12150275711716, -1.41221402718213, 71.68940251302358],
        [165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306],
        [24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125,
         -0.6610691825249471],
        [30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783,
         -19.097331116725623, -28.087943162872662],
        [37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047,
         -40.06618937091002, -54.66780262877968, -9.48861652309627],
    ],
    d=[0.21193756319429014, -0.42387512638858027, -0.3384627126235924, 1.8046452872882734,
       2.325825639765069, 0, 0, 0],
    dense=[
        [25.948786856663858, -2.5579724845846235, 10.433815404888879, -2.3679251022685204,
         0.524948541321073, 1.1241088310450404, 0.4272876194431874, -0.17202221070155493],
        [-9.91568850695171, -0.9689944594115154, 3.0438037242978453, -24.495224566215796,
         20.176138334709044, 15.98066361424651, -6.789040303419874, -6.710236069923372],
        [11.419903575922262, 2.8879645146136994, 72.92137995996029, 80.12511834622643,
         -52.072871366152654, -59.78993625266729, -0.15582684282751913, 4.883087185713722],
    ],
)
# fmt: on
