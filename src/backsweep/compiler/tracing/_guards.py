"""A quick proof that a function still does what it did when it was last recorded.

Recording costs more than a small solve. So its calls of torch are also written down, as a script.
The next time the function runs on placeholders. Each call is compared with the script, and is
computed only if it involves none. Placeholders have no data: no use of them can go unnoticed.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from backsweep import _torch
from backsweep.compiler.tracing._recorder import Recorder, address_of

_PLAIN = {type(None), type(...), bool, int, str, torch.dtype, torch.device, torch.memory_format}
_OPERATORS = type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor)  # Anyone can define one.
_SEQUENCES = {tuple, list, torch.Size}
_QUERIES = {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")}
_QUERIES |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__}
_QUERIES |= {Tensor.is_complex, Tensor.is_floating_point}


class _Departure(Exception):
    """The function does what the script lacks, or what no script can hold."""


class _Constant(NamedTuple):
    """A result such as that of `zeros_like`. It is real, since a function may keep it."""

    value: Tensor


class Script(NamedTuple):
    inputs: Sequence[Tensor]  # placeholders, like the tensors among the results
    numbers: dict[int, int]  # of all placeholders, by id
    lines: Sequence[tuple[Hashable, Any]]  # each call and its result; last, the function's return
    captures: Sequence[Tensor | tuple[int, bool]]  # a constant, or an outsider and if transposed

    def rehearse(self, function: Callable[..., Sequence[Tensor]]) -> list[Tensor] | None:
        """Return today's captures, if `function` keeps to the script."""
        prompter = _Prompter(self)
        try:
            with prompter:
                results = function(*self.inputs)
            prompter.follow(prompter.describe_call, None, results, None)
        except Exception:  # The recorder will meet a real fault again, and report it.
            return None
        if prompter.has_seen_writes():
            return None

        def outsider(place: int, is_transposed: bool) -> Tensor:
            return prompter.outsiders[place].T if is_transposed else prompter.outsiders[place]

        return [each if isinstance(each, Tensor) else outsider(*each) for each in self.captures]


class _Reader(TorchFunctionMode):
    """Tensors that have no number are outsiders, of which only the kind matters."""

    def __init__(self, numbers: dict[int, int]) -> None:
        super().__init__()
        self.numbers, self.outsiders = numbers, list[Tensor]()

    def is_involved(self, values: Any) -> bool:
        for each in values:  # A loop is several times faster here than `any`.
            if id(each) in self.numbers or (type(each) is not Tensor and self._holds(each)):
                return True
        return False

    def _holds(self, value: Any) -> bool:
        return isinstance(value, (list, tuple)) and self.is_involved(value)

    def describe(self, value: Any) -> Any:
        kind = type(value)
        if (number := self.numbers.get(id(value))) is not None:
            return number
        if kind is Tensor or kind is nn.Parameter:
            self.outsiders.append(value)
            return value.shape, value.dtype, value.device, value.layout, value.requires_grad
        if kind in _PLAIN:
            return kind, value
        if kind in _SEQUENCES:
            return kind, *map(self.describe, value)
        if kind is float:
            return value.hex()
        if kind is slice:
            return kind, self.describe((value.start, value.stop, value.step))
        raise _Departure

    def describe_call(self, function: Any, args: Any, kwargs: Any) -> Hashable:
        arguments = self.describe(args), self.describe([*kwargs.items()]) if kwargs else None
        return function, arguments, torch.is_grad_enabled(), _torch.is_autocasting()

    def describe_aside(self, function: Any, args: Any, kwargs: Any) -> Hashable:
        """Describe a call that is always computed, so that its tensors can be no captures."""
        first, call = len(self.outsiders), self.describe_call(function, args, kwargs)
        del self.outsiders[first:]
        return call


class _Prompter(_Reader):
    def __init__(self, script: Script) -> None:
        super().__init__(script.numbers)
        self._lines, self._versions = iter(script.lines), list[int]()
        self._has_departed = False  # It stays so, should the function catch the error.

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.is_involved(args) or (kwargs and self.is_involved(kwargs.values())):
            return self.follow(self.describe_call, function, args, kwargs)
        self.follow(self.describe_aside, function, args, kwargs)
        return function(*args, **kwargs or {})

    def follow(self, describe: Callable[..., Hashable], *call: Any) -> Any:
        had_departed, self._has_departed = self._has_departed, True
        expected, result = next(self._lines, (None, None))
        if had_departed or expected != describe(*call):
            raise _Departure
        self._versions += map(_torch.version, self.outsiders[len(self._versions) :])
        self._has_departed = False
        if type(result) is _Constant:
            return result.value.clone()
        return list(result) if type(result) is list else result

    def has_seen_writes(self) -> bool:
        return self._versions != list(map(_torch.version, self.outsiders))


