"""Singly diagonally implicit Runge-Kutta methods with an explicit first stage (ESDIRK).

Each sample has its own Jacobian. Every stage takes the same number of Newton iterations, so the
host never waits for a test. What the last one still changed counts as error, and shortens the step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from backsweep.ode._autodiff._implicit_function import differentiable_root
from backsweep.ode._solvers._dense_output import DenseOutput
from backsweep.ode._solvers._interface import (
    AdaptiveSolver,
    AdjointEquation,
    AdjointMethod,
    Interval,
    Method,
    StepResult,
    VectorField,
)
from backsweep.ode._solvers._jacobians import check_size
from backsweep.ode._solvers._runge_kutta import Row, RungeKuttaMethod, Tableau

_ITERATIONS = 4
_NEWTON_WEIGHT = 5  # Newton's last change must be this far below the tolerance.


class Kvaerno5(AdaptiveSolver):
    """Kværnø's L-stable implicit pair of order 5, with an embedded order of 4.

    A step has 7 stages, 6 of them implicit, and a dense output of order 4. Choose it for stiff
    problems whose field has no exact or no second derivatives, as with a surrogate gradient. It
    forms each sample's Jacobian, of at most 4,096 states, and evaluates the field up to 23% of a
    step beyond the step's end.

    Example:
        >>> def stiff(t, u):
        ...     return 1e6 * (t.cos() - u)
        >>> bs.ode.solve(stiff, torch.ones(1), (0, 1), solver=bs.ode.Kvaerno5()).u_final
        tensor([0.5403])

    References:
        Kværnø, Singly diagonally implicit Runge-Kutta methods with an explicit first stage, BIT
        Numerical Mathematics 44, 2004.
    """

    def _method(self, dtype: torch.dtype, device: torch.device) -> Method:
        return Esdirk.of(KVAERNO5, dtype, device)


class Esdirk(RungeKuttaMethod):
    is_a_stable = True

    def check_size(self, batch: int, size: int) -> None:
        check_size("Kvaerno5", batch, size)

    def step(
        self, field: VectorField, interval: Interval, u: Tensor, first: Tensor, end_only: bool
    ) -> StepResult:
        times, t, h = interval.at(self.nodes).unbind(), interval.first, interval.h
        gamma_h = (self.tableau.diagonal * h).to(u.dtype).unsqueeze(1)
        scale, (f, frozen, order, _, mass, _) = gamma_h.detach(), field
        solve, first = (
            field.stage_solver(field.frozen_jacobian(t, u), scale),
            field.slope(t, u, first),
        )
        slope, changes = first.detach(), []

        def residual(value: Tensor, slope: Tensor) -> Tensor:
            return field.unless_instant(value - field.mass_times(slope), scale)

        def stage(number: int, known: Tensor) -> Tensor:
            nonlocal slope
            time, base = times[number], known.detach()
            for _ in range(_ITERATIONS):
                change = solve(residual(frozen(time, torch.addcmul(base, scale, slope)), slope))
                slope = slope + change
            changes.append(change)
            if not order:
                return slope
            jacobian = field.frozen_jacobian(time, torch.addcmul(base, scale, slope))
            root = differentiable_root(
                slope, lambda k: residual(f(time, known + gamma_h * k), k),
                field.stage_solver(jacobian, scale), order,
            )  # fmt: skip
            return root if mass is None else torch.where(scale == 0, first, root)

        result = self.run_stages(h, u, first, stage)
        result = result if mass is None else result._replace(carried=None)
        if order:
            return result
        # The pair is blind to a stiff component between the ends, so test the dense output there.
        dense, near = DenseOutput.spanning(t, h, u, result), 0.3 * h
        powers = enumerate(reversed(self._dense))
        weights = torch.stack([(n + 1) * 0.3**n * row for n, row in powers]).sum(0).to(u.dtype)
        rate = (weights[:, None] * dense.slopes).sum(1)
        defect = residual(frozen(t + near, dense.at_one(self, near)), rate)
        newton = _NEWTON_WEIGHT * torch.stack(changes).abs().amax(0)
        others = scale.abs() * torch.maximum(solve(defect).abs(), newton)
        return result._replace(error=torch.maximum(result.error.abs(), others))

    def adjoint_methods(self) -> Sequence[AdjointMethod]:
        return [self]

    def adjoint_step(self, equation: AdjointEquation, adjoint: Tensor) -> StepResult:
        """The equation is linear, so each stage is one linear solve."""
        gamma = self.tableau.diagonal

        def stage(number: int, known: Tensor) -> Tensor:
            solve = equation.jacobian(number).solver(gamma * equation.h, None)
            equation.vjp(number, value := solve(known.reshape(adjoint.shape), transposed=True))
            return (value.flatten(1) - known) / gamma

        ones, first = torch.ones_like(equation.h[:, 0]), equation.vjp(0, adjoint).flatten(1)
        return self.run_stages(ones, adjoint.flatten(1), first, stage)


# fmt: off
_KVAERNO5: list[Row] = [
    [0.26],
    [0.13, 0.8403332099679081],
    [0.22371961478320504, 0.476755323197997, -0.06470895363112615],
    [0.1664856432324832, 0.1045001884159172, 0.03631482272098715, -0.13090704451073998],
    [0.13855640231268224, 0, -0.04245337201752043, 0.02446657898003141, 0.6194303907248068],
    [0.1365975117764029, 0, -0.05496908796538376, -0.04118626728321046, 0.629933048990164,
     0.06962479448202728],
]
KVAERNO5 = Tableau(
    5,
    _KVAERNO5,
    [*_KVAERNO5[-1], 0.26],
    # Of order 4, and bounded as the stiffness grows.
    dense=[
        [0.9879328764302995, 0, -0.07709909671266942, -0.404433526983002,
         0.06469829362651544, 0.16361971249222423, 0.2652817411466326],
        [-2.0751818443614045, 0, 0.8226350854882348, -0.7719664500568367,
         3.2737868476044367, -0.5461595062615053, -0.7031141324129253],
        [1.7294155239424058, 0, -1.6564642841865527, 2.473858162995843,
         -4.2029587876028, 0.5359639437463793, 1.1201854411047223],
        [-0.5055690442348978, 0, 0.8559592074456035, -1.3386444532392145,
         1.4944066953620114, -0.08379935549507096, -0.4223530498384296],
    ],
    error=[
        high - low
        for high, low in zip([*_KVAERNO5[-1], 0.26], [*_KVAERNO5[-2], 0.26, 0], strict=True)
    ],
    diagonal=0.26,
)
# fmt: on
