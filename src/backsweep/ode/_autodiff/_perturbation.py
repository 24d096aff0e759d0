"""Modes that displace the tensors that a function captures, as it uses them."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from backsweep import _torch

# Given an operand without a tangent, these take thirty times as long as with a tangent of zero.
_ARITHMETIC = {"add", "sub", "mul", "div", "add_", "sub_", "mul_", "div_", "__rdiv__"}
_NEED_TANGENTS = {"linear", "addmm", "addcmul", "maximum", "minimum", "max", "min", *_ARITHMETIC}

_METADATA = {Tensor.shape.__get__, Tensor.dtype.__get__}  # type: ignore[attr-defined]


class Perturbation(TorchFunctionMode):
    """Give operations `swap(tensor, place)` for each older tensor that is being differentiated.

    Args:
        swap: of a tensor, and its place among those captured.
        earlier: what such a mode has captured before, with its swaps. They keep their places.
    """

    def __init__(
        self,
        swap: Callable[[Tensor, int], Tensor],
        own: Sequence[Tensor],
        is_wanted: Callable[[Tensor], bool],
        earlier: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> None:
        super().__init__()
        self._swap, self._is_wanted, self.captured = swap, is_wanted, [x for x, _ in earlier]
        self._depth = len(_torch.func_transforms())  # Any deeper ones are the field's own.
        # Every key is the id of its value or of a captured tensor, so none is used twice.
        self._known = {id(a): b for a, b in (*earlier, *zip(own, own, strict=True))}
        self.swaps = {id(swapped) for _, swapped in earlier}
        self._counts: collections.Counter[bool] | None = None
        self._builds = False  # a lazy module, whose initial values must go to its own parameters

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(function, "__name__", "")) == "__set__" or function in _METADATA:
            return function(*args)
        if self._builds and not torch.is_grad_enabled():
            return function(*args, **kwargs or {})
        known = self._known
        args = [known[id(each)] if id(each) in known else self._visit(each) for each in args]
        keywords = {key: self._visit(value) for key, value in kwargs.items()} if kwargs else {}
        result = function(*self.operands(name, args), **keywords)
        for each in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(each, Tensor):
                known.setdefault(id(each), each)
        return result

    def operands(self, name: str, args: Sequence[Any]) -> Sequence[Any]:
        return args

    def _visit(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._visit, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._known:
            if is_lazy(value):
                self._builds = True
                return value
            swapped = value
            if _torch.transform_level(value) <= self._depth and self._is_wanted(value):
                self._counts = self._counts or collections.Counter(map(is_matrix, self.captured))
                self._counts[kind := is_matrix(value)] += 1
                self.captured.append(value)
                swapped = self._swap(value, self._counts[kind])
            self._known[id(value)] = swapped
        return self._known[id(value)]


class DualPerturbation(Perturbation):
    def operands(self, name: str, args: Sequence[Any]) -> Sequence[Any]:
        if name not in _NEED_TANGENTS:
            return args
        duals = [each for each in args if id(each) in self.swaps or has_tangent(each)]
        if len(duals) in (0, len(args)):
            return args

        def dual(value: Any) -> Any:
            if name in _ARITHMETIC and type(value) in (float, int):
                # Beside a tensor with axes, this promotes and rounds just as the number does.
                dtype = torch.float64 if duals[0].ndim else duals[0].dtype
                value = torch.full((), value, dtype=dtype, device="cpu")
            if not isinstance(value, Tensor) or has_tangent(value):
                return value
            if not (value.is_floating_point() or value.is_complex()):
                value = value.to(duals[0].dtype)
            return _torch.make_dual(value, torch.zeros_like(value))

        # The target of an operation in place must stay itself.
        kept = name.endswith("_") and not name.endswith("__")
        return [*args[:kept], *map(dual, args[kept:])]


def is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and tensor.numel() > 0


def has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and _torch.unpack_dual(value)[1] is not None


def is_differentiated(tensor: Tensor) -> bool:
    if not (tensor.dtype.to_real().is_floating_point and tensor.layout == torch.strided):
        return False
    if _torch.is_transformed(tensor):
        return True
    return tensor.requires_grad or (_torch.in_dual_level() and has_tangent(tensor))