class Writer(_Reader):
    """Writes the script of a call that `recorder` is watching."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__({})
        self._recorder, self._is_sound = recorder, True
        self._lines: list[tuple[Hashable, Any]] = []
        self._captures: list[Tensor | tuple[int, bool]] = []
        self._numbered: list[Tensor] = []
        self._constants: set[int] = set()  # those whose every argument is in the script

    def run(self, function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Sequence[Tensor]:
        self._inputs = self._number(inputs)
        with self:
            self._results = function(*inputs)
        return self._results

    def finish(self) -> Script | None:
        first = len(self.outsiders)
        try:
            self._lines.append((self.describe_call(None, self._results, None), None))
            self._explain_captures(first)
        except _Departure:
            return None
        if not self._is_sound or any(map(self._recorder.depends, self.outsiders)):
            return None
        placeholders = [torch.empty_like(each, device="meta") for each in self._numbered]

        def placed(value: Any) -> Any:
            if isinstance(value, Tensor):
                return placeholders[self.numbers[id(value)]]
            return type(value)(map(placed, value)) if type(value) in (tuple, list) else value

        numbers = {id(each): number for number, each in enumerate(placeholders)}
        lines = [(call, placed(result)) for call, result in self._lines]
        return Script(placed(self._inputs), numbers, lines, self._captures)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        recorder, first = self._recorder, len(self.outsiders)
        unscriptable, constants = recorder.unscriptable, len(recorder.constants)
        is_involved = self.is_involved((*args, *(kwargs or {}).values()))
        result = function(*args, **kwargs or {})
        try:
            if self._is_sound and not is_involved:
                self._lines.append((self.describe_aside(function, args, kwargs), None))
            elif self._is_sound:
                self._is_sound = unscriptable == recorder.unscriptable and _is_torchs(function)
                self._constants.update(made := recorder.constants[constants:])
                call = self.describe_call(function, args, kwargs)
                self._lines.append((call, self._noted(function, result, made)))
                self._explain_captures(first)
        except _Departure:
            self._is_sound = False
        return result

    def _noted(self, function: Any, result: Any, constants: Sequence[int]) -> Any:
        if function in _QUERIES:
            return result
        if type(result) is Tensor and address_of(result) in constants:
            if result.requires_grad:
                raise _Departure
            return _Constant(result.clone())
        return self._number(result)

    def _number(self, result: Any) -> Any:
        if type(result) in (tuple, list):
            return type(result)(map(self._number, result))
        if type(result) is not Tensor or any(result is each for each in self.outsiders):
            raise _Departure
        if id(result) not in self.numbers:
            self.numbers[id(result)] = len(self._numbered)
            self._numbered.append(result)
        return result

    def _explain_captures(self, first: int) -> None:
        """Find each new capture among the outsiders from `first` on, or the constants.

        Each of those outsiders must be captured: torch may have read any other's values unseen.
        """
        unread = set(range(first, len(self.outsiders)))
        for capture in self._recorder.captures[len(self._captures) :]:
            sources = [
                (place, capture is not each)
                for place, each in enumerate(self.outsiders[first:], first)
                if capture is each or _is_transpose(capture, each)
            ]
            if len(sources) == 1:
                self._captures.append(sources[0])
                unread.discard(sources[0][0])
            elif not sources and address_of(capture) in self._constants:
                self._captures.append(capture)
            else:
                raise _Departure
        if unread:
            raise _Departure


def _is_transpose(view: Tensor, matrix: Tensor) -> bool:
    def place(tensor: Tensor) -> tuple[object, ...]:
        return address_of(tensor), tensor.storage_offset(), tensor.dtype, tensor.requires_grad

    is_turned = (view.shape[::-1], view.stride()[::-1]) == (matrix.shape, matrix.stride())
    # With equal strides, a transpose cannot be told from any other view.
    is_plain = view.ndim == 2 and (1 in view.shape or view.stride(0) != view.stride(1))
    return is_plain and is_turned and place(view) == place(matrix)


def _is_torchs(function: Any) -> bool:
    """Only torch's own functions are sure to depend on nothing but their arguments."""
    module = getattr(function, "__module__", None) or "torch"
    return module.partition(".")[0] == "torch" and not isinstance(function, _OPERATORS)
