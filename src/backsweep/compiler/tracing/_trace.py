"""`trace`: check the guards of the last recording at a site, and record again if they fail."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backsweep import _torch
from backsweep.compiler._threads import outside_modes
from backsweep.compiler.ir._graph import RowGraph, Unsupported, apply_weight
from backsweep.compiler.tracing._cell_recorder import CellRecorder
from backsweep.compiler.tracing._custom_calls import Applied, check_linear
from backsweep.compiler.tracing._guards import GuardRecorder, Guards
from backsweep.compiler.tracing._recorder import Recorder, can_require_grad
from backsweep.compiler.tracing._recording import Draw, Recording
from backsweep.compiler.tracing._stand_ins import StandIns, plain_like
from backsweep.compiler.tracing.effects._snapshot import Snapshot
from backsweep.compiler.tracing.unbatching._graph_builder import NUMBERS
from backsweep.compiler.tracing.unbatching._translator import Translation, Translator

_Function: TypeAlias = Callable[..., Sequence[Tensor]]
_KIND = operator.attrgetter("shape", "dtype", "device")


class TracedFunction(NamedTuple):
    """A user's function as a graph, and the tensors that it captures in this call.

    Attributes:
        draws: a cell's random numbers, which are the graph's first inputs.
        checks_indices: whether a cell's graph has one more output, for an index out of range.
    """

    graph: RowGraph
    arguments: Sequence[Tensor]  # [B or 1, n], or in a solve tables [B or 1, N, m]
    weights: Sequence[Tensor]  # [k, m], or in a cell [blocks, k, m]
    draws: Sequence[Draw] = ()
    checks_indices: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.arguments, *self.weights]

    def with_tensors(self, tensors: Sequence[Tensor]) -> Self:
        count = len(self.arguments)
        return self._replace(arguments=tensors[:count], weights=tensors[count:])

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """Run in plain torch. The results are [B, n]."""
        return self.graph(inputs, self.arguments, functools.partial(apply_weight, self.weights))


def check_not_intercepted() -> None:
    if not _torch.is_only_transformed():
        raise Unsupported("it runs under a tracer")


def trace(
    function: _Function,
    site: object,
    *inputs: Tensor,
    snapshot: Snapshot | None = None,
    is_cell: bool = False,
    applied: list[Applied] | None = None,
) -> TracedFunction:
    """Call `function`, whose inputs and results have the batch first.

    The graph has the right derivatives only if this call is in grad mode or in forward mode.

    Args:
        site: the user's own function or module behind it, as a hint to where it was seen before.
            It may be paired with a name, if several functions are made of it, or be a list.
        snapshot: of the state that `site` reaches, unless the function is known to leave it alone.
        is_cell: whether it is for a scan, which can do more than a solve's kernels.
        applied: is set to the custom functions whose backward passes are in the graph.

    Raises:
        Unsupported: if it is not a pure function of each row, or uses what has no kernel.
    """
    transforms = _transforms(snapshot) if _torch.is_intercepted() else ()
    device, entry = inputs[0].device, _entry_for(site, is_cell, transforms, inputs)
    (guards, translation, numbers), first_node = entry[0], is_cell and _torch.serial_number()
    with tracing_context():
        customs: list[Applied] = []
        captures = guards and _check(guards, function, customs, bool(transforms))
        if guards and snapshot and (captures is None or snapshot.find_leak(lambda x: x.is_meta)):
            snapshot.restore()
            captures = None
        if captures is None:
            recorder = CellRecorder() if is_cell else Recorder()
            recording, captures, guards = record(recorder, function, inputs, snapshot)
            if isinstance(translation := _translated(recording), str):
                raise Unsupported(translation)
            with _torch.outside_func_transforms():  # It outlives them.
                numbers = torch.tensor([recorder.numbers], dtype=torch.float64, device=device)
            entry[0], customs = (guards, translation, numbers), recorder.applied
    if applied is not None:
        applied[:] = customs
    if is_cell:
        with _torch.outside_func_transforms():
            check_linear(list(map(_torch.untransformed, captures)), first_node)

    arguments = [
        numbers if each.capture == NUMBERS else each.apply(captures[each.capture], device)
        for each in translation.arguments
    ]
    weights = [each.apply(captures[each.capture]) for each in translation.weights]
    for weight in weights:
        if weight.device != device:  # A kernel would read a bare address.
            raise Unsupported(f"it multiplies by a tensor that is not on {device}")
    return TracedFunction(translation.graph, arguments, weights, *translation[3:])


def _transforms(snapshot: Snapshot | None) -> tuple[object, ...]:
    """Return what tells the running transforms from others, if a trace can run under them."""
    check_not_intercepted()
    is_forward = _torch.in_dual_level()
    if is_forward and snapshot and snapshot.reads_grad_mode and not torch.is_grad_enabled():
        raise Unsupported("it calls torch.is_grad_enabled(), in forward mode under torch.no_grad()")
    return is_forward, *_torch.func_transforms()


def tracing_context() -> contextlib.AbstractContextManager[object]:
    """Where a user's function is called other than for its result."""
    is_inference = torch.is_inference_mode_enabled()
    return _outside_inference_mode() if is_inference else _torch.own_saved_tensors()


