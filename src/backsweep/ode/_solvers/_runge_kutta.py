"""What Runge-Kutta methods share: a Butcher tableau, and the sums over its stages.

Sums run over each stage's difference from the first, so that a constant field is exact and float32
loses less to the large coefficients. No matrix product is used: autocast and TF32 cannot reach it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.ode._solvers._interface import Method, StepResult

Row: TypeAlias = Sequence[float]
_Stage: TypeAlias = Callable[[int, Tensor], Tensor]  # its number and known state, to its slope


@dataclass(frozen=True, eq=False)
class Tableau:
    """A method whose first stage is the slope at the start of the step."""

    order: int  # as in `Method`
    a: Sequence[Row]  # below the diagonal, from the second stage on
    b: Row
    dense: Sequence[Row]  # the stages' weights at θ, as the coefficients of θ, θ², ...
    error: Row | None = None  # b less the embedded method's weights
    diagonal: float = 0.0
    added: int = 0  # how many of the last stages only the dense output needs

    @functools.cached_property
    def without_added(self) -> "Tableau":
        count = len(self.b) - self.added
        a, b, error = self.a[: count - 1], self.b[:count], self.error and self.error[:count]
        return Tableau(self.order, a, b, [b], error, self.diagonal) if self.added else self


class RungeKuttaMethod(Method):
    """A tableau of s stages, as tensors. It is an `AdjointMethod` too, given an `adjoint_step`."""

    def __init__(self, tableau: Tableau, dtype: torch.dtype, device: torch.device) -> None:
        self.tableau, self.order, self.is_adaptive = tableau, tableau.order, bool(tableau.error)
        self.quadrature: tuple[Row, Row] = tableau.b, tableau.error or [0.0]
        stages, self.dense_order = len(tableau.b), len(tableau.dense)
        rows = [[*row, *[0.0] * (stages - len(row))] for row in (*tableau.a, *self.quadrature)]
        # The stage, if any, that is the slope at the end. The end needs none from there on.
        self.end_stage = next((n for n, row in enumerate(rows[:-2], 1) if row == rows[-2]), None)

        shares = [[sum(row), *row[1:]] for row in rows]
        # A sum that rounds past 1 would evaluate the field beyond a stop.
        sums = (row[0] + tableau.diagonal for row in shares[:-2])
        nodes = [0.0, *(1.0 if abs(node - 1) < 1e-12 else node for node in sums)]
        shares[-2][0], shares[-1][0] = 1.0, 0.0  # exactly, as are the first slope's dense weights
        dense = [[float(power == 0), *row[1:]] for power, row in enumerate(tableau.dense)]
        with torch.inference_mode(False), _torch.outside_func_transforms():
            precise = functools.partial(torch.tensor, dtype=torch.float64, device=device)
            # [s, s + 1, 1, 1]: each slope's share in the later stages, the end and the error
            self._columns = precise(shares).T.to(dtype).contiguous()[..., None, None]
            self._dense = [*map(precise, dense[::-1])]  # from the highest power down
            self.nodes = precise(nodes)[:, None]
        self.fractions: Sequence[float] = nodes

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.tableau})"

    @classmethod
    @functools.lru_cache(128)
    def of(cls, tableau: Tableau, dtype: torch.dtype, device: torch.device) -> Self:
        return cls(tableau, dtype, device)

    def with_tableau(self, tableau: Tableau) -> Self:
        return self.of(tableau, self._columns.dtype, self._columns.device)

    def extension(self, theta: Tensor) -> Tensor:
        weights = self._dense[0]
        for coefficients in self._dense[1:]:
            weights = torch.addcmul(coefficients, weights, theta)
        return weights

    def run_stages(
        self, h: Tensor, u: Tensor, first: Tensor, stage: _Stage, end_only: bool = False
    ) -> StepResult:
        """Step `u` [B, D] by `h` [B]."""
        first_column, *later = (self._columns * h.to(u.dtype).unsqueeze(1)).unbind()
        sums, slopes, end, carried = first_column * first, [first], None, None
        for number, column in enumerate(later, 1):
            state = u + sums[number - 1]
            if number == self.end_stage:
                end = state
                if end_only:
                    break
            slope = stage(number, state)
            carried = slope if number == self.end_stage else carried
            slopes.append(slope - first)
            sums = torch.addcmul(sums, column, slopes[-1])
        return StepResult(u + sums[-2] if end is None else end, sums[-1], slopes, carried)
