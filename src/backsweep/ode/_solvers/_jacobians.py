"""The field's Jacobian `J` at one point of each row, and the linear systems of implicit methods."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from backsweep.ode._solvers._mass_matrix import MassMatrix

LARGEST_STATE = 4096  # numbers in a sample
_LARGEST_JACOBIANS = 2**30  # numbers in all


class LinearSolve(Protocol):
    def __call__(self, b: Tensor, transposed: bool = False) -> Tensor:
        """Return the solution for `b`, [B, D]. It is not finite if the matrix is singular."""


class Jacobian(Protocol):
    """An entry that is not finite, as that of `sqrt` at zero, counts as zero."""

    @property
    def by_time(self) -> Tensor:
        """`∂f/∂t`, [B, D]."""

    def times(self, x: Tensor) -> Tensor:
        """Return `J x`."""

    def solver(self, scale: Tensor, mass: MassMatrix | None) -> LinearSolve:
        """Factorise `M - scale J`, where `scale` is [B, 1] or [B or 1, D]."""


def check_size(name: str, batch: int, size: int) -> None:
    if size > LARGEST_STATE or batch * size**2 > _LARGEST_JACOBIANS:
        raise ValueError(
            f"{name}() forms Jacobians: at most {LARGEST_STATE} states for a sample, and "
            f"{_LARGEST_JACOBIANS:,} entries in all. u0 has {batch} samples of {size}. Split the "
            "batch, or use an explicit solver."
        )


class DenseJacobian:
    """`entries` is [B, D, D], or [B, D, 1 + D] with the derivative in time first."""

    def __init__(self, entries: Tensor) -> None:
        entries = entries.nan_to_num(0, 0, 0)
        self.by_time, self._matrix = entries[..., 0], entries[..., -entries.shape[1] :]

    def times(self, x: Tensor) -> Tensor:
        return (self._matrix * x.unsqueeze(1)).sum(2)

    def solver(self, scale: Tensor, mass: MassMatrix | None) -> LinearSolve:
        matrix = self._matrix
        left = torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device)
        left = left if mass is None else mass.dense()
        factors, pivots, _ = torch.linalg.lu_factor_ex(left - scale.unsqueeze(-1) * matrix)

        def solve(b: Tensor, transposed: bool = False) -> Tensor:
            columns = b.reshape(*b.shape[:2], -1)  # A batch of cotangents has one more axis.
            return torch.linalg.lu_solve(factors, pivots, columns, adjoint=transposed).view_as(b)  # type: ignore[no-any-return]

        return solve


class TangentJacobian(NamedTuple):
    """That of a state and its tangents, side by side. It is block triangular.

    Attributes:
        blocks: the Jacobian of each block's slope in the state. The bits of a block's number say
            along which directions it is a derivative. Newton's method can do with the first alone.
        is_transposed: whether the tangents have the first one's transpose.
    """

    blocks: Sequence[Jacobian]
    width: int  # in blocks
    is_transposed: bool = False

    @property
    def by_time(self) -> Tensor:
        return torch.cat([each.by_time for each in self.blocks], 1)

    def times(self, x: Tensor) -> Tensor:
        parts = x.chunk(self.width, 1)
        sums = (self._terms(row, parts[: row + 1]) for row in range(self.width))
        return torch.cat([sum(rest, first) for first, *rest in sums], 1)

    def _terms(self, row: int, parts: Sequence[Tensor]) -> list[Tensor]:
        """Return the products of one row of blocks with the first `parts` of a vector."""
        columns = (n for n in range(len(parts)) if n & row == n and row - n < len(self.blocks))
        return [self.blocks[row - n].times(parts[n]) for n in columns]

    def solver(self, scale: Tensor, mass: MassMatrix | None) -> LinearSolve:
        solve_one = self.blocks[0].solver(scale, mass)

        def solve(b: Tensor, transposed: bool = False) -> Tensor:
            found: list[Tensor] = []
            for row, part in enumerate(b.chunk(self.width, 1)):
                for term in self._terms(row, found):
                    part = torch.addcmul(part, scale, term)
                found.append(solve_one(part, self.is_transposed and row > 0))
            return torch.cat(found, 1)

        return solve