def record(
    recorder: Recorder, function: _Function, inputs: Sequence[Tensor], snapshot: Snapshot | None
) -> tuple[Recording, list[Tensor], Guards | None]:
    """Return the recording of one call, its captures, and its guards if it has any."""
    try:
        _torch.require_wrappers()  # Symbolic tensors are wrapper subclasses.
        if _torch.is_intercepted():
            recording, captures, guards = _record_transformed(recorder, function, inputs)
        else:
            guard_recorder = GuardRecorder(recorder, {})
            guarded = functools.partial(guard_recorder.run, function)
            recording = recorder.record(guarded, list(map(_leaf, inputs)))
            captures, guards = recorder.captures, guard_recorder.finish()
    except _torch.UnsupportedTorchError as error:
        raise Unsupported(f"it raised {error!r} when recorded") from error
    if snapshot and (leak := snapshot.find_leak(recorder.depends)):
        raise Unsupported(str(leak))
    if snapshot and (queries := snapshot.queries & recorder.queries):
        raise Unsupported(f"it reads .{min(queries)} of what its inputs decide")
    return recording, captures, guards


def _record_transformed(
    recorder: Recorder, function: _Function, inputs: Sequence[Tensor]
) -> tuple[Recording, list[Tensor], Guards | None]:
    with _suspended() as resume:
        stand_ins, leaves = StandIns(recorder, resume), [_leaf(plain_like(x)) for x in inputs]
        guard_recorder = GuardRecorder(recorder, stand_ins.by_original)
        guarded = functools.partial(guard_recorder.run, function)
        recording = recorder.record(functools.partial(stand_ins.run, guarded), leaves)
        guards = guard_recorder.finish()
    for _, call in recorder.applied if _torch.in_dual_level() else ():
        if call.function.jvp is not torch.autograd.Function.jvp:
            name = call.function.__name__
            raise Unsupported(f"{name} has a jvp of its own, and kernels follow its backward")
    return recording, stand_ins.originals(recorder.captures), guards


def _check(
    guards: Guards, function: _Function, applied: list[Applied], is_transformed: bool
) -> list[Tensor] | None:
    """Return this call's captures, if it passes the guards."""
    if is_transformed:
        with _suspended() as resume:
            externals = guards.check(function, applied, resume)
    else:
        externals = guards.check(function, applied)
    return None if externals is None else guards.captures_of(externals)


@contextlib.contextmanager
def _suspended() -> Iterator[_torch.Resume]:
    """Forward mode ignores `no_grad`, and only in grad mode does a recording show what flows."""
    has_grad = torch.is_grad_enabled() or _torch.in_dual_level()
    with _torch.suspended_transforms() as resume, torch.set_grad_enabled(has_grad):
        yield resume


def _leaf(tensor: Tensor) -> Tensor:
    leaf = tensor.detach().clone(memory_format=torch.contiguous_format)
    return leaf.requires_grad_(can_require_grad(leaf) and torch.is_grad_enabled())


def _entry_for(
    site: object, is_cell: bool, transforms: object, inputs: Sequence[Tensor]
) -> list[Any]:
    site, role = site if type(site) is tuple else (site, None)
    parts = site if type(site) is list else [site]
    code: Any = tuple(getattr(each, "__code__", None) or type(each) for each in parts)
    narrow = _torch.is_autocasting() and torch.get_autocast_dtype(inputs[0].device.type)
    modes = is_cell, torch.get_default_dtype(), torch.is_grad_enabled(), narrow
    return _cache_entry(code, role, modes, transforms, *map(_KIND, inputs))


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


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """Keep the grad mode, on which a function may branch."""
    has_grad = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(has_grad),
        _WithoutInferenceTensors(),
        _torch.own_saved_tensors(),
    ):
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
