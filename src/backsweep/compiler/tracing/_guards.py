"""Guards: a quick check that a function still does what it did when it was last recorded.

Recording costs more than a small solve, so it also keeps a guard for each call of torch. The next
time, the function runs on placeholders. Each call is compared with its guard, and is computed only
if it involves none. Placeholders have no data, so no use of them can go unnoticed.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from backsweep import _torch
from backsweep._devices import without_autocast
from backsweep.compiler.ir._operators import tensors_in
from backsweep.compiler.tracing._captures import Recipe, UnknownOrigin
from backsweep.compiler.tracing._custom_calls import Applied, CustomCall, run_backward
from backsweep.compiler.tracing._recorder import Recorder, address_of

_PLAIN = {type(None), type(...), bool, int, str, torch.dtype, torch.device, torch.memory_format}
_OPERATORS = type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor)  # Anyone can define one.
_SEQUENCES = {tuple, list, torch.Size}
_WRITERS = {
    f"__i{name}__"
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
}
_WRITERS |= {"__setitem__", "__set__", "batch_norm", "instance_norm"}
DEVICE_QUERIES = {getattr(Tensor, name).__get__ for name in ("device", "is_cpu", "is_cuda")}
QUERIES = DEVICE_QUERIES | {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim")}
QUERIES |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__}
QUERIES |= {Tensor.is_complex, Tensor.is_floating_point}


class _GuardFailure(Exception):
    """The function does what the guards do not expect, or what no guard can express."""


class _Constant(NamedTuple):
    """A result such as that of `zeros_like`. It is real, since a function may keep it."""

    value: Tensor


class _Guard(NamedTuple):
    """One call of torch, or with no function, what the user's function has returned."""

    function: Any
    modes: tuple[bool, bool] | None  # grad and autocast, if they matter
    known: tuple[Any, ...]  # For each argument, an object that is sure to pass, or `_UNKNOWN`.
    described: tuple[Hashable, ...]
    named: Hashable  # the description of the keywords, if there are any
    result: Any  # or `_COMPUTED`, for a call that involves no input


_UNKNOWN, _COMPUTED = object(), object()
_END = _Guard(_UNKNOWN, None, (), (), None, None)


class _Backward(NamedTuple):
    """A custom function's backward pass, whose calls are checked after the whole function's."""

    call: CustomCall
    cotangents: Sequence[Tensor | None]


class Guards(NamedTuple):
    inputs: Sequence[Tensor]  # placeholders, like the tensors among the results
    numbers: dict[int, int]  # of all placeholders, by id
    calls: Sequence[_Guard]
    captures: Sequence[Recipe]  # from the externals
    backwards: Sequence[_Backward]
    foreign: list[bool]  # for each external, whether a stand-in took its place

    def check(
        self,
        function: Callable[..., Sequence[Tensor]],
        applied: list[Applied],
        resume: _torch.Resume | None = None,
    ) -> list[Tensor] | None:
        """Return this call's externals, if `function` passes every guard.

        Args:
            applied: is given the custom functions that it applies.
            resume: the suspended transforms, if the recording had stand-ins.
        """
        checker = _GuardChecker(self, resume)
        try:
            with checker:
                results = function(*self.inputs)
            for backward in self.backwards:
                applied.append(checker.check_backward(backward))
            checker.check_return(results)
        except Exception:  # The recorder will meet a real fault again, and report it.
            return None
        # A stand-in counts as differentiated, whatever its original's `requires_grad` says.
        if resume and self.foreign != list(map(_torch.is_foreign, checker.externals)):
            return None
        return None if checker.has_seen_writes() else checker.externals

    def captures_of(self, externals: Sequence[Tensor]) -> list[Tensor]:
        if not _torch.is_autocasting():
            return [recipe(externals) for recipe in self.captures]
        with without_autocast():  # The recipes are from below it.
            return [recipe(externals) for recipe in self.captures]


class _GuardMode(TorchFunctionMode):
    """Tensors that have no number are externals, of which only the kind matters."""

    numbers: dict[int, int]
    externals: list[Tensor]

    def describe(self, value: Any) -> Any:
        kind = type(value)
        if (number := self.numbers.get(id(value))) is not None:
            return number
        if kind is Tensor or kind is nn.Parameter:
            self.externals.append(value)
            return value.shape, value.dtype, value.device, value.layout, value.requires_grad
        if kind in _PLAIN:
            return kind, value
        if kind in _SEQUENCES:
            return kind, *map(self.describe, value)
        if kind is float:
            return value.hex()
        if kind is slice:
            return kind, self.describe((value.start, value.stop, value.step))
        raise _GuardFailure


