"""Which tensors of a forward pass are constants, and so belong to no sample.

A constant is made only from parameters, the model's own tensors, single numbers and factories such
as `arange`. Anything else may be data. Memory is what is followed, so that views and writes count.
"""

import inspect
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from backsweep import _torch

_SIZED = {  # Their tensor arguments give only a size, a dtype or a device.
    *("arange", "empty", "eye", "ones", "zeros", "empty_like", "ones_like", "zeros_like"),
    *("new_empty", "new_ones", "new_zeros"),
}
_FILLED = {"full_like", "new_full"}  # That holds for their first argument,
_LIKE = {"to", "type_as", "expand_as", "view_as", "reshape_as"}  # and for all but their first.
_RANDOM = {
    *("rand", "randn", "randint", "randperm", "normal"),
    *("rand_like", "randn_like", "randint_like"),
}
_LITERAL = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_EXPOSING = {"data_ptr", "numpy", "__array__"}  # Code that we cannot see may then write.
_OPERATORS = "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
_WRITING = {"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS)}
_WITHOUT_RESULT = {"__setitem__", "__set__", *_EXPOSING}


class Constants:
    """What is known of a forward pass of `model`, from the calls given to `follow`."""

    def __init__(self, model: nn.Module) -> None:
        self._known: dict[int, tuple[weakref.ref[object], bool]] = {}  # by the memory's id
        self._mark = object()  # a key in the metadata of the nodes that make constants
        self._modules: set[int] = set()
        for module in model.modules():
            self._modules.add(id(module))
            for value in (*vars(module).values(), *module.buffers(recurse=False)):
                if isinstance(value, Tensor) and value.grad_fn is None:
                    self._set(_memory_of(value), True)
        self._own = set(self._known)

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a constant."""
        if isinstance(tensor, nn.Parameter):
            return True
        if (node := tensor.grad_fn) is not None and not self.made_by(node):
            return False
        memory = _memory_of(tensor)
        known = self._get(memory)
        if known is not None:
            return known
        # One number is a setting, or a time from a grid. One of several integers may be an id.
        return _is_lone_number(tensor, memory) or (
            tensor.dtype.to_real().is_floating_point and tensor.numel() == 1
        )

    def made_by(self, node: Node) -> bool:
        """Whether `node` is known to have made a constant."""
        return self._mark in node.metadata  # type: ignore[operator]

    def add(self, tensor: Tensor, source: object = None) -> None:
        """Note a constant. If it views a `source` that is one number, its memory stays unknown."""
        memory = _memory_of(tensor)
        is_view = isinstance(source, Tensor) and _memory_of(source) is memory
        if not (is_view and self._is_unknown(source)):  # type: ignore[arg-type]
            self._set(memory, True)
        if (node := tensor.grad_fn) is not None:
            node.metadata[self._mark] = True  # type: ignore[index]

    def follow(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Take in a call of the torch function `name`."""
        if isinstance(result, Tensor):
            made = [result]
        elif name in _WITHOUT_RESULT:
            made = tensors_in(args[:1])
        elif isinstance(result, tuple | list) and not isinstance(result, torch.Size):
            made = tensors_in([*result])
        else:
            return
        if name in _EXPOSING:
            for tensor in made:
                if self._get(memory := _memory_of(tensor)) and id(memory) not in self._own:
                    self._set(memory, False)
        elif made and self._makes_constant(name, args, kwargs, made[0]):
            for tensor in made:
                self.add(tensor, args[0] if args else None)
        elif name in _WRITING or (name[-1:] == "_" and name[-2:] != "__") or "out" in kwargs:
            for tensor in made:
                self._set(_memory_of(tensor), False)
        else:
            for tensor in made:
                if tensor.numel() == 1 and _is_lone_number(tensor, memory := _memory_of(tensor)):
                    self._set(memory, bool(self._get(memory)))

    def _is_unknown(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, nn.Parameter) and self._get(_memory_of(tensor)) is None

    def _makes_constant(self, name: str, args: Any, kwargs: dict[str, Any], made: Tensor) -> bool:
        if name in _SIZED:
            return True
        if name == "stack" and args and any(map(self._is_unknown, args[0])):
            return False  # Single numbers are being collated into a batch.
        if name in _LIKE:
            return self._holds_all(args[:1])
        if name in _FILLED or name in ("new_tensor", "new"):
            args = args[1:]
        operands = (*args, *kwargs.values()) if kwargs else args
        if name in _RANDOM:  # Outside the model, a draw may stand in for data, or choose it.
            if name.endswith("_like") and self._is_in_model():
                return True
            if not tensors_in(operands):
                return self._is_in_model()
        elif name in _LITERAL and operands and not isinstance(operands[0], Tensor):
            return self._holds_all(operands) and (made.numel() <= 1 or _is_fixed(operands[0]))
        elif name == "__getitem__" and self._holds_all(operands):
            indices = args[1] if isinstance(args[1], tuple) else args[1:]
            return all(_is_fixed(index) for index in indices if isinstance(index, list))
        return self._holds_all(operands)

    def _holds_all(self, values: Iterable[Any]) -> bool:
        """Whether the arguments `values` of a call are all constants."""
        layer = None  # one of ours, whose weights are looked at last
        for value in values:
            if isinstance(value, Tensor):
                if not self.holds(value):
                    return False
            elif isinstance(value, tuple | list):
                if not self._holds_all(value):
                    return False
            elif isinstance(value, np.ndarray):
                return False
            elif isinstance(value, nn.Module):
                layer = value
        return layer is None or self._holds_all(layer.parameters())

    def _is_in_model(self) -> bool:
        """Whether the `forward` of one of the model's modules is running."""
        return any(
            id(frame.f_locals.get(frame.f_code.co_varnames[0])) in self._modules
            for frame in _frames()
            if frame.f_code.co_name == "forward" and frame.f_code.co_argcount
        )

    def _get(self, memory: object) -> bool | None:
        entry = self._known.get(id(memory))
        return entry[1] if entry is not None and entry[0]() is memory else None

    def _set(self, memory: object, is_constant: bool) -> None:
        self._known[id(memory)] = weakref.ref(memory), is_constant


def _memory_of(tensor: Tensor) -> object:
    """Return the storage of `tensor`, or the tensor if it has none, as a sparse one."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):
        inner = _torch.untransformed(tensor)
        return tensor if inner is tensor else _memory_of(inner)


def _is_lone_number(tensor: Tensor, memory: object) -> bool:
    """Whether `memory` holds just one number of `tensor`."""
    return isinstance(memory, torch.UntypedStorage) and memory.nbytes() == tensor.element_size()


def _is_fixed(values: object) -> bool:
    """Whether a list counts from 0, or is in the caller's source. Others may be read from data."""
    if not isinstance(values, list | tuple | range):
        return False
    if all(isinstance(value, int) and value == place for place, value in enumerate(values)):
        return True
    frames = _frames()
    while next(frames).f_code.co_name != "__torch_function__":
        pass
    source = _torch.tree_leaves(next(frames).f_code.co_consts)
    number = int | float | complex
    literals = {n for n in source if isinstance(n, number)}
    return all(isinstance(n, number) and n in literals for n in _torch.tree_leaves([*values]))


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def tensors_in(values: object) -> list[Tensor]:
    return [leaf for leaf in _torch.tree_leaves(values) if isinstance(leaf, Tensor)]
