"""The norms of a step's error, for either pass."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep.ode._odeint._state import UserState
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._problem._tolerance import Tolerance

_Norm = Callable[[Any], Any]


class _UserTolerance(Tolerance):
    """Measures the state, and any tangent that also chooses steps, by `options['norm']`."""

    measure: Callable[[Tensor], Tensor]

    def _replace(self, **changes: Any) -> "_UserTolerance":
        changed = super()._replace(**changes)
        changed.measure = self.measure
        return changed

    def norm(self, scaled: Tensor) -> Tensor:
        rows = scaled.reshape(-1, 1, scaled.shape[-1]).unbind()
        return torch.stack([self.measure(each) for each in rows]).reshape(scaled.shape[:-1])


def with_norm(
    tolerance: Tolerance, norm: _Norm | None, state: UserState, layout: StateLayout
) -> Tolerance:
    if norm is not None:
        own = _UserTolerance(*tolerance)
        own.measure = lambda row: _apply(norm, state.packed(layout.nest(row)), row, "options")
        return own
    if not any(layout.are_complex):
        return tolerance
    # As there, the mean is over the complex numbers, and not over twice as many real ones.
    share = layout.broadcast(tuple(math.sqrt(0.5) ** n for n in layout.are_complex), "rtol")
    return tolerance._replace(rtol=share * tolerance.rtol, atol=share * tolerance.atol)


def adjoint_norm(norm: _Norm, layout: StateLayout) -> Callable[[Tensor, Sequence[Tensor]], Tensor]:
    """Call `norm` on torchdiffeq's `(t, *y, *adjoint, *parameters)`.

    The backward pass integrates neither the time's cotangent nor the state, so they have no error.
    """

    def measure(row: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        adjoint = layout.nest(row)
        errors = row.new_zeros(()), *map(torch.zeros_like, adjoint), *adjoint, *parameters
        return _apply(norm, errors, row, "adjoint_options")

    return measure


def _apply(norm: _Norm, errors: Any, row: Tensor, label: str) -> Tensor:
    """Return the norm, 0-d in float64. It is NaN if `row` is not finite, even where it is blind."""
    value = norm(errors)
    if isinstance(value, float | int):
        value = row.new_full((), value, dtype=torch.float64)
    if not (isinstance(value, Tensor) and value.numel() == 1):
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ValueError(
            f"{label}['norm'] must return one number for the whole state, such as x.abs().max(), "
            f"but gave {found:.60}."
        )
    return value.detach().abs().reshape(()).to(row.device, torch.float64) + (0 * row).sum()
