"""The solution between the ends of a step, from a method's continuous extension."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._autodiff._row_derivatives import row_gradients
from backsweep.ode._solvers._interface import Method, StepResult


class DenseOutput(NamedTuple):
    """The solution over one step of each row."""

    t: Tensor  # [B]
    h: Tensor  # [B]
    u: Tensor  # [B, D]
    slopes: Tensor  # [B, s, D]

    @classmethod
    def spanning(cls, t: Tensor, h: Tensor, u: Tensor, step: StepResult) -> "DenseOutput":
        return cls(t, h, u, torch.stack(step.slopes, 1))

    def at(self, method: Method, offsets: Tensor) -> Tensor:
        """Return the states at `t + offsets`: [B, n, D] for offsets [B, n]."""
        return interpolate(method, self.h[:, None], self.u[:, None], self.slopes[:, None], offsets)

    def slopes_at(self, method: Method, offsets: Tensor) -> Tensor:
        """Return the derivative of `at` in its offsets, as a constant."""
        h, slopes = self.h.detach()[:, None, None], self.slopes.detach()
        # With a copy of the offset for each weight, one backward pass gives them all.
        copies = offsets.unsqueeze(2) + torch.zeros_like(h).expand(-1, -1, slopes.shape[1])
        _, weights = row_gradients(lambda x: dense_weights(method, h, x).diagonal(0, 2, 3), copies)
        return (weights.to(slopes.dtype).unsqueeze(-1) * slopes.unsqueeze(1)).sum(-2)

    def along(self, method: Method, offsets: Tensor) -> Iterator[Tensor]:
        """`at`, for one column of `offsets` after another."""
        weights = dense_weights(method, self.h.unsqueeze(1), offsets).to(self.u.dtype)
        return (_weighted(self.u, self.slopes, each) for each in weights.unbind(1))

    def at_one(self, method: Method, offset: Tensor) -> Tensor:
        return interpolate(method, self.h, self.u, self.slopes, offset)

    def point(self, method: Method, offset: Tensor) -> tuple[Tensor, Tensor]:
        """Return the time and the state at `offset`, [B]."""
        return self.t + offset, self.at_one(method, offset)


def dense_weights(method: Method, h: Tensor, offset: Tensor) -> Tensor:
    """Return the weights of a step's slopes at `offset`, [..., s], in float64.

    Far outside the step, as in any of length zero, they follow its tangent.
    """
    theta = (offset / torch.where(offset.abs() < 1.5 * h.abs(), h, torch.inf)).unsqueeze(-1)
    return method.extension(theta) * offset.unsqueeze(-1)


def interpolate(method: Method, h: Tensor, u: Tensor, slopes: Tensor, offset: Tensor) -> Tensor:
    """Evaluate dense outputs with any leading axes, [..., D]."""
    return _weighted(u, slopes, dense_weights(method, h, offset).to(u.dtype))


def _weighted(u: Tensor, slopes: Tensor, weights: Tensor) -> Tensor:
    return u + (weights.unsqueeze(-1) * slopes).sum(-2)
