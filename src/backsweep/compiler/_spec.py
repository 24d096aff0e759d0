"""A body, with all that it runs on."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from backsweep.compiler.autodiff._bound_function import BoundFunction
from backsweep.compiler.ir._builder import Buffer, KernelBuilder, Weight
from backsweep.compiler.tracing._trace import TracedFunction


class Memory(Protocol):
    """Gives a machine's view of a job's tensors."""

    def table(self, tensor: Tensor, has_slots: bool) -> Buffer: ...

    def total(self, argument: Tensor) -> Buffer: ...

    def weight(self, weight: Tensor, is_trained: bool) -> Weight: ...


class KernelSpec(NamedTuple):
    """`body(builder, settings, tables by name, functions)` must depend on nothing else.

    Attributes:
        settings: with a `repr` that is the same in every process.
        per_row: [B or 1] or [B or 1, n].
        indexed: [B or 1, N] or [B or 1, N, n]. A kernel serves every B and N.
        wanted: for each function, which of its `tensors` get a gradient.
        key: stands for `signature`, for a caller that launches several jobs of one form.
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

    def with_buffers(
        self, rows: Mapping[str, Tensor], tables: Mapping[str, Tensor]
    ) -> "KernelSpec":
        return self._replace(per_row={**self.per_row, **rows}, indexed={**self.indexed, **tables})

    def wanted_of(self, place: int) -> Sequence[bool]:
        return self.wanted[place] if self.wanted else [False] * len(self.functions[place].tensors)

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

    def bind(self, memory: Memory) -> tuple[dict[str, Buffer], list[Any]]:
        """Show `memory` every tensor in a fixed order, with totals in the order of `wanted`."""
        tables = {name: memory.table(each, False) for name, each in self.per_row.items()}
        tables |= {name: memory.table(each, True) for name, each in self.indexed.items()}
        parts = []
        for place, (graph, arguments, weights) in enumerate(self.functions):
            wanted = self.wanted_of(place)
            trained = wanted[len(arguments) :]
            read = [memory.table(each, False) for each in arguments]
            pairs = zip(arguments, wanted, strict=False)
            totals = [memory.total(each) if is_wanted else None for each, is_wanted in pairs]
            matrices = list(map(memory.weight, weights, trained))
            parts.append((graph, read, matrices, totals, trained))
        return tables, parts

    def drive(
        self, builder: KernelBuilder, tables: Mapping[str, Buffer], parts: Sequence[Any]
    ) -> None:
        with torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
            functions = [BoundFunction(builder, *each) for each in parts]
            self.body(builder, self.settings, tables, functions)
            for function in functions:
                function.finish()
