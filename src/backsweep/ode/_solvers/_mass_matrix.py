"""The constant matrix of `M u' = f`, brought to a form in which each algebraic row is zero."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backsweep import _torch
from backsweep.ode._arguments import as_tensor
from backsweep.ode._autodiff._higher_orders import is_varied
from backsweep.ode._host_sync import is_mapped

_Array = NDArray[np.float64]


class MassMatrix(NamedTuple):
    """Row `i` has `values[:, i]` in `columns[i]`. Short rows are padded with zeros."""

    columns: Tensor  # [D, k]
    values: Tensor  # [1, D, k]
    is_algebraic: Tensor  # [1, D]
    free: Tensor  # [1, D]: a change of the state that leaves `M u` as it is
    is_singular: bool
    combination: Tensor | None = None  # [D, D] in float64: the equations are `f @ combination`

    def times(self, x: Tensor) -> Tensor:
        """Multiply a state, and each tangent beside it."""
        blocks = x.unflatten(1, (-1, len(self.columns)))
        terms: Tensor = blocks.index_select(2, self.columns.flatten()).unflatten(
            2, self.columns.shape
        )
        return (terms * self.values.unsqueeze(1)).sum(3).flatten(1)

    def algebraic(self, x: Tensor) -> Tensor:
        """Return `is_algebraic`, as wide as a state and its tangents `x`."""
        return self.is_algebraic.repeat(1, x.shape[1] // len(self.columns))

    def dense(self) -> Tensor:
        size = len(self.columns)
        return self.values.new_zeros(size, size).scatter_add(1, self.columns, self.values[0])

    def equations(self, f: Tensor) -> Tensor:
        """In float64, which neither autocast nor TF32 would round."""
        return f if self.combination is None else (f.double() @ self.combination).to(f.dtype)


def read_mass_matrix(
    given: Any, size: int, is_complex: bool, dtype: torch.dtype, device: torch.device, hint: str
) -> MassMatrix:
    """`size` counts real numbers. `hint` is added to the error for a wrong shape."""
    if callable(given):
        raise TypeError(
            "mass_matrix must be a constant matrix, but is a function. For one that varies, solve "
            "for du/dt in f, or make du/dt an algebraic state."
        )
    matrix = as_tensor(given, "mass_matrix")
    count, kind = size // (1 + is_complex), "" if is_complex else "real and "
    if matrix.shape != (count, count) or matrix.is_complex() > is_complex:
        raise ValueError(
            f"mass_matrix must be {kind}[{count}, {count}], as a sample has {count} states, but is "
            f"{matrix.dtype} of shape {list(matrix.shape)}. For a diagonal, pass torch.diag(m). "
            f"The samples share it: divide an equation in f by any factor of a sample's own.{hint}"
        )
    if is_varied(matrix) or is_mapped(matrix):
        raise ValueError(
            "mass_matrix is a constant, so it can neither be differentiated nor mapped. Detach "
            "it. To fit a mass or a capacitance, divide its equation by it in f."
        )
    with _torch.outside_func_transforms():
        plain = (
            _torch.untransformed(matrix).to_dense().to("cpu", torch.complex128).numpy(force=True)
        )
    real, imaginary = plain.real, plain.imag
    if is_complex:
        real = np.kron(real, np.eye(2)) + np.kron(imaginary, [[0, -1], [1, 0]])
    precision = matrix.dtype.to_real()
    eps = torch.finfo(precision if precision.is_floating_point else torch.float64).eps
    return _reduced(real.tobytes(), size, eps, dtype, device)


@functools.lru_cache(4)
def _reduced(
    content: bytes, size: int, eps: float, dtype: torch.dtype, device: torch.device
) -> MassMatrix:
    matrix = np.frombuffer(content).reshape(size, size)
    if not np.isfinite(matrix).all():
        raise ValueError("mass_matrix has entries that are NaN or infinite. All must be finite.")
    is_algebraic, combination = np.count_nonzero(matrix, 1) == 0, None
    rows, weights, free = _dependencies(matrix, eps)
    if len(rows):
        is_algebraic[rows], combination = True, np.eye(size)
        combination[:, rows] = weights
    matrix = np.where(is_algebraic[:, None], 0, matrix)
    width = max(1, int(np.count_nonzero(matrix, 1).max()))
    columns = np.argsort(matrix == 0, 1, kind="stable")[:, :width]
    values = np.take_along_axis(matrix, columns, 1)
    columns = np.where(values == 0, np.arange(size)[:, None], columns)
    with torch.inference_mode(False), _torch.outside_func_transforms():
        make = functools.partial(torch.tensor, device=device)
        return MassMatrix(
            make(columns), make(values[None], dtype=dtype), make(is_algebraic[None]),
            make(free[None], dtype=dtype), bool(is_algebraic.any()),
            None if combination is None else make(combination),
        )  # fmt: skip


def _dependencies(matrix: _Array, eps: float) -> tuple[NDArray[np.int64], _Array, _Array]:
    """Return the rows that depend on others without being zero, the sums of rows [D, n] that
    vanish in their place, and a vector of the null space."""
    size, rows, columns = len(matrix), np.flatnonzero(matrix.any(1)), matrix.any(0)
    free, none = (~columns).astype(float), np.zeros(0, np.int64)
    if np.count_nonzero(matrix) == len(rows) == columns.sum():  # diagonal, but for its order
        return none, np.zeros((size, 0)), free
    # Units must not decide the rank: a capacitance may be 1e-12 beside a mass of 1.
    part = matrix[rows][:, columns]
    part = part / (of_rows := np.abs(part).max(1, keepdims=True))
    part = part / (of_columns := np.abs(part).max(0))
    left, singular, right = np.linalg.svd(part)
    rank = int((singular > 8 * eps * singular[0]).sum())
    if eps > 1e-10 and singular[rank:].max(initial=0) > eps * singular[0]:
        raise ValueError(
            "mass_matrix is singular to within a few roundings of its dtype, so it may or may not "
            "be meant as singular. Build it in float64."
        )
    if len(null := right[rank:]):
        vector = np.cos(np.arange(len(null))) @ null / of_columns
        free[columns] = vector / np.abs(vector).max()

    sums, pivots = left[:, rank:], []
    for n in range(sums.shape[1]):  # Gauss-Jordan elimination makes each sum as short as it can be.
        pivots.append(pivot := int(np.abs(sums[:, n]).argmax()))
        own = sums[:, n] / sums[pivot, n]
        sums -= np.outer(own, sums[pivot])
        sums[:, n] = own
    weights = np.zeros((size, len(pivots)))
    weights[rows] = np.where(np.abs(sums) > 64 * eps, sums, 0) / of_rows * of_rows[pivots, 0]
    return rows[pivots], weights, free