class _GuardChecker(_GuardMode):
    def __init__(self, guards: Guards, resume: _torch.Resume | None) -> None:
        self.numbers, self.externals, self._calls = guards.numbers, [], iter(guards.calls)
        self._resume, self._is_autocasting = resume, _torch.autocast_test()
        self._has_failed = False  # It stays so, should the function catch the error.
        self._versions: list[int] = []
        # Autograd attaches a custom function's node to its outputs, so those are made anew.
        self._renewed: dict[int, Tensor] = {}
        for backward in guards.backwards:
            for old in backward.call.outputs.values():
                new = self._renewed[id(old)] = torch.empty_like(old)
                self.numbers = self.numbers | {id(new): guards.numbers[id(old)]}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """This is most of the cost of a trace, so it calls as little as it can."""
        expected, modes, known, described, named, result = next(self._calls, _END)
        externals, had_failed, self._has_failed = self.externals, self._has_failed, True
        if had_failed or expected != function or len(args) != len(known):
            raise _GuardFailure
        if modes and modes != (torch.is_grad_enabled(), self._is_autocasting()):
            raise _GuardFailure
        first, position = len(externals), 0
        for value in args:
            if value is not known[position] and self.describe(value) != described[position]:
                raise _GuardFailure
            position += 1  # noqa: SIM113
        if (kwargs or named) and self.describe([*(kwargs or {}).items()]) != named:
            raise _GuardFailure
        if result is _COMPUTED:
            tensors, externals[first:], self._has_failed = externals[first:], (), False
            if not (self._resume and any(map(_torch.is_foreign, tensors))):
                return function(*args, **kwargs or {})
            self._has_failed = _torch.in_custom_forward()  # Its node is not the transform's.
            with self._resume():
                return function(*args, **kwargs or {})
        if len(externals) > first:
            self._versions += _torch.versions(externals[first:])
        self._has_failed = False
        if (kind := type(result)) is Tensor:
            return self._renewed.get(id(result), result) if self._renewed else result
        return result.value.clone() if kind is _Constant else [*result] if kind is list else result

    def check_return(self, results: Sequence[Any]) -> None:
        self.__torch_function__(None, (), results)

    def check_backward(self, backward: _Backward) -> Applied:
        call, renewed = backward.call, self._renewed
        inputs = [renewed.get(id(each), each) for each in call.inputs]
        outputs = {place: renewed[id(each)] for place, each in call.outputs.items()}
        if (node := call.node_of(inputs, [*outputs.values()])) is None:
            raise _GuardFailure
        with self:
            gradients = run_backward(node, backward.cotangents)
        self.check_return(gradients)
        return node, call._replace(inputs=inputs, outputs=outputs)

    def has_seen_writes(self) -> bool:
        return self._versions != _torch.versions(self.externals)


