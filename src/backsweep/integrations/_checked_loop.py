"""A cell's loop for private training, which refuses steps that let one sample reach another.

The compiler proves that of a compiled step. A step in Python is watched for data that leaves by
another way than its results, and a `RowTracker` proves its rows apart. The tape then checks the
gradients.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from backsweep import _torch
from backsweep.compiler import Snapshot, Unsupported
from backsweep.integrations._row_tracker import RowTracker, refuse
from backsweep.nn._cell_loop import CellLoop
from backsweep.nn._inputs._nested import map_tensors, tensors_of
from backsweep.per_sample.coupling._constants import _LITERAL, _WRITING, _memory_of, tensors_in

_READING = {
    *("__bool__", "__int__", "__index__", "__float__", "__complex__", "__contains__"),
    *("item", "tolist", "numpy", "__array__", "equal", "allclose", "is_nonzero"),
    *("data_ptr", "untyped_storage", "storage", "__dlpack__", "__deepcopy__", "__reduce_ex__"),
    *("apply_", "map_", "map2_"),
}
_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]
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
            refuse(
                f"takes or returns a tensor of shape {list(each.shape)} for a batch of {batch}",
                "Give every tensor of its output and state a row for each sample, on axis 0.",
            )


def _checked_step(call: Callable[[Any, Any], Any], cell: object, x: Any, state: Any) -> Any:
    try:
        snapshot = Snapshot([cell])
    except Unsupported as obstacle:
        refuse(f"may keep data, as {obstacle}", "Pass what it reads as a part of its input.")
    x, state = map_tensors(Tensor.clone, (x, state))  # Expanded rows share their memory.
    inputs = tensors_of((x, state))
    check_batch_is_first(inputs, len(inputs[0]))
    calls = _DataTrace(inputs, rows := RowTracker(inputs))
    try:
        # Under a checkpoint, reading what a custom Function has saved would run the model again.
        with _torch.own_saved_tensors(), calls, rows:
            result = call(x, state)
        if leak := snapshot.find_leak(calls.is_data):
            refuse(f"keeps data outside its state, as {leak}", _KEEP_IN_STATE)
        check_batch_is_first(result, rows.batch)
        rows.check(tensors_of(result))
        rows.check_backward(calls)
    except ValueError:
        snapshot.restore()
        raise
    return result


class _DataTrace(TorchFunctionMode):
    """Watches for data that leaves torch, or the step. It follows memory, so that views count."""

    def __init__(self, inputs: list[Tensor], rows: RowTracker) -> None:
        super().__init__()
        self._rows = rows
        self._data = {id(memory): memory for memory in map(_memory_of, inputs)}
        self._own = dict(self._data)  # what the step was given, or has made

    def is_data(self, tensor: Tensor) -> bool:
        return id(memory := _memory_of(tensor)) in self._data or self._rows.is_data(memory)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        tensors = tensors_in((args, kwargs))
        operands = {id(_memory_of(each)) for each in tensors}
        has_data = any(map(self.is_data, tensors))
        if has_data and any(map(self.is_data, tensors_in(_read_by(name, args, kwargs)))):
            refuse(
                "reads the batch's values into Python, as `if` and .item() do",
                "Write a branch as torch.where, and join tensors by torch.stack.",
            )
        if has_data and function == _GRAD_FN:
            refuse(
                "reads a grad_fn, as a module's backward hook does, whose hooks are not checked",
                "Use Tensor.register_hook, or an autograd.Function.",
            )
        if function is Tensor.register_hook:
            self._rows.hooks.append((args[0], args[1]))
        is_in_place = name in _WRITING or (name[-1:] == "_" and name[-2:] != "__")
        written = [*map(_memory_of, tensors_in(args[:1] if is_in_place else kwargs.get("out")))]
        if has_data and any(id(memory) not in self._own for memory in written):
            refuse("writes data into a tensor that outlasts the step", _KEEP_IN_STATE)
        result = (_one_hot if function is functional.one_hot else function)(*args, **kwargs)
        made = [each for each in map(_memory_of, tensors_in(result)) if id(each) not in operands]
        self._own.update((id(memory), memory) for memory in made)
        self._data.update((id(memory), memory) for memory in (*made, *written) if has_data)
        return result


def _read_by(name: str, args: Any, kwargs: dict[str, Any]) -> object:
    """Return the arguments whose values a function reads without the dispatcher."""
    if name == "tensor_split":
        return args[1:], kwargs.get("tensor_indices_or_sections")
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if type(args[1]) is tuple else args[1:2]
        return [each for each in indices if isinstance(each, list | tuple)]
    if name in _LITERAL:
        return [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
    return (args, kwargs) if name in _READING else ()


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own checks its ids by their maximum over the batch."""
    if num_classes < 0:
        return functional.one_hot(input)
    return input.new_zeros(*input.shape, num_classes).scatter(-1, input.unsqueeze(-1), 1)
