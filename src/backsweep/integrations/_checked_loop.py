"""A cell's loop for private training, which refuses steps that let one sample reach another.

The compiler proves that of a compiled step. A step in Python is watched for data that leaves by
another way than its results, and its calls are repeated with other rows changed. The tape then
checks the gradients.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from backsweep.compiler import Snapshot, Unsupported
from backsweep.nn._batch_statistics import _CallTrace
from backsweep.nn._cell_loop import CellLoop
from backsweep.nn._inputs._nested import tensors_of
from backsweep.per_sample.coupling._constants import _WRITING, _memory_of, tensors_in

_READING = {
    *("__bool__", "__int__", "__index__", "__float__", "__complex__", "__contains__"),
    *("item", "tolist", "numpy", "__array__", "equal", "allclose", "is_nonzero"),
}
_KEEP_IN_STATE = "Return it as a part of the state, or of the output."


class CheckedLoop(CellLoop):
    ran_in_python = False

    def _segment(self, *arguments: Any) -> tuple[Any, Any]:
        self.ran_in_python, call = True, self._call
        self._call = functools.partial(_checked_step, call, self._layer.cell)
        try:
            return super()._segment(*arguments)
        finally:
            self._call = call


def check_batch_is_first(results: Any, batch: int) -> None:
    for each in tensors_of(results):
        if each.shape[:1] != (batch,):
            _refuse(
                f"returns a tensor of shape {list(each.shape)} for a batch of {batch}",
                "Give every tensor of its output and state a row for each sample, on axis 0.",
            )


def _checked_step(call: Callable[[Any, Any], Any], cell: object, x: Any, state: Any) -> Any:
    try:
        snapshot = Snapshot([cell])
    except Unsupported as obstacle:
        _refuse(f"may keep data, as {obstacle}", "Pass what it reads as a part of its input.")
    calls = _DataTrace(tensors_of((x, state)))
    try:
        with calls:
            result = call(x, state)
        if leak := snapshot.find_leak(calls.is_data):
            _refuse(f"keeps data outside its state, as {leak}", _KEEP_IN_STATE)
        check_batch_is_first(result, calls.batch)
        if calls.mixes_rows(tensors_of(result)):
            _refuse(
                "mixes its rows, as a statistic over the batch does",
                "Normalise over features, as layer norm does.",
            )
    except ValueError:
        snapshot.restore()
        raise
    return result


class _DataTrace(_CallTrace):
    """Follows data by its memory, so that views count. The calls keep that memory alive."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__(inputs)
        self._data = {id(memory): memory for memory in map(_memory_of, inputs)}
        self._own = dict(self._data)  # what the step was given, or has made

    def is_data(self, tensor: Tensor) -> bool:
        return id(_memory_of(tensor)) in self._data

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        operands = {id(_memory_of(each)) for each in tensors_in((args, kwargs))}
        has_data = not operands.isdisjoint(self._data)
        if has_data and name in _READING:
            _refuse(
                "reads the batch's values into Python, as `if` and .item() do",
                "Write a branch as torch.where.",
            )
        is_in_place = name in _WRITING or (name[-1:] == "_" and name[-2:] != "__")
        written = [*map(_memory_of, tensors_in(args[:1] if is_in_place else kwargs.get("out")))]
        if has_data and any(id(memory) not in self._own for memory in written):
            _refuse("writes data into a tensor that outlasts the step", _KEEP_IN_STATE)
        result = super().__torch_function__(function, types, args, kwargs)
        made = [each for each in map(_memory_of, tensors_in(result)) if id(each) not in operands]
        self._own.update((id(memory), memory) for memory in made)
        self._data.update((id(memory), memory) for memory in (*made, *written) if has_data)
        return result


def _refuse(finding: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"The cell {finding}. One sample could then reach another's gradient, which voids "
        f"Opacus's guarantee. {remedy}"
    )
