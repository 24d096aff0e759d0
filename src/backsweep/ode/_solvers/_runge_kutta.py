"""One Runge-Kutta step for a batch with its own step sizes, and the polynomial that spans it.

Sums run over each stage's difference from the first, so that a constant field is exact and float32
loses less to the large coefficients. No matrix product is used: autocast and TF32 cannot reach it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.ode._problem._system import RowFunction
from backsweep.ode._solvers._tableaus import Tableau


class Method(NamedTuple):
    """A tableau of s stages, as tensors."""

    tableau: Tableau
    columns: Tensor  # [s, s + 1, 1, 1]: each slope's share in the later stages, the end, the error
    nodes: Tensor  # [s, 1], float64
    dense: Sequence[Tensor]  # each [s], float64, from the highest power down


@functools.cache
def method_for(tableau: Tableau, dtype: torch.dtype, device: torch.device) -> Method:
    stages = len(tableau.b)
    rows = [*tableau.a, tableau.b, tableau.error or [0.0]]
    shares = [[sum(row), *row[1:], *[0.0] * (stages - len(row))] for row in rows]
    shares[-2][0], shares[-1][0] = 1.0, 0.0  # exactly, as are the first slope's dense weights
    dense = [[float(power == 0), *row[1:]] for power, row in enumerate(tableau.dense)]
    with torch.inference_mode(False), _torch.outside_func_transforms():
        precise = functools.partial(torch.tensor, dtype=torch.float64, device=device)
        columns = precise(shares).T.to(dtype).contiguous()[..., None, None]
        return Method(
            tableau, columns, precise(tableau.nodes)[:, None], [*map(precise, dense[::-1])]
        )


class StepResult(NamedTuple):
    end: Tensor
    error: Tensor
    slopes: list[Tensor]  # the first stage, and then each one's difference from it
    last: Tensor  # the last stage


def run_stages(
    method: Method,
    h: Tensor,
    u: Tensor,
    first: Tensor,
    stage: Callable[[int, Tensor], Tensor],
    end_only: bool = False,
) -> StepResult:
    """Step `u` [B, D] by `h` [B].

    Args:
        stage: gives the slope of a stage, from its number and the explicit part of its state.
        end_only: leave out a last stage that the end does not need.
    """
    first_column, *later = (method.columns * h.to(u.dtype).unsqueeze(1)).unbind()
    sums, slopes, last = first_column * first, [first], first
    ends_on_last_stage = method.tableau.ends_on_last_stage
    for number, column in enumerate(later, 1):
        state = u + sums[number - 1]
        if end_only and ends_on_last_stage and number == len(later):
            break
        last = stage(number, state)
        slopes.append(last - first)
        sums = torch.addcmul(sums, column, slopes[-1])
    return StepResult(state if ends_on_last_stage else u + sums[-2], sums[-1], slopes, last)


class Interval(NamedTuple):
    """A step of each row. The field's times may lie just inside it, in case the field jumps."""

    h: Tensor
    first: Tensor
    last: Tensor

    def stage_times(self, method: Method) -> Tensor:
        """Return [s, B]. A stage at either end has exactly that time."""
        return torch.lerp(self.first, self.last, method.nodes)


def explicit_step(
    method: Method,
    field: RowFunction,
    interval: Interval,
    u: Tensor,
    first: Tensor,
    end_only: bool = False,
) -> StepResult:
    times = interval.stage_times(method).unbind()
    return run_stages(
        method, interval.h, u, first, lambda i, state: field(times[i], state), end_only
    )


class DenseOutput(NamedTuple):
    """The solution over one step of each row."""

    t: Tensor  # [B]
    h: Tensor  # [B]
    u: Tensor  # [B, D]
    slopes: Tensor  # [B, s, D]

    @classmethod
    def spanning(cls, t: Tensor, h: Tensor, u: Tensor, stages: StepResult) -> "DenseOutput":
        return cls(t, h, u, torch.stack(stages.slopes, 1))

    def at(self, method: Method, offsets: Tensor) -> Tensor:
        """Return the states at `t + offsets`: [B, n, D] for offsets [B, n]."""
        return interpolate(method, self.h[:, None], self.u[:, None], self.slopes[:, None], offsets)

    def along(self, method: Method, offsets: Tensor) -> Iterator[Tensor]:
        """`at`, for one column of `offsets` after another."""
        weights = dense_weights(method, self.h.unsqueeze(1), offsets).to(self.u.dtype)
        return (_weighted(self.u, self.slopes, each) for each in weights.unbind(1))

    def at_one(self, method: Method, offset: Tensor) -> Tensor:
        return interpolate(method, self.h, self.u, self.slopes, offset)


def dense_weights(method: Method, h: Tensor, offset: Tensor) -> Tensor:
    """Return the weights of a piece's slopes at `offset`, [..., s], in float64.

    Far outside the piece, as in any of length zero, they follow its tangent.
    """
    theta = (offset / torch.where(offset.abs() < 1.5 * h.abs(), h, torch.inf)).unsqueeze(-1)
    weights = method.dense[0]
    for coefficients in method.dense[1:]:
        weights = torch.addcmul(coefficients, weights, theta)
    return weights * offset.unsqueeze(-1)


def interpolate(method: Method, h: Tensor, u: Tensor, slopes: Tensor, offset: Tensor) -> Tensor:
    """Evaluate pieces, [..., D]."""
    return _weighted(u, slopes, dense_weights(method, h, offset).to(u.dtype))


def _weighted(u: Tensor, slopes: Tensor, weights: Tensor) -> Tensor:
    return u + (weights.unsqueeze(-1) * slopes).sum(-2)
