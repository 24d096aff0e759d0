"""Refusing a cell that mixes its rows, as batch statistics do, when rows end or start again.

The loop feeds ended rows copies of real steps, and runs the cell twice at a reset. Batch
statistics would count both.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backsweep._devices import fork_rng
from backsweep._dynamo import dynamo_disabled
from backsweep._torch import is_opaque_to_torch, tree_map
from backsweep.nn._inputs._checks import is_traced
from backsweep.nn._inputs._nested import tensors_of

_Cell: TypeAlias = Callable[[Any, Any], Any]

# Sequences of calls that have proved to keep their rows apart.
_independent: set[Hashable] = set()
_MAX_CACHED = 1024
_PLAIN = bool, int, str, type(None)
# How many random numbers these use up depends on the other rows' values.
_REJECTION_SAMPLERS = {"poisson", "binomial", "_standard_gamma", "_sample_dirichlet"}


def _argument(args: Any, kwargs: Any, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def _refuse(statistic: str) -> NoReturn:
    raise ValueError(
        f"The cell uses {statistic}, which would count padding, and count twice at a reset. Use "
        "layer norm, or batch norm in eval mode. Or pass rows that all start and end together, "
        "without lengths=, reset= or packing."
    )


class _BatchNormGuard(TorchFunctionMode):
    """Refuses batch norm before it can update its running statistics."""

    def __init__(self, has_extra_rows: Callable[[], bool]) -> None:
        super().__init__()
        self.has_extra_rows = has_extra_rows
        self.counter: Tensor | None = None  # A module counts the batch just before the call.

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_batch_norm = getattr(function, "__name__", "") == "batch_norm"
        if is_batch_norm and _argument(args, kwargs, 5, "training") and self.has_extra_rows():
            if self.counter is not None and _argument(args, kwargs, 1, "running_mean") is not None:
                self.counter.sub_(1)
            _refuse("batch norm in train mode")
        if function is Tensor.add_ and args[0].dtype == torch.int64 and not args[0].ndim:
            self.counter = args[0]
        return function(*args, **kwargs)


class _CallTrace(TorchFunctionMode):
    """A cell's calls of torch. Running those again repeats none of the cell's side effects."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.inputs, self.batch = inputs, len(inputs[0])
        self.calls: list[tuple[Any, Any, Any, list[Tensor]]] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if (made := _tensors_in(result)) or function is Tensor.__setitem__:
            self.calls.append((function, args, kwargs or {}, made))
        return result

    def key(self, outputs: list[Tensor]) -> Hashable:
        numbers: dict[int, int] = {}

        def describe(value: Any) -> Hashable:
            if isinstance(value, Tensor):
                return numbers.setdefault(id(value), len(numbers)), value.shape, value.dtype
            if isinstance(value, tuple | list):
                return tuple(map(describe, value))
            if isinstance(value, slice):
                return describe((value.start, value.stop, value.step))
            if isinstance(value, float):  # A schedule may change it a little at each call.
                return float, value and math.frexp(value)[1]
            return value if isinstance(value, _PLAIN) else type(value).__name__

        calls = [(getattr(f, "__name__", ""), a, [*k.items()], y) for f, a, k, y in self.calls]
        return describe((self.inputs, calls, outputs))

    def mixes_rows(self, outputs: list[Tensor]) -> bool:
        """Whether the first or the last row of `outputs` changes with the other rows."""
        if self.batch < 2 or (key := self.key(outputs)) in _independent:
            return False
        try:
            plain = self._run(outputs, None)
            for row in 0, self.batch - 1:
                pairs = zip(plain, self._run(outputs, row), strict=True)
                if not all(_are_close(before[row], after[row]) for before, after in pairs):
                    return True
        except (RuntimeError, TypeError, ValueError, IndexError):  # They depend on the values.
            return False
        if len(_independent) >= _MAX_CACHED:
            _independent.clear()
        _independent.add(key)
        return False

    def _run(self, outputs: list[Tensor], kept_row: int | None) -> list[Tensor]:
        """Run on random probes, since zeros in the real ones could hide a dependence."""
        generator, device = torch.Generator().manual_seed(0), self.inputs[0].device
        values: dict[int, Tensor] = {}

        def value_of(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return None if isinstance(leaf, torch.Generator) else leaf
            if id(leaf) not in values:
                value = leaf.detach().clone()
                if leaf.is_floating_point():
                    value = 0.1 + 0.3 * torch.rand(leaf.shape, generator=generator, device="cpu")
                    value = (value / max(leaf.shape[1:].numel(), 1)).to(leaf)
                values[id(leaf)] = value
            return values[id(leaf)]

        with torch.no_grad(), fork_rng([device]):
            for value in map(value_of, self.inputs):
                if kept_row is not None and value.shape[:1] == (self.batch,):
                    kept = value[kept_row].clone()
                    value[:] = 4 * value + 0.5 if value.is_floating_point() else kept
                    value[kept_row] = kept
            for function, args, kwargs, made in self.calls:
                args, kwargs = tree_map(value_of, (args, kwargs), is_leaf=is_opaque_to_torch)
                is_sampler = getattr(function, "__name__", "") in _REJECTION_SAMPLERS and args
                result = args[0].clone() if is_sampler else function(*args, **kwargs)
                values.update(zip(map(id, made), _tensors_in(result), strict=True))
            return list(map(value_of, outputs))


def _are_close(first: Tensor, second: Tensor) -> bool:
    noise = torch.finfo(first.dtype).eps ** 0.7 if first.is_floating_point() else 1e-4
    return torch.allclose(first, second, noise, noise, equal_nan=True)


def _tensors_in(result: object) -> list[Tensor]:
    listed = result if isinstance(result, tuple | list) else [result]
    return [each for each in listed if isinstance(each, Tensor)]


def call_checked(cell: _Cell, has_extra_rows: Callable[[], bool], x: Any, state: Any) -> Any:
    """Return `cell(x, state)`, unless it mixes its rows and `has_extra_rows()`."""
    if is_traced():
        with _BatchNormGuard(has_extra_rows):
            return cell(x, state)
    return _call_eagerly(cell, has_extra_rows, x, state)


@dynamo_disabled  # After a graph break, the compiler would try to trace `_CallTrace`.
def _call_eagerly(cell: _Cell, has_extra_rows: Callable[[], bool], x: Any, state: Any) -> Any:
    calls = _CallTrace(tensors_of((x, state)))
    with calls, _BatchNormGuard(has_extra_rows):
        result = cell(x, state)
    outputs = [each for each in tensors_of(result) if each.shape[:1] == (calls.batch,)]
    if calls.mixes_rows(outputs) and has_extra_rows():
        _refuse("a statistic over the batch, or mixes its rows in another way")
    return result
