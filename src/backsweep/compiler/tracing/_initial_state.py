"""Finds the state that a cell starts from when it is given None.

Most cells make zeros, or expand a parameter, and then do what they do at any step. If so, their
first step needs no code of its own, and a reset is one `where`. To prove it, the call with None is
run against a log of the call with a state. It must repeat that call for call, on the same tensors,
but for one tensor of its own in the place of each part of the state.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from backsweep._torch import Resume, is_autocasting
from backsweep.compiler.ir._operators import tensors_in
from backsweep.compiler.tracing._guards import DEVICE_QUERIES, QUERIES, is_torchs, writes_in_place
from backsweep.compiler.tracing.effects._snapshot import is_same

_FACTORIES = {torch.zeros_like, torch.ones_like, torch.full_like, torch.rand_like, torch.randn_like}
_FACTORIES |= {Tensor.new_zeros, Tensor.new_ones, Tensor.new_full}


class _Call(NamedTuple):
    function: Any
    modes: tuple[bool, bool]
    arguments: tuple[Any, ...]
    result: Any


class _Mismatch(BaseException):
    """`except Exception` lets it pass."""


def _modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), is_autocasting()


class CallLog(TorchFunctionMode):
    """The calls of torch in the latest `run`."""

    def run(self, function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Sequence[Tensor]:
        self.inputs, self.calls = inputs, list[_Call]()
        self.has_grad = torch.is_grad_enabled()
        with self:
            self.results = function(*inputs)
        return self.results

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function not in QUERIES:
            arguments = (*args, *kwargs.items()) if kwargs else args
            self.calls.append(_Call(function, _modes(), arguments, result))
        return result


def initial_state(
    log: CallLog, start: Callable[..., Sequence[Tensor]], xs: Sequence[Tensor], resume: Resume
) -> list[Tensor] | None:
    """Return the state from which the logged step does what `start` does, if there is one.

    Args:
        xs: the real inputs of one step, which come before the state among those of the log.
        resume: the suspended `torch.func` transforms, under which that state is made.
    """
    outputs = tensors_in([call.result for call in log.calls])
    replay = _Replay(log, outputs, xs, resume)
    custom = [(x, node) for x in outputs if isinstance(node := x.grad_fn, FunctionCtx)]
    try:
        with torch.set_grad_enabled(log.has_grad), replay:
            results = start(*log.inputs[: len(xs)])
        is_complete = replay.position == len(log.calls) and replay.matches(log.results, results)
    except (_Mismatch, Exception):  # A real fault will be met again, and raised then.
        return None
    if not is_complete or not all(_is_same_call(x.grad_fn, node) for x, node in custom):
        return None
    return [  # A part that is not bound is not read.
        replay.bound[id(part)] if id(part) in replay.bound else _zeros_like(part, xs[0])
        for part in log.inputs[len(xs) :]
    ]


def _zeros_like(tensor: Tensor, beside: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=beside.device)


def _is_same_call(new: Any, old: Any) -> bool:
    """Whether the replay has applied the same `autograd.Function`, to the same effect."""
    return new is not old and type(new) is type(old) and is_same(vars(old), vars(new))


class _Replay(TorchFunctionMode):
    def __init__(
        self, log: CallLog, outputs: Sequence[Tensor], xs: Sequence[Tensor], resume: Resume
    ) -> None:
        super().__init__()
        self._calls, self._resume, self._like = log.calls, resume, xs[0]
        self.position, self.bound = 0, dict[int, Tensor]()
        self._state = {id(part) for part in log.inputs[len(xs) :]}
        self._traced = {*map(id, log.inputs), *map(id, outputs)}  # what stands for a step's values

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, is_traced = kwargs or {}, self._traced.__contains__
        if function in QUERIES:
            is_device = function in DEVICE_QUERIES and is_traced(id(args[0]))
            return function(self._like) if is_device else function(*args, **kwargs)
        if self.position < len(self._calls):
            expected, modes, arguments, result = self._calls[self.position]
            if expected == function and modes == _modes() and self._binds(arguments, args, kwargs):
                self.position += 1
                if result is None and not tensors_in(args):  # It may set a mode.
                    return function(*args, **kwargs)
                return list(result) if type(result) is list else result
        if function in _FACTORIES and args and is_traced(id(args[0])):
            args = _zeros_like(args[0], self._like), *args[1:]
        uses_step = any(map(is_traced, map(id, tensors_in([*args, *kwargs.values()]))))
        if uses_step or writes_in_place(function, kwargs) or not is_torchs(function):
            raise _Mismatch
        with self._resume():
            return function(*args, **kwargs)

    def _binds(self, logged: tuple[Any, ...], args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether the arguments match. If not, they bind no part of the state."""
        found = (*args, *kwargs.items()) if kwargs else args
        if len(logged) == len(found) and all(map(operator.is_, logged, found)):
            return True
        before = self.bound.copy()
        if not (is_match := self.matches(logged, found)):
            self.bound = before
        return is_match

    def matches(self, logged: Any, found: Any) -> bool:
        if id(logged) in self._state:
            if not isinstance(found, Tensor) or id(found) in self._traced:
                return False
            is_alike = (found.shape, found.dtype) == (logged.shape, logged.dtype)
            return is_alike and self.bound.setdefault(id(logged), found) is found
        if logged is found:
            return True
        if isinstance(logged, list | tuple) and isinstance(found, list | tuple):
            return len(logged) == len(found) and all(map(self.matches, logged, found))
        is_plain = isinstance(logged, int | float | complex | str | slice | torch.device)
        return is_plain and repr(logged) == repr(found) and "tensor" not in repr(logged)
