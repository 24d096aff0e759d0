"""A kernel's Jacobians: the traced field's own entries, and sparse factors."""

import numpy as np
import torch
from torch import Tensor

from backsweep.compiler import Pattern, SparseFactors, sparse_product, take
from backsweep.ode._solvers._jacobians import LinearSolve
from backsweep.ode._solvers._mass_matrix import MassMatrix


class SparseJacobian:
    """`values` are those of `compiler.jacobian_of`, in the user's time. `direction` is ±1."""

    def __init__(self, pattern: Pattern, direction: Tensor, values: Tensor) -> None:
        values, self._pattern = values.nan_to_num(0, 0, 0), pattern
        self.by_time = values[:, : pattern.size]
        self._entries = values[:, pattern.size :] * direction.to(values.dtype).unsqueeze(1)

    def times(self, x: Tensor) -> Tensor:
        return sparse_product(self._pattern, self._entries, x)

    def solver(self, scale: Tensor, mass: MassMatrix | None) -> LinearSolve:
        pattern, rows = self._pattern, np.arange(self._pattern.size)[:, None]
        columns = rows if mass is None else mass.columns.numpy()
        values = self._entries.new_ones(1, len(rows)) if mass is None else mass.values.flatten(1)
        places = torch.from_numpy(pattern.places(rows, columns).flatten())
        scale = scale if scale.shape[1] == 1 else take(scale, pattern.rows)
        return SparseFactors(pattern, (-scale * self._entries).index_add(1, places, values)).solve
