"""What a back end is given: a kernel's body, with the tensors and functions that it runs on."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from backsweep.compiler.autodiff._bound_function import BoundFunction
from backsweep.compiler.ir._builder import Buffer, KernelBuilder
from backsweep.compiler.ir._program import ScalarProgram
from backsweep.compiler.tracing._trace import TracedFunction


class Binder(Protocol):
    """Meets a kernel's tensors in order. `KernelBuilder` numbers them; a runtime passes them."""

    def buffer(self, tensor: Tensor, is_indexed: bool) -> Any: ...

    def gradient_buffer(self, argument: Tensor) -> Any: ...

    def matrix(self, weight: Tensor, is_trained: bool) -> Any: ...


class KernelSpec(NamedTuple):
    """`body(builder, settings, buffers by name, functions)` must depend on nothing else.

    Attributes:
        settings: with a `repr` that is the same in every process.
        per_row: the buffers [B or 1] or [B or 1, n].
        indexed: the buffers [B or 1, N] or [B or 1, N, n]. A kernel serves every B and N.
        wanted: for each function, which of its `tensors` get a gradient.
        key: stands for `signature`, for a caller that launches several specs of one form.
    """

    title: str
    body: Callable[[KernelBuilder, Any, Mapping[str, Buffer], Sequence[BoundFunction]], None]
    settings: Hashable
    batch: int
    dtype: torch.dtype  # of most of the work
    per_row: Mapping[str, Tensor]
    indexed: Mapping[str, Tensor]
    functions: Sequence[TracedFunction]
    wanted: Sequence[Sequence[bool]] | None = None
    key: Hashable = None

    def with_buffers(self, per_row: Mapping[str, Tensor], indexed: Mapping[str, Tensor]) -> Self:
        return self._replace(
            per_row={**self.per_row, **per_row}, indexed={**self.indexed, **indexed}
        )

    def signature(self) -> Hashable:
        """Return all that decides the code."""
        return self.key or (
            self.body.__module__,
            self.body.__qualname__,
            self.settings,
            self.dtype,
            *((name, each.dtype, each.shape[1:]) for name, each in self.per_row.items()),
            *((name, each.dtype, each.shape[2:]) for name, each in self.indexed.items()),
            *(function.graph.digest for function in self.functions),
            *((t.dtype, t.shape[1]) for each in self.functions for t in each.arguments),
            *((t.dtype, t.shape) for each in self.functions for t in each.weights),
            self.wanted and tuple(map(tuple, self.wanted)),
        )

    def bind(self, binder: Binder) -> tuple[dict[str, Any], list[Any]]:
        """Return the buffers by name, and each function's arguments for `BoundFunction`."""
        buffers = {name: binder.buffer(each, False) for name, each in self.per_row.items()}
        buffers |= {name: binder.buffer(each, True) for name, each in self.indexed.items()}
        bound = []
        for position, (graph, arguments, weights, *_) in enumerate(self.functions):
            count = len(arguments)
            wanted = self.wanted[position] if self.wanted else [False] * (count + len(weights))
            read = [binder.buffer(each, False) for each in arguments]
            gradients = {i: binder.gradient_buffer(arguments[i]) for i in range(count) if wanted[i]}
            bound.append((graph, read, gradients, [*map(binder.matrix, weights, wanted[count:])]))
        return buffers, bound

    def lower(self) -> ScalarProgram:
        """Run the body on symbolic tensors. Buffers are numbered as `bind` meets them."""
        buffers, bound = self.bind(builder := KernelBuilder())
        with torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
            functions = [BoundFunction(builder, *each) for each in bound]
            self.body(builder, self.settings, buffers, functions)
            for function in functions:
                function.store_gradients()
        builder.program.prune()
        return builder.program
