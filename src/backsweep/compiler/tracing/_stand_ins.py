"""Recording under `torch.func` or forward mode, whose tensors the recorder cannot read.

The transforms are suspended. A call that involves the inputs gets a plain stand-in for each of the
transforms' tensors, and afterwards the captures are made again of the real ones. Any other call
runs under the transforms, unrecorded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backsweep import _torch
from backsweep._devices import RandomState, without_autocast
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.ir._operators import tensors_in
from backsweep.compiler.tracing._captures import UnknownOrigin
from backsweep.compiler.tracing._guards import QUERIES, writes_in_place
from backsweep.compiler.tracing._recorder import Recorder, can_require_grad


def plain_like(tensor: Tensor) -> Tensor:
    """Return the values of `tensor`, or under `vmap` zeros. No transform may be running."""
    values = _torch.untransformed(tensor).detach()
    return values if values.ndim == tensor.ndim else values.new_zeros(tensor.shape)


class StandIns(TorchFunctionMode):
    def __init__(self, recorder: Recorder, resume: _torch.Resume) -> None:
        super().__init__()
        self._recorder, self._resume, self._is_forward = recorder, resume, _torch.in_dual_level()
        self._originals: list[Tensor] = []
        self.by_original: dict[int, Tensor] = {}  # by the id of the original

    def run(self, function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Sequence[Tensor]:
        state = RandomState(inputs[0].device)
        with self:
            results = function(*inputs)
        with _torch.unrecorded():
            if state.has_changed():
                state.restore()
                raise Unsupported("it draws random numbers for a tensor of a torch.func transform")
        return list(map(self._stand_in, results))

    def originals(self, captures: Sequence[Tensor]) -> list[Tensor]:
        """Return what `captures` would have been without stand-ins. The transforms must run."""
        places = {id(each): place for place, each in enumerate(self.by_original.values())}

        def original(capture: Tensor) -> Tensor:
            provenance = self._recorder.provenance
            try:
                return provenance.recipe(capture, places, set(), or_as_is=True)(self._originals)  # type: ignore[no-any-return]
            except UnknownOrigin:
                return capture

        with without_autocast():
            return list(map(original, captures))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        tensors = tensors_in([*args, *kwargs.values()])
        if function in QUERIES:
            return function(*args, **kwargs)
        with _torch.unrecorded():
            foreign = [each for each in tensors if _torch.is_foreign(each)]
        is_dependent = any(_torch.is_plain(each) and recorder.depends(each) for each in tensors)
        in_custom = _torch.in_custom_forward()
        if is_dependent and self._is_forward and not (torch.is_grad_enabled() or in_custom):
            recorder.stop("it uses torch.no_grad(), which does not stop forward mode")
        if not foreign:
            return function(*args, **kwargs)
        if in_custom:
            recorder.stop("it passes a tensor of a torch.func transform to an autograd.Function")
        is_seen = is_dependent and not any(tensors[0] is each for each in foreign)
        if writes_in_place(function, kwargs) and not is_seen:
            recorder.stop("it writes to a tensor of a torch.func transform, or copies one in place")
        if not is_dependent:
            with _torch.unrecorded(), self._resume():
                return function(*args, **kwargs)
        reads = recorder.reads
        call = _torch.tree_map(self._stand_in, (args, kwargs), is_leaf=_torch.is_opaque_to_torch)
        result = function(*call[0], **call[1])
        if recorder.reads > reads and any(_is_mapped(x) or can_require_grad(x) for x in foreign):
            recorder.refuse("it reads the values of a tensor of a torch.func transform")
        return self._without_stand_ins(result)

    def _without_stand_ins(self, result: Any) -> Any:
        """A result such as that of `k.expand_as(x)` may next meet a real tensor, unrecorded."""
        with _torch.unrecorded():
            if all(map(self._recorder.depends, tensors_in([result]))):
                return result
            with self._resume():
                return _torch.tree_map(
                    lambda x: self.originals([x])[0] if isinstance(x, Tensor) else x, result
                )

    def _stand_in(self, value: Any) -> Any:
        with _torch.unrecorded():
            if not (isinstance(value, Tensor) and _torch.is_foreign(value)):
                return value
            if id(value) not in self.by_original:
                with torch.no_grad():
                    plain = plain_like(value).clone(memory_format=torch.contiguous_format)
                self.by_original[id(value)] = plain.requires_grad_(can_require_grad(plain))
                self._originals.append(value)
        return self.by_original[id(value)]


def _is_mapped(tensor: Tensor) -> bool:
    return _torch.untransformed(tensor).ndim != tensor.ndim
