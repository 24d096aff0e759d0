"""A scan as it stands in an autograd graph, for code that wants its adjoint itself."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from torch import Tensor

from backsweep import _torch
from backsweep.compiler import Scan
from backsweep.recurrence._operators import Tensors
from backsweep.recurrence.traced._rules import Adjoint, ScanSweep, primals_in


class ScanNode:
    """The values that a node of `ScanSweep` has saved, read once. Each input has an edge."""

    @staticmethod
    def matches(node: Any) -> bool:
        return _torch.function_of(node) is ScanSweep

    def __init__(self, node: Any) -> None:
        self._node, self._config = node, node.config
        self.scan: Scan = node.config.scan
        self.primals = primals_in(node.config, saved := node.saved_tensors)
        self.inputs: Sequence[Tensor] = saved[: len(self.scan.ranks)]
        self.has_groups = tuple(each.ndim for each in self.inputs) != self.scan.ranks
        self.steps, self.batch, _ = self.inputs[0].shape[-3:]

    def adjoint(self, cotangents: Tensors, wanted: Collection[int]) -> Adjoint | None:
        self._config.check(cotangents)
        return Adjoint.of(self.scan, self.primals, self._config.with_gaps(cotangents), wanted)

    @contextlib.contextmanager
    def replaced_by(self, stand_in: Callable[[Tensors, Sequence[bool]], Tensors]) -> Iterator[None]:
        """Have `stand_in(cotangents, wanted)` give the gradients of the inputs."""
        self._node.stand_in = stand_in
        try:
            yield
        finally:
            del self._node.stand_in
