"""A user's nested state, and the matrix [B, D] that the solver works on."""

import copy
import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._torch import Nested, is_container

ONE_SYSTEM = " If u0 is one system, with no batch axis, pass batched=False."


class StateLayout:
    """The nesting, shapes, dtype and device of `u0`. A complex number takes two real columns.

    Args:
        is_batched: if not, all of `u0` is the solver's one row.
        samples: the batch of a `u0` that is one row because its samples are coupled.

    Attributes:
        width: the number of a row's columns.
        hides_columns: whether the solver's state may end in more, which `nest` drops.
    """

    hides_columns = False

    def __init__(self, u0: Nested, is_batched: bool = True, samples: int | None = None) -> None:
        if _torch.is_exported():
            raise RuntimeError(
                "A solve cannot be exported or traced, as its steps depend on its input. "
                "Export the field alone."
            )
        _check_nesting(u0, "u0")
        leaves, self._nesting = _torch.tree_leaves(u0), _torch.tree_map(lambda _: 0, u0)
        _check_leaves(leaves, is_batched)
        self.is_batched, self.samples = is_batched, samples
        self.batch = len(leaves[0]) if is_batched else 1
        self.dtype, self.device = leaves[0].dtype.to_real(), leaves[0].device
        self.shapes = [leaf.shape for leaf in leaves]
        self.are_complex = [leaf.is_complex() for leaf in leaves]
        self.sizes = [math.prod(x.shape[is_batched:]) * (1 + x.is_complex()) for x in leaves]
        self.width = sum(self.sizes)
        self._is_tensor = isinstance(u0, Tensor) and not u0.is_complex()
        self._is_matrix = is_batched and self._is_tensor and leaves[0].ndim == 2
        # The general walk, twice in each call of the field, would slow a small solve by 5%.
        self._is_tuple = type(u0) is tuple and all(isinstance(each, Tensor) for each in u0)

    @property
    def hint(self) -> str:
        """A sentence for errors that a missing batch axis may explain."""
        return ONE_SYSTEM if self.is_batched and any(len(x) == 1 for x in self.shapes) else ""

    def signature(self) -> tuple[object, ...]:
        kinds = type(self._nesting), self.dtype, self.device, self.is_batched
        return *kinds, self.hides_columns, *self.shapes, *self.are_complex

    def hiding_columns(self) -> "StateLayout":
        layout = copy.copy(self)
        layout.hides_columns = True
        return layout

    def like_state(self, leaves: list[Tensor]) -> Nested:
        return tuple(leaves) if self._is_tuple else _torch.tree_unflatten(self._nesting, leaves)

    def time(self, t: Tensor) -> Tensor:
        """Turn the solver's times, [B], into what the user's functions get."""
        if self.is_batched:
            return t
        return t[0] if self.samples is None else t.repeat(self.samples)

    def nest(self, flat: Tensor) -> Nested:
        """Turn [..., B, D] into the user's structure."""
        flat = flat[..., : self.width].contiguous() if self.hides_columns else flat
        if self._is_matrix:
            return flat
        if self._is_tensor:
            return flat.reshape((*flat.shape[:-2], *self.shapes[0]))
        leaves = []
        for part, shape, is_complex in zip(
            flat.split(self.sizes, -1), self.shapes, self.are_complex, strict=True
        ):
            # A copy, since autograd forbids changing the results of a split in place.
            own = torch.complex(part[..., ::2], part[..., 1::2]) if is_complex else part.clone()
            leaves.append(own.reshape((*flat.shape[:-2], *shape)))
        return self.like_state(leaves)

    def flatten(self, state: Nested, source: str) -> Tensor:
        """Return `state`, which `source` gave, as [B, D] in the dtype and device of `u0`.

        It is a copy, since a function may return one tensor that it fills at each call.
        """
        if self._is_matrix:
            flat = self._checked(state, 0, source).clone()
        else:
            parts = [
                self._checked(leaf, place, source).reshape(self.batch, self.sizes[place])
                for place, leaf in enumerate(self.leaves(state, source))
            ]
            flat = torch.cat(parts, 1)
        if self.dtype != torch.float64 and _torch.in_dual_level():
            # Torch gives a Python float times a 0-d tensor a tangent in float64. This casts it.
            return flat.to(self.dtype, copy=True)
        return flat

    def broadcast(self, value: Any, name: str) -> Tensor:
        """Return [B, D] from one value for the whole state, or one for each of its tensors."""
        nested = is_container(value) and is_container(self._nesting)
        leaves = self.leaves(value, name) if nested else [value] * len(self.shapes)
        try:
            parts = [
                torch.as_tensor(leaf, dtype=self.dtype, device=self.device).expand(shape)
                for leaf, shape in zip(leaves, self.shapes, strict=True)
            ]
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"{name} must be a number, or broadcast to u0. ({error})") from None
        pairs = zip(parts, self.are_complex, strict=True)
        return torch.cat(
            [x.reshape(self.batch, -1).repeat_interleave(1 + n, 1) for x, n in pairs], 1
        )

    def leaves(self, state: Nested, source: str) -> list[Any]:
        if self._is_tuple and type(state) is tuple and len(state) == len(self.sizes):
            return list(state)
        try:
            return _torch.tree_flatten(self._nesting, state)
        except ValueError as error:
            raise ValueError(f"What {source} gives must be nested as u0 is. ({error})") from None

    def _checked(self, leaf: Any, place: int, source: str) -> Tensor:
        """Return the real numbers of the tensor that stands for leaf number `place`."""
        shape, is_complex = self.shapes[place], self.are_complex[place]
        is_ready = isinstance(leaf, Tensor) and leaf.dtype == self.dtype and leaf.shape == shape
        if is_ready and not is_complex:
            return leaf if leaf.device == self.device else leaf.to(self.device)  # type: ignore[no-any-return]
        if not isinstance(leaf, Tensor):
            remedy = "To make one tensor of several, use torch.stack."
            if isinstance(leaf, int | float):
                remedy = f"For a constant, write torch.full_like(u, {leaf})."
            raise TypeError(
                f"{source} returned a {type(leaf).__name__} where a tensor of shape {list(shape)} "
                f"is needed. It must return its result, nested as u0 is. {remedy}"
            )
        if leaf.is_complex() and not is_complex:
            raise TypeError(
                f"{source} returned a complex tensor for a real state. Make that state complex, "
                f"as by u0.to({self.dtype.to_complex()}), or return the real part."
            )
        if leaf.shape != shape:
            advice = (
                " t, and any per-sample value, has the batch first: to combine one of shape [B] "
                "with a state [B, D], write t[:, None]."
            )
            raise ValueError(
                f"{source} returned shape {list(leaf.shape)} for a state of shape {list(shape)}. "
                f"They must be equal.{advice * self.is_batched}{self.hint}"
            )
        if is_complex:
            leaf = leaf.to(self.device, self.dtype.to_complex())
            return torch.stack([leaf.real, leaf.imag], -1)
        return leaf.to(self.device, self.dtype)


