"""A user's nested state, and the matrix [B, D] that the solver works on."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._torch import Nested, is_container

ONE_SYSTEM = " If u0 is one system, with no batch axis, pass batched=False."


class StateLayout:
    """The nesting, shapes, dtype and device of `u0`.

    Args:
        is_batched: if not, all of `u0` is the solver's one row.
        samples: the batch of a `u0` that is one row because its samples are coupled.
    """

    def __init__(self, u0: Nested, is_batched: bool = True, samples: int | None = None) -> None:
        if _torch.is_exported():
            raise RuntimeError(
                "A solve cannot be exported or traced, as its steps depend on its input. "
                "Export the field alone."
            )
        _check_nesting(u0, "u0")
        leaves, self._nesting = _torch.tree_leaves(u0), _torch.tree_map(lambda _: 0, u0)
        _check_leaves(leaves, is_batched)
        self.is_batched, self._samples = is_batched, samples
        self.batch = len(leaves[0]) if is_batched else 1
        self.dtype, self.device = leaves[0].dtype, leaves[0].device
        self._shapes = [leaf.shape for leaf in leaves]
        self.sizes = [math.prod(shape[is_batched:]) for shape in self._shapes]
        self._is_tensor = isinstance(u0, Tensor)
        self._is_matrix = is_batched and self._is_tensor and leaves[0].ndim == 2
        # The general walk, twice in each call of the field, would slow a small solve by 5%.
        self._is_tuple = type(u0) is tuple and all(isinstance(each, Tensor) for each in u0)

    @property
    def hint(self) -> str:
        """A sentence for errors that a missing batch axis may explain."""
        return ONE_SYSTEM if self.is_batched and any(len(x) == 1 for x in self._shapes) else ""

    def signature(self) -> tuple[object, ...]:
        return type(self._nesting), tuple(self._shapes), self.dtype, self.device, self.is_batched

    def time(self, t: Tensor) -> Tensor:
        """Turn the solver's times, [B], into what the user's functions get."""
        if self.is_batched:
            return t
        return t[0] if self._samples is None else t.repeat(self._samples)

    def nest(self, flat: Tensor) -> Nested:
        """Turn [..., B, D] into the user's structure."""
        if self._is_matrix:
            return flat
        if self._is_tensor:
            return flat.reshape((*flat.shape[:-2], *self._shapes[0]))
        parts = zip(flat.split(self.sizes, -1), self._shapes, strict=True)
        # Copies, since autograd forbids changing the results of a split in place.
        leaves = [part.reshape((*flat.shape[:-2], *shape)).clone() for part, shape in parts]
        return tuple(leaves) if self._is_tuple else _torch.tree_unflatten(self._nesting, leaves)

    def flatten(self, state: Nested, source: str) -> Tensor:
        """Return `state`, which `source` gave, as [B, D] in the dtype and device of `u0`.

        It is a copy, since a function may return one tensor that it fills at each call.
        """
        if self._is_matrix:
            flat = self._checked(state, self._shapes[0], source).clone()
        else:
            pairs = zip(self._leaves(state, source), self._shapes, self.sizes, strict=True)
            parts = [
                self._checked(leaf, shape, source).reshape(self.batch, size)
                for leaf, shape, size in pairs
            ]
            flat = torch.cat(parts, 1)
        if self.dtype != torch.float64 and _torch.in_dual_level():
            # Torch gives a Python float times a 0-d tensor a tangent in float64. This casts it.
            return flat.to(self.dtype, copy=True)
        return flat

    def broadcast(self, value: Any, name: str) -> Tensor:
        """Return [B, D] from one value for the whole state, or one for each of its tensors."""
        nested = is_container(value) and is_container(self._nesting)
        leaves = self._leaves(value, name) if nested else [value] * len(self._shapes)
        try:
            parts = [
                torch.as_tensor(leaf, dtype=self.dtype, device=self.device).expand(shape)
                for leaf, shape in zip(leaves, self._shapes, strict=True)
            ]
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"{name} must be a number, or broadcast to u0. ({error})") from None
        return torch.cat([part.reshape(self.batch, -1) for part in parts], 1)

    def _leaves(self, state: Nested, source: str) -> list[Any]:
        if self._is_tuple and type(state) is tuple and len(state) == len(self.sizes):
            return list(state)
        try:
            return _torch.tree_flatten(self._nesting, state)
        except ValueError as error:
            raise ValueError(f"What {source} gives must be nested as u0 is. ({error})") from None

    def _checked(self, leaf: Any, shape: torch.Size, source: str) -> Tensor:
        if isinstance(leaf, Tensor) and leaf.dtype == self.dtype and leaf.shape == shape:
            return leaf if leaf.device == self.device else leaf.to(self.device)
        if not isinstance(leaf, Tensor) or leaf.is_complex():
            kind = "complex tensor" if isinstance(leaf, Tensor) else type(leaf).__name__
            raise TypeError(
                f"{source} returned a {kind} where a real tensor of shape {list(shape)} is needed. "
                "It must return its result, nested as u0 is. To make one tensor of several, use "
                "torch.stack."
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
    kinds = {(leaf.dtype, leaf.device) for leaf in leaves}
    if len(kinds) > 1 or leaves[0].dtype not in (torch.float32, torch.float64):
        found = ", ".join(sorted(f"{dtype} on {device}" for dtype, device in kinds))
        raise TypeError(
            f"u0 must be all float32 or all float64, on one device, but has {found}. Convert it "
            "with .float() or torch.view_as_real. For 16-bit speed, use torch.autocast."
        )
