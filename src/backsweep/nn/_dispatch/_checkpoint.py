"""`checkpoint=`: a loop over time in segments, each of which the backward pass computes again.

With T steps and a segment of K, the graph holds T / K states, and one segment's values at a time.
That is the scheme of Chen et al., "Training Deep Nets with Sublinear Memory Cost", 2016.
"""

import contextlib
import contextvars
import functools
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from backsweep import _torch
from backsweep._tape_context import is_recording, without_observers
from backsweep.kernels import backend, requested_backend
from backsweep.nn._inputs._nested import filled, map_tensors, tensors_of

_Run: TypeAlias = Callable[[int, int, Any], tuple[Any, Any]]


def read_checkpoint(every: object) -> int | None:
    """Check the argument `checkpoint`."""
    if every is None:
        return None
    advice = "Pass about the square root of the number of steps, or None to keep every step."
    if isinstance(every, bool) or not isinstance(every, numbers.Integral):
        raise TypeError(
            f"checkpoint is {every!r}, but must be an integer: the steps between two kept states. "
            + advice
        )
    if int(every) < 1:
        raise ValueError(f"checkpoint is {every}, but must be at least 1. {advice}")
    return int(every)


def can_checkpoint() -> bool:
    """Whether a graph is being built whose saved values may be dropped and computed again.

    A transform is over by then, and a tape reads all the values at once. A checkpoint around the
    call must get the same graph from both its runs, and the second may be under a transform.
    """
    return torch.is_grad_enabled() and not (
        _torch.is_intercepted() or is_recording.get() or _torch.is_checkpointing()
    )


def run_checkpointed(
    run: _Run, steps: int, every: int, state: Any, reads: Sequence[Tensor], module: object = None
) -> tuple[Any, Any]:
    """Return the outputs of all steps, joined along axis 0, and the last state.

    The segments are the same where not `can_checkpoint()`, so that random draws are too.

    Args:
        run: `run(start, stop, state) -> (outputs, state)`, of nested tensors. It should take its
            input from `x.split(every)`: the backward pass of each `x[start:stop]` fills all of `x`.
        steps: at least 1.
        reads: the tensors that `run` closes over, other than `module`'s. Random draws are repeated
            on the CPU and on the device of the first.
        module: if it is one that `run` calls, it is shown to the second run as it was in the first.
    """
    saves, pieces = can_checkpoint(), []
    modules = list(module.modules()) if isinstance(module, nn.Module) else []
    first_run = None
    for start in range(0, steps, every):
        segment = functools.partial(run, start, min(start + every, steps))
        if saves:
            first_run = _FirstRun(reads, modules, first_run)
            outputs, state = _checkpointed(segment, state, reads[0], first_run)
        else:
            outputs, state = segment(state)
        pieces.append(outputs)
    return map_tensors(lambda *parts: torch.cat(parts), *pieces), state


class _FirstRun:
    """What a segment began with. Torch's checkpoint restores only autocast and random state."""

    def __init__(
        self, reads: Sequence[Tensor], modules: list[nn.Module], earlier: "_FirstRun | None"
    ) -> None:
        self.context, self._backend = contextvars.copy_context(), requested_backend()
        self._modules, self._members = modules, list(map(_members_of, modules))
        read = [*reads, *(p for _, own, _ in self._members for p in own.values() if p is not None)]
        self._versions = [(tensor, _version(tensor)) for tensor in read]
        # A cell may update its buffers. Segments share the copies of those that it did not.
        self._copies: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        for _, _, buffers in self._members:
            for name, buffer in buffers.items():
                if buffer is not None:
                    key = id(buffer), _version(buffer)
                    known = None if earlier is None else earlier._copies.get(key)
                    self._copies[key] = known or (buffer, buffer.clone())
                    buffers[name] = self._copies[key][1]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        for tensor, version in self._versions:
            if _version(tensor) != version:
                raise RuntimeError(
                    f"A tensor of shape {list(tensor.shape)} has been modified by an inplace "
                    "operation since the forward pass, which checkpoint= must now repeat. Change "
                    "parameters and inputs after the backward pass, or change a clone."
                )
        present = list(map(_members_of, self._modules))
        try:
            for module, (training, own, buffers) in zip(self._modules, self._members, strict=True):
                _set_members(module, training, own, map_tensors(Tensor.clone, buffers))
            with backend(self._backend):
                yield
        finally:
            for module, members in zip(self._modules, present, strict=True):
                _set_members(module, *members)


def _checkpointed(
    segment: Callable[[Any], tuple[Any, Any]], state: Any, like: Tensor, first_run: _FirstRun
) -> Any:
    form, is_repeat = map_tensors(lambda _: like, state), False

    def again(parts: Sequence[Tensor]) -> None:
        with first_run.restored():
            segment(filled(form, parts))

    def call(_: Tensor, *parts: Tensor) -> Any:
        if not is_repeat:
            return segment(filled(form, parts))
        # The backward pass may be batched, or in inference mode, or inside a tape's block.
        with _torch.outside_vmaps(), torch.inference_mode(False), without_observers():
            return first_run.context.copy().run(again, parts)

    # Torch finds the device, for autocast and random state, among the arguments.
    result = checkpoint(call, like.new_empty(0), *tensors_of(state), use_reentrant=False)
    is_repeat = True
    return result


def _members_of(module: nn.Module) -> tuple[bool, dict[str, Any], dict[str, Any]]:
    parameters, buffers, _ = _torch.member_tables(vars(module))
    return module.training, dict(parameters.items()), dict(buffers.items())


def _set_members(module: nn.Module, training: bool, *members: dict[str, Any]) -> None:
    module.training = training
    for table, values in zip(_torch.member_tables(vars(module)), members, strict=False):
        for name, value in values.items():
            table[name] = value


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else _torch.version(tensor)
