"""A user's function as a graph, and the tensors that it reads today."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backsweep import _torch
from backsweep.compiler.ir._graph import Gates, RowGraph, Unsupported
from backsweep.compiler.tracing._graph_builder import NUMBERS
from backsweep.compiler.tracing._guards import Script, Writer
from backsweep.compiler.tracing._recorder import Recorder, Transcript
from backsweep.compiler.tracing._unbatching import Translation, translate

_T = TypeVar("_T")


class TracedFunction(NamedTuple):
    graph: RowGraph
    arguments: Sequence[Tensor]  # [B or 1, n]
    weights: Sequence[Tensor]  # [k, m]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.arguments, *self.weights]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "TracedFunction":
        """Return the function with other `tensors`."""
        return TracedFunction(
            self.graph, tensors[: len(self.arguments)], tensors[len(self.arguments) :]
        )

    def __call__(self, *inputs: Tensor, gates: Gates | None = None) -> list[Tensor]:
        """Run in plain torch. The results are [B, n]."""
        return self.graph(inputs, self.arguments, self._multiply, gates)

    def _multiply(self, x: Tensor, place: int, rows: Tensor | None) -> Tensor:
        weight = self.weights[place]
        if rows is None:
            return x @ weight
        rows = rows.view(-1, 1, 1)
        return torch.where(rows, torch.where(rows, x, 0) @ weight, (x @ weight).detach())


class Observer(Protocol):
    """Looks after the Python state that a function may change."""

    def check(self, depends_on_inputs: Callable[[Tensor], bool]) -> str | None:
        """Return why the call that has just ended cannot stand, if it cannot."""

    def undo(self) -> None:
        """Take back a call that is about to be made again."""


def check_not_intercepted() -> None:
    if _torch.is_intercepted():
        raise Unsupported("it runs under a torch.func transform, forward mode or a tracer")


def check_device(tensors: Iterable[Tensor]) -> None:
    """Raise `Unsupported` unless there are kernels for the device of `tensors`."""
    for tensor in tensors:
        if not tensor.is_cpu:
            raise Unsupported(
                f"compile=True has kernels for the CPU only, and its tensors are on {tensor.device}"
                " (leave compile=True out, or move a small model to the CPU)"
            )


def trace(
    function: Callable[..., Sequence[Tensor]],
    site: object,
    *inputs: Tensor,
    observer: Observer | None = None,
) -> TracedFunction:
    """Call `function`, whose inputs and results have the batch first.

    The graph has the right derivatives only if this call is in grad mode.

    Args:
        site: the user's own function or module behind it, as a hint to where it was seen before.
            It may be paired with a name, if several functions are made of it.
        observer: needed unless the function is known to leave Python's state alone.

    Raises:
        Unsupported: if it is not a pure function of each row, or uses what has no kernel.
    """
    check_device(inputs)
    check_not_intercepted()
    device = inputs[0].device
    kinds = ((each.shape, each.dtype) for each in inputs)
    site, role = site if type(site) is tuple else (site, None)
    code: Any = getattr(site, "__code__", None) or type(site)
    shelf = _shelf(code, role, torch.get_default_dtype(), torch.is_grad_enabled(), *kinds)
    mode = _outside_inference_mode if torch.is_inference_mode_enabled() else contextlib.nullcontext
    with mode(), _torch.own_saved_tensors():
        script, translation, numbers = shelf[0]
        captures = script and script.rehearse(function)
        if script and observer and (captures is None or observer.check(lambda x: x.is_meta)):
            observer.undo()
            captures = None
        if captures is None:
            try:
                _torch.require_wrappers()  # The kernel is written on them.
                captures, shelf[0] = _record(function, inputs, observer)
            except _torch.UnsupportedTorchError as error:
                raise Unsupported(f"it raised {error!r} when recorded") from error
            _, translation, numbers = shelf[0]

    arguments = [
        numbers if recipe.capture == NUMBERS else recipe.apply(captures[recipe.capture], device)
        for recipe in translation.recipes
    ]
    weights = [captures[at].T if flips else captures[at] for at, flips in translation.weights]
    if any(weight.device != device for weight in weights):  # A kernel would read a bare address.
        raise Unsupported(f"it multiplies by a tensor that is not on {device}")
    return TracedFunction(translation.graph, arguments, weights)


def _record(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], observer: Observer | None
) -> tuple[list[Tensor], tuple[Script | None, Translation, Tensor]]:
    leaves = [each.detach().clone(memory_format=torch.contiguous_format) for each in inputs]
    for leaf in leaves:
        leaf.requires_grad = leaf.is_floating_point() and torch.is_grad_enabled()
    writer = Writer(recorder := Recorder())
    transcript = recorder.record(functools.partial(writer.run, function), leaves)
    if observer and (effect := observer.check(recorder.depends)):
        raise Unsupported(effect)
    translation = _translated(transcript)
    if isinstance(translation, str):
        raise Unsupported(translation)
    numbers = leaves[0].new_tensor([recorder.numbers], dtype=torch.float64)
    return recorder.captures, (writer.finish(), translation, numbers)


@functools.lru_cache(256)
def _shelf(*key: object) -> list[tuple[Script | None, Any, Any]]:
    """Return a place for the last recording at a site."""
    return [(None, None, None)]


@functools.lru_cache(256)
def _translated(transcript: Transcript) -> Translation | str:
    try:
        return outside_modes(translate, transcript)
    except Unsupported as obstacle:
        return str(obstacle)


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

        args, kwargs = _torch.tree_map(
            savable, (args, kwargs or {}), is_leaf=_torch.is_opaque_to_torch
        )
        return function(*args, **kwargs)
