"""What a forward pass shows that its graph does not: its constants, and its batch statistics."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from backsweep._tape_context import TapeObserver, record_recomputation
from backsweep._torch import probe, tree_leaves
from backsweep.per_sample.coupling._batch_norm import BATCH_NORMS, BatchNormCall, read_call
from backsweep.per_sample.coupling._constants import Constants, tensors_in

SEES_BATCH_NORM = "TorchFunctionMode, for batch norm"


class ForwardObserver(TapeObserver):
    """Sees this thread's calls of torch while it is entered. It keeps no activation alive."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.constants = model, Constants(model)
        self.batch_norms: list[BatchNormCall] = []
        # Any of them may yet have `retain_grad` called, after the block too.
        self._activations: dict[int, weakref.ref[torch.Tensor]] = {}

    @contextlib.contextmanager
    def keeping_retained_grads(self) -> Iterator[None]:
        """Undo what backward passes add to the activations that had `retain_grad` called."""
        with contextlib.ExitStack() as stack:
            for tensor in (each() for each in self._activations.values()):
                if tensor is not None and tensor.retains_grad and (node := tensor.grad_fn):
                    stack.callback(setattr, tensor, "grad", tensor.grad)
                    # A batched pass leaves a gradient that the next pass could not add to.
                    stack.enter_context(node.register_prehook(functools.partial(_clear, tensor)))
                    tensor.grad = None
            yield

    def is_constant(self, value: object) -> bool:
        return all(
            self.constants.holds(leaf)
            if isinstance(leaf, torch.Tensor)
            else isinstance(leaf, int | float | complex | None)
            for leaf in tree_leaves(value)
        )

    def make_constant(self, value: object) -> None:
        for tensor in tensors_in(value):
            self.constants.add(tensor)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        name = getattr(function, "__name__", "")
        if name == "__get__" and not isinstance(result, torch.Tensor):  # a shape, most often
            return result
        record_recomputation()  # for a compiled module, which runs eagerly now
        name = name.partition(".")[0]  # without an operator's overload
        if name in BATCH_NORMS and (call := read_call(function, name, args, kwargs, result)):
            self.batch_norms.append(call)
        for each in *args, *(result if type(result) is tuple else (result,)):
            if type(each) is torch.Tensor:
                self._activations[id(each)] = weakref.ref(each)
        self.constants.follow(name, args, kwargs, result)
        return result


def _clear(tensor: torch.Tensor, _: object) -> None:
    tensor.grad = None


@probe(SEES_BATCH_NORM)
def _sees_batch_norm() -> bool:
    norm = nn.BatchNorm1d(1, affine=False, track_running_stats=False)
    with ForwardObserver(norm) as observer:
        norm.forward(torch.ones(2, 1))
    return bool(observer.batch_norms)