def _check_nesting(node: Any, path: str) -> None:
    if isinstance(node, Tensor):
        return
    if not is_container(node) or (path == "u0" and not _torch.tree_leaves(node)):
        raise TypeError(
            f"u0 must be a tensor, or a tuple, list, dict or dataclass of tensors, but {path} is "
            f"{node!r:.40}. For a list of numbers, pass torch.tensor(u0). Let f capture a constant."
        )
    children = dict(_torch.named_children(node) or ())
    if dataclasses.is_dataclass(node):  # A derived value would be integrated, or be missing.
        given = {f".{each.name}" for each in dataclasses.fields(node) if each.init}
        for name in {*children, *(f".{each}" for each in getattr(node, "__dict__", ()))} - given:
            raise TypeError(f"{path}{name} is derived, but a state is not. Make it a property.")
    for name, child in children.items():
        _check_nesting(child, path + name)


def _check_leaves(leaves: list[Any], is_batched: bool) -> None:
    shapes = [list(leaf.shape) for leaf in leaves]
    if is_batched and (not all(shapes) or len({shape[0] for shape in shapes}) > 1):
        raise ValueError(
            f"Every tensor in u0 needs the same batch as its first axis, but the shapes are "
            f"{shapes}. For a batch of one, pass u0[None].{ONE_SYSTEM}"
        )
    if not any(leaf.numel() for leaf in leaves):
        raise ValueError(f"u0 is empty: its shapes are {shapes}. There is nothing to solve.")
    kinds = {(leaf.dtype.to_real(), leaf.device) for leaf in leaves}
    if len(kinds) > 1 or leaves[0].dtype.to_real() not in (torch.float32, torch.float64):
        found = ", ".join(sorted({f"{leaf.dtype} on {leaf.device}" for leaf in leaves}))
        raise TypeError(
            "u0 must be all float32 or all float64, real or complex, on one device, but has "
            f"{found}. Convert it, as with .float(). For 16-bit speed, use torch.autocast."
        )
