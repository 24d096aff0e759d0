"""`trace`: check the guards of the last recording at a site, and record again if they fail."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backsweep import _torch
from backsweep.compiler.ir._graph import RowGraph, Unsupported
from backsweep.compiler.tracing._graph_builder import NUMBERS
from backsweep.compiler.tracing._guards import GuardRecorder, Guards
from backsweep.compiler.tracing._recorder import Recorder, Recording
from backsweep.compiler.tracing._unbatching import Translation, Translator
from backsweep.compiler.tracing.effects._snapshot import Snapshot

_T = TypeVar("_T")


class TracedFunction(NamedTuple):
    """A user's function as a graph, and the tensors that it captures in this call."""

    graph: RowGraph
    arguments: Sequence[Tensor]  # [B or 1, n]
    weights: Sequence[Tensor]  # [k, m]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.arguments, *self.weights]

    def with_tensors(self, tensors: Sequence[Tensor]) -> Self:
        count = len(self.arguments)
        return type(self)(self.graph, tensors[:count], tensors[count:])

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """Run in plain torch. The results are [B, n]."""
        return self.graph(inputs, self.arguments, lambda x, i, _: x @ self.weights[i])


def check_not_intercepted() -> None:
    if _torch.is_intercepted():
        raise Unsupported("it runs under a torch.func transform, forward mode or a tracer")


def trace(
    function: Callable[..., Sequence[Tensor]],
    site: object,
    *inputs: Tensor,
    snapshot: Snapshot | None = None,
) -> TracedFunction:
    """Call `function`, whose inputs and results have the batch first.

    The graph has the right derivatives only if this call is in grad mode.

    Args:
        site: the user's own function or module behind it, as a hint to where it was seen before.
            It may be paired with a name, if several functions are made of it.
        snapshot: of the state that `site` reaches, unless the function is known to leave it alone.

    Raises:
        Unsupported: if it is not a pure function of each row, or uses what has no kernel.
    """
    check_not_intercepted()
    device = inputs[0].device
    kinds = ((each.shape, each.dtype) for each in inputs)
    site, role = site if type(site) is tuple else (site, None)
    code: Any = getattr(site, "__code__", None) or type(site)
    entry = _cache_entry(code, role, torch.get_default_dtype(), torch.is_grad_enabled(), *kinds)
    mode = _outside_inference_mode if torch.is_inference_mode_enabled() else contextlib.nullcontext
    with mode(), _torch.own_saved_tensors():
        guards, translation, numbers = entry[0]
        captures = guards and guards.check(function)
        if guards and snapshot and (captures is None or snapshot.find_leak(lambda x: x.is_meta)):
            snapshot.restore()
            captures = None
        if captures is None:
            try:
                _torch.require_wrappers()  # Symbolic tensors are wrapper subclasses.
                captures, entry[0] = _record(function, inputs, snapshot)
            except _torch.UnsupportedTorchError as error:
                raise Unsupported(f"it raised {error!r} when recorded") from error
            _, translation, numbers = entry[0]

    arguments = [
        numbers if each.capture == NUMBERS else each.apply(captures[each.capture], device)
        for each in translation.arguments
    ]
    weights = [captures[at].T if flips else captures[at] for at, flips in translation.weights]
    if any(weight.device != device for weight in weights):  # A kernel would read a bare address.
        raise Unsupported(f"it multiplies by a tensor that is not on {device}")
    return TracedFunction(translation.graph, arguments, weights)


def _record(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], snapshot: Snapshot | None
) -> tuple[list[Tensor], tuple[Guards | None, Translation, Tensor]]:
    leaves = [each.detach().clone(memory_format=torch.contiguous_format) for each in inputs]
    for leaf in leaves:
        leaf.requires_grad = leaf.is_floating_point() and torch.is_grad_enabled()
    guard_recorder = GuardRecorder(recorder := Recorder())
    recording = recorder.record(functools.partial(guard_recorder.run, function), leaves)
    if snapshot and (leak := snapshot.find_leak(recorder.depends)):
        raise Unsupported(str(leak))
    translation = _translated(recording)
    if isinstance(translation, str):
        raise Unsupported(translation)
    numbers = leaves[0].new_tensor([recorder.numbers], dtype=torch.float64)
    return recorder.captures, (guard_recorder.finish(), translation, numbers)


@functools.lru_cache(256)
def _cache_entry(*key: object) -> list[tuple[Guards | None, Any, Any]]:
    """Return a list whose one item is the last recording at a site."""
    return [(None, None, None)]


@functools.lru_cache(256)
def _translated(recording: Recording) -> Translation | str:
    try:
        return outside_modes(Translator, recording).translation
    except Unsupported as reason:
        return str(reason)


def outside_modes(function: Callable[..., _T], *arguments: Any) -> _T:
    """Call on a new thread, which has none of the caller's modes, hooks and default device."""
    thread = ThreadPoolExecutor(1)
    try:
        return thread.submit(function, *arguments).result()
    finally:
        thread.shutdown(wait=False)  # Ctrl-C must not wait for it.


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """Keep the grad mode, on which a function may branch."""
    has_grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_grad), _WithoutInferenceTensors():
        yield


class _WithoutInferenceTensors(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def savable(value: Any) -> Any:
            return value.clone() if isinstance(value, Tensor) and value.is_inference() else value

        call = args, kwargs or {}
        args, kwargs = _torch.tree_map(savable, call, is_leaf=_torch.is_opaque_to_torch)
        return function(*args, **kwargs)
