"""Whether a tape will read the graph that is being built, and which calls it is shown."""

import contextlib
import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple, ParamSpec, TypeAlias, TypeVar

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function

from backsweep._torch import Checkpoint, innermost_mode, running_checkpoint, without_innermost_mode

_P = ParamSpec("_P")
_T = TypeVar("_T")

_Wrapper: TypeAlias = Callable[[Callable[..., None]], Callable[..., None]]


class _Block(NamedTuple):
    in_present_state: _Wrapper
    checkpoints: weakref.WeakSet[Checkpoint]  # those that are wrapped, or surround the block


is_recording = contextvars.ContextVar("is_recording", default=False)
_block = contextvars.ContextVar[_Block | None]("recorded_block", default=None)


@contextlib.contextmanager
def recording(in_present_state: _Wrapper) -> Iterator[None]:
    """Build graphs for a tape.

    Args:
        in_present_state: makes a function run as it would now, in any thread and at any time.
    """
    around = weakref.WeakSet(filter(None, [running_checkpoint()]))
    flag, block = is_recording.set(True), _block.set(_Block(in_present_state, around))
    try:
        yield
    finally:
        is_recording.reset(flag)
        _block.reset(block)


def record_recomputation() -> None:
    """Have a checkpoint that began inside the recording recompute the graph that it builds now.

    It may recompute after the block, and on a GPU it does so in autograd's own thread.
    """
    if (block := _block.get()) is None or (checkpoint := running_checkpoint()) is None:
        return
    if checkpoint not in block.checkpoints:
        block.checkpoints.add(checkpoint)
        checkpoint.recompute_fn = block.in_present_state(checkpoint.recompute_fn)


class TapeObserver(TorchFunctionMode):
    """A tape's mode. It is kept out of our layers and solvers, which make many small calls."""

    def is_constant(self, value: object) -> bool:
        """Whether the tensors in `value` hold no data."""
        raise NotImplementedError

    def make_constant(self, value: object) -> None:
        """Note that the tensors in `value`, which were made unseen, hold no data."""
        raise NotImplementedError


@contextlib.contextmanager
def without_observers() -> Iterator[None]:
    """Hide what is no part of a forward pass from the tapes whose blocks it runs in."""
    with contextlib.ExitStack() as stack:
        while is_recording.get() and isinstance(innermost_mode(), TapeObserver):
            stack.enter_context(without_innermost_mode())
        yield


def holding_no_data(value: _T) -> _T:
    """Return `value`, whose tensors were made unseen, and tell a tape that they are constants."""
    if is_recording.get() and isinstance(mode := innermost_mode(), TapeObserver):
        mode.make_constant(value)
    return value


@dataclasses.dataclass
class _UnobservedSolve:
    """A solve that is hidden from `mode`."""

    mode: TapeObserver
    is_constant: bool  # so far
    is_seen: bool = False  # whether `mode` has seen a call of its field


_solve = contextvars.ContextVar[_UnobservedSolve | None]("unobserved_solve", default=None)


def as_one_call(function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call `function`, which a `TapeObserver` then sees in place of all that it calls."""
    if torch.compiler.is_compiling() or not is_recording.get():
        return function(*args, **kwargs)
    record_recomputation()
    if not isinstance(innermost_mode(), TapeObserver):
        return function(*args, **kwargs)
    return handle_torch_function(function, (), *args, **kwargs)


def unobserved(solve: Callable[[], _T], inputs: object, outputs: Callable[[_T], object]) -> _T:
    """Run `solve`, of which a `TapeObserver` sees only the calls that are `observed`.

    Its `outputs` are constants if its `inputs` and the results of those calls are.
    """
    if not is_recording.get():
        return solve()
    record_recomputation()
    if not isinstance(mode := innermost_mode(), TapeObserver):
        return solve()
    with without_innermost_mode():
        token = _solve.set(hidden := _UnobservedSolve(mode, mode.is_constant(inputs)))
        try:
            result = solve()
        finally:
            _solve.reset(token)
        if hidden.is_constant and hidden.is_seen:
            mode.make_constant(outputs(result))
        return result


def observed(field: Callable[..., _T], *args: object) -> _T:
    """Call the user's `field` in an `unobserved` solve. Our own modes must not see another."""
    if (hidden := _solve.get()) is None or innermost_mode() is not None:
        return field(*args)
    if hidden.is_constant:
        hidden.mode.make_constant(args)
    with hidden.mode:
        result = field(*args)
    hidden.is_constant = hidden.is_constant and hidden.mode.is_constant(result)
    hidden.is_seen = True
    return result
