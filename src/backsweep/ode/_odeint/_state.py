"""The state as the user's functions see it, and the tuple of tensors that is solved for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep.ode._host_sync import largest
from backsweep.ode._problem._layout import StateLayout


class UserState:
    """The form of `y0`. A 16-bit state is summed in float32.

    Attributes:
        parts: the tensors of `y0`.
        time_dtype: to which `func`'s time is narrowed, if it is.
    """

    def __init__(self, y0: Any, t: Tensor) -> None:
        self.is_tuple = isinstance(y0, tuple | list)
        self.parts: tuple[Tensor, ...] = tuple(y0) if self.is_tuple else (y0,)
        _check(self.parts)
        self._dtype = self.parts[0].dtype
        self._is_narrow = self._dtype.itemsize < 4
        self.time_dtype = None
        # Far from zero, 16 bits would not resolve the span.
        if self._is_narrow and not largest((t[0].abs() > 4 * (t[-1] - t[0]).abs())[None])[0]:
            self.time_dtype = self._dtype

    def widened(self, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(each.float() if self._is_narrow else each for each in parts)

    def narrowed(self, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(each.to(self._dtype) if self._is_narrow else each for each in parts)

    def packed(self, parts: Sequence[Tensor]) -> Any:
        """Return a tuple if `y0` is one, and else the one tensor."""
        return tuple(parts) if self.is_tuple else parts[0]

    def of(self, layout: StateLayout, u: Tensor) -> Any:
        """Turn the solver's [..., 1, D] into the form of `y0`."""
        return self.packed(self.narrowed(layout.nest(u)))

    def tolerances(self, rtol: Any, atol: Any) -> dict[str, tuple[Any, ...]]:
        """Return one of each for each tensor, no finer than 16-bit slopes allow."""
        found, eps = {}, torch.finfo(self._dtype).eps
        for name, given, least in ("rtol", rtol, eps / 4), ("atol", atol, eps**2):
            is_listed = self.is_tuple and isinstance(given, list | tuple)
            found[name] = tuple(given) if is_listed else (given,) * len(self.parts)
            if self._is_narrow:
                found[name] = tuple(torch.as_tensor(each).clamp(min=least) for each in found[name])
        return found

    def call(self, function: Callable[[Tensor, Any], Any], t: Tensor, y: Sequence[Tensor]) -> Any:
        if self._is_narrow:
            t, y = t.to(self.time_dtype or t.dtype), self.narrowed(y)
        return function(t, y if self.is_tuple else y[0])

    def slopes(
        self, func: Callable[[Tensor, Any], Any], t: Tensor, y: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Return what `func` gives, in the shapes of `y`."""
        result = self.call(func, t, y)
        if not self.is_tuple:
            return (self._shaped(result, y[0], "y0"),)
        if not (isinstance(result, tuple | list | Tensor) and len(result) == len(y)):
            raise ValueError(f"func must return a tuple of {len(y)} tensors, as y0 is.")
        return tuple(self._shaped(each, y[n], f"y0[{n}]") for n, each in enumerate(result))

    def _shaped(self, slope: Any, y: Tensor, name: str) -> Tensor:
        if isinstance(slope, float | int) or (isinstance(slope, complex) and y.is_complex()):
            return torch.full_like(y, slope)
        if not isinstance(slope, Tensor):
            found = f"a {type(slope).__name__}"
        elif slope.is_complex() and not y.is_complex():
            raise ValueError(
                f"func gave {slope.dtype} for {name}, which is real. Make {name} complex, or "
                "return the real part."
            )
        elif slope.shape == y.shape:
            return slope
        elif slope.numel() == y.numel() and (
            self.is_tuple or slope.squeeze().shape == y.squeeze().shape
        ):
            return slope.reshape(y.shape)
        else:
            pairs = zip(slope.shape[::-1], y.shape[::-1], strict=False)
            if slope.ndim <= y.ndim and all(size in (1, full) for size, full in pairs):
                return slope.expand(y.shape)
            found = f"{slope.dtype} of shape {list(slope.shape)}"
        raise ValueError(
            f"func must return a tensor that broadcasts to {name}'s shape, {list(y.shape)}, but "
            f"gave {found}."
        )


def _check(parts: Sequence[Any]) -> None:
    if not (parts and all(isinstance(each, Tensor) for each in parts)):
        raise TypeError("y0 must be a tensor, or a tuple of tensors.")
    is_inexact = all(x.is_floating_point() or (x.is_complex() and x.itemsize > 4) for x in parts)
    if not is_inexact or len({(each.dtype.to_real(), each.device) for each in parts}) > 1:
        kinds = sorted({f"{each.dtype} on {each.device}" for each in parts})
        raise TypeError(
            "y0 must be floating-point, complex64 or complex128, with one precision and one "
            f"device, but has {', '.join(kinds)}. Convert it, as with .float()."
        )