class GuardRecorder(_GuardMode):
    """Collects the guards of a call that `recorder` is watching.

    Args:
        stand_ins: what the recorder sees of the transforms' tensors, by the ids of those.
    """

    def __init__(self, recorder: Recorder, stand_ins: Mapping[int, Tensor]) -> None:
        self.numbers, self.externals = {}, []
        self._recorder, self._stand_ins, self._is_sound = recorder, stand_ins, True
        self._calls: list[_Guard] = []
        self._captures: list[Recipe] = []
        self._numbered: list[Tensor] = []
        self._constants: set[int] = set()  # those whose every argument is guarded
        self._backwards: list[_Backward] = []
        recorder.run_backward = self._run_backward

    def run(self, function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Sequence[Tensor]:
        self._inputs = self._number(inputs)
        with self:
            self._results = function(*inputs)
        return self._results

    def _run_backward(self, node: Any, call: CustomCall, cotangents: Sequence[Any]) -> list[Any]:
        self._number([cotangents[place] for place in call.outputs])
        self._backwards.append(_Backward(call, cotangents))
        with self:
            gradients = run_backward(node, cotangents)
        tensors = *call.inputs, *call.outputs.values(), *tensors_in([*cotangents, *gradients])
        self._is_sound &= all(id(each) in self.numbers for each in tensors)
        if self._is_sound:
            with _torch.without_function_modes():
                self._calls.append(self._guard(None, gradients))
        return gradients

    def finish(self) -> Guards | None:
        first = len(self.externals)
        try:
            self._calls.append(self._guard(None, self._results))
            self._explain_captures(first)
        except _GuardFailure:
            return None
        if not self._is_sound or any(map(self._recorder.depends, self._as_recorded())):
            return None
        placeholders = [torch.empty_like(each, device="meta") for each in self._numbered]

        def with_placeholders(value: Any) -> Any:
            if isinstance(value, Tensor):
                return placeholders[self.numbers[id(value)]]
            is_sequence = type(value) in (tuple, list)
            return type(value)(map(with_placeholders, value)) if is_sequence else value

        numbers = {id(each): number for number, each in enumerate(placeholders)}
        calls = [
            x._replace(known=with_placeholders(x.known), result=with_placeholders(x.result))
            for x in self._calls
        ]
        backwards = []
        for call, cotangents in self._backwards:
            inputs = [each.requires_grad_() for each in with_placeholders(call.inputs)]
            outputs = {place: with_placeholders(each) for place, each in call.outputs.items()}
            call = call._replace(inputs=inputs, outputs=outputs)
            backwards.append(_Backward(call, with_placeholders(cotangents)))
        inputs, foreign = with_placeholders(self._inputs), map(_torch.is_foreign, self.externals)
        return Guards(inputs, numbers, calls, self._captures, backwards, list(foreign))

    def _as_recorded(self, first: int = 0) -> list[Tensor]:
        return [self._stand_ins.get(id(each), each) for each in self.externals[first:]]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        recorder, first = self._recorder, len(self.externals)
        is_guardable, constants = recorder.guardable_since(), len(recorder.constants)
        drawn = recorder.drawn
        uses_inputs = any(
            id(x) in self.numbers for x in tensors_in([*args, *(kwargs or {}).values()])
        )
        result = function(*args, **kwargs or {})
        try:
            if self._is_sound and not uses_inputs:
                # A check would draw as well, or hand out memory that is then written unwatched.
                self._is_sound = drawn == recorder.drawn and not recorder.exported
                self._calls.append(self._guard(function, args, kwargs)._replace(result=_COMPUTED))
                del self.externals[first:]  # They can be no captures.
            elif self._is_sound:
                self._is_sound = is_guardable() and is_torchs(function)
                self._constants.update(made := recorder.constants[constants:])
                guard = self._guard(function, args, kwargs)
                expected = self._expected_result(function, result, made)
                self._calls.append(guard._replace(result=expected))
                self._explain_captures(first)
        except _GuardFailure:
            self._is_sound = False
        return result

    def _guard(self, function: Any, args: Sequence[Any], kwargs: Any = None) -> _Guard:
        modes = None if function in QUERIES else (torch.is_grad_enabled(), _torch.is_autocasting())
        known = tuple(
            x if id(x) in self.numbers or type(x) is float or type(x) in _PLAIN else _UNKNOWN
            for x in args
        )
        described = tuple(map(self.describe, args))
        named = self.describe([*kwargs.items()]) if kwargs else None
        return _Guard(function, modes, known, described, named, None)

    def _expected_result(self, function: Any, result: Any, constants: Sequence[int]) -> Any:
        if function in QUERIES:
            return result
        # It was made again of a transform's tensors, unrecorded.
        if any(map(self._recorder.outlives, tensors_in([result]) if self._stand_ins else ())):
            raise _GuardFailure
        if type(result) is Tensor and address_of(result) in constants:
            if result.requires_grad:
                raise _GuardFailure
            return _Constant(result.clone())
        return self._number(result)

    def _number(self, result: Any) -> Any:
        if type(result) in (tuple, list):
            return type(result)(map(self._number, result))
        if type(result) is not Tensor or any(result is each for each in self.externals):
            raise _GuardFailure
        if id(result) not in self.numbers:
            self.numbers[id(result)] = len(self._numbered)
            self._numbered.append(result)
        return result

    def _explain_captures(self, first: int) -> None:
        """Find each new capture among the externals from `first` on, or the constants.

        Each of those externals must be captured: torch may have read any other's values unseen.
        """
        externals = [*enumerate(self._as_recorded(first), first)]
        places, read = {id(each): position for position, each in externals}, set[int]()
        for capture in self._recorder.captures[len(self._captures) :]:
            try:
                self._captures.append(self._recorder.provenance.recipe(capture, places, read))
            except UnknownOrigin:
                if address_of(capture) not in self._constants:
                    raise _GuardFailure from None
                self._captures.append(lambda _, constant=capture: constant)  # type: ignore[misc]
        # Where one tensor is passed twice, the next call may pass two.
        if len(read) < len(externals):
            raise _GuardFailure


def is_torchs(function: Any) -> bool:
    """Only torch's own functions are sure to depend on nothing but their arguments."""
    module = getattr(function, "__module__", None) or "torch"
    return module.partition(".")[0] == "torch" and not isinstance(function, _OPERATORS)


def writes_in_place(function: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the name or the keywords of a torch function say that it changes a tensor."""
    name = getattr(function, "__name__", "")
    is_marked = name.endswith("_") and not name.endswith("__")
    return is_marked or name in _WRITERS or "out" in kwargs or bool(kwargs.get("inplace"))
