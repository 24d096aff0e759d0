"""Refusing a cell that takes statistics over the batch, when rows end or start again.

The loop feeds ended rows copies of real steps, and runs the cell twice at a reset. Batch
statistics would count both.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backsweep._torch_private import tree_leaves
from backsweep.nn._nested import tensors_of

_STATISTICS = {"mean", "nanmean", "var", "std", "var_mean", "std_mean", "median", "sum"}
# After these, a first axis of the batch's size may be another one.
_MOVE_AXES = {
    "__get__", "broadcast_tensors", "einsum", "expand", "matmul", "mm", "moveaxis", "movedim",
    "permute", "repeat", "stack", "swapaxes", "swapdims", "t", "tensordot", "transpose",
}  # fmt: skip
_READ_LAYOUT = ("new_", "_like", "_as")


def _argument(args: Any, kwargs: Any, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def _refuse(statistic: str) -> NoReturn:
    raise ValueError(
        f"The cell uses {statistic}, which would count padding, and count twice at a reset. Use "
        "layer norm, or batch norm in eval mode. Or pass rows that all start and end together, "
        "without lengths=, reset= or packing."
    )


class _BatchNormWatch(TorchFunctionMode):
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


class _StatisticsWatch(TorchFunctionMode):
    """Follows the rows of `inputs`, and whatever is computed from a statistic over them."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.batch = len(inputs[0])
        # By id. The tensors are held so that no id is used twice.
        self.rows = {id(each): each for each in inputs if each.shape[:1] == (self.batch,)}
        self.statistics: dict[int, tuple[str, Tensor]] = {}

    def statistic_in(self, values: list[Any]) -> str | None:
        return next((self.statistics[id(v)][0] for v in values if id(v) in self.statistics), None)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        result = function(*args, **kwargs)
        if name.startswith(_READ_LAYOUT) or name.endswith(_READ_LAYOUT):
            args = args[:1] if name.endswith("_as") else ()
        operands = tree_leaves((args, kwargs))
        results = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        statistic = self.statistic_in(operands)
        if name in _STATISTICS and args and id(args[0]) in self.rows:
            axes = tree_leaves(_argument(args, kwargs, 1, "dim" if "dim" in kwargs else "axis"))
            if any(axis in (None, 0, -args[0].ndim) for axis in axes):
                statistic = f"a {name} over the batch"
        if statistic:
            self.statistics.update({id(each): (statistic, each) for each in results})
        elif name not in _MOVE_AXES and any(id(each) in self.rows for each in operands):
            self.rows.update({id(r): r for r in results if r.shape[:1] == (self.batch,)})
        return result


def call_watched(
    cell: Callable[[Any, Any], Any], has_extra_rows: Callable[[], bool], x: Any, state: Any
) -> Any:
    """Return `cell(x, state)`, unless it takes batch statistics and `has_extra_rows()`."""
    if torch.compiler.is_compiling():
        with _BatchNormWatch(has_extra_rows):
            return cell(x, state)
    watch = _StatisticsWatch(tensors_of((x, state)))
    with watch, _BatchNormWatch(has_extra_rows):
        result = cell(x, state)
    statistic = watch.statistic_in([t for t in tensors_of(result) if t.shape[:1] == (watch.batch,)])
    if statistic and watch.batch > 1 and has_extra_rows():
        _refuse(statistic)
    return result
