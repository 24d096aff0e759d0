"""A driver, with all that it runs on."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from backsweep.compiler.autodiff._bound_function import Bound
from backsweep.compiler.ir._builder import Machine, Table, Weight
from backsweep.compiler.tracing._trace import Function


class Memory(Protocol):
    """Gives a machine's view of a job's tensors."""

    def table(self, tensor: Tensor, has_slots: bool) -> Table: ...

    def total(self, argument: Tensor) -> Table: ...

    def weight(self, weight: Tensor, is_trained: bool) -> Weight: ...


class Job(NamedTuple):
    """`driver(machine, settings, tables by name, functions)` must depend on nothing else.

    Attributes:
        settings: with a `repr` that is the same in every process.
        rows: [B or 1] or [B or 1, n].
        tables: [B or 1, N] or [B or 1, N, n]. A kernel serves every B and N.
        wanted: for each function, which of its `tensors` get a gradient.
        key: stands for `signature`, for a caller that launches several jobs of one form.
    """

    title: str
    driver: Callable[[Machine, Any, Mapping[str, Table], Sequence[Bound]], None]
    settings: Hashable
    batch: int
    dtype: torch.dtype  # of most of the work
    rows: Mapping[str, Tensor]
    tables: Mapping[str, Tensor]
    functions: Sequence[Function]
    wanted: Sequence[Sequence[bool]] | None = None
    key: Hashable = None

    def with_more(self, rows: Mapping[str, Tensor], tables: Mapping[str, Tensor]) -> "Job":
        return self._replace(rows={**self.rows, **rows}, tables={**self.tables, **tables})

    def wanted_of(self, place: int) -> Sequence[bool]:
        return self.wanted[place] if self.wanted else [False] * len(self.functions[place].tensors)

    def signature(self) -> Hashable:
        """Return all that decides the code."""
        return self.key or (
            self.driver.__module__,
            self.driver.__qualname__,
            self.settings,
            self.dtype,
            *((name, each.dtype, each.shape[1:]) for name, each in self.rows.items()),
            *((name, each.dtype, each.shape[2:]) for name, each in self.tables.items()),
            *(function.graph.digest for function in self.functions),
            *((t.dtype, t.shape[1]) for each in self.functions for t in each.arguments),
            *((t.dtype, t.shape) for each in self.functions for t in each.weights),
            self.wanted and tuple(map(tuple, self.wanted)),
        )

    def bind(self, memory: Memory) -> tuple[dict[str, Table], list[Any]]:
        """Show `memory` every tensor in a fixed order, with totals in the order of `wanted`."""
        tables = {name: memory.table(each, False) for name, each in self.rows.items()}
        tables |= {name: memory.table(each, True) for name, each in self.tables.items()}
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

    def drive(self, machine: Machine, tables: Mapping[str, Table], parts: Sequence[Any]) -> None:
        with torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
            functions = [Bound(machine, *each) for each in parts]
            self.driver(machine, self.settings, tables, functions)
            for function in functions:
                function.finish()
