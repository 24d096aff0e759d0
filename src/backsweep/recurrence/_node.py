"""A forward sweep as it stands in an autograd graph, for code that wants its adjoint itself."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from backsweep import _torch
from backsweep.kernels import InputTangents, Schedule, SweepInputs
from backsweep.recurrence._linearization import forward_gradients, hidden_value, primals_of
from backsweep.recurrence._operators import FORWARD, Tensors
from backsweep.recurrence._rules import AdjointSweep, ForwardSweep


class SweepNode:
    """The values that a node of `ForwardSweep` has saved, read once."""

    schedule: Schedule
    inputs: SweepInputs

    @staticmethod
    def matches(node: Any) -> bool:
        return _torch.function_of(node) is ForwardSweep

    def __init__(self, node: Any) -> None:
        self._node, tensors = node, node.saved_tensors
        self.schedule, self.inputs, self.result = FORWARD.split(tensors)
        self.has_groups = bool(FORWARD.group_shape(tensors[: len(FORWARD.ranks)]))
        self.cell, self.batch = node.cell, node.config.batch
        is_forced_elsewhere = node.config.backend in ("reference", "triton")
        self.is_compiled_for_cpu = self.inputs.x.is_cpu and not is_forced_elsewhere
        fields = (*Schedule._fields, *SweepInputs._fields)
        # The place of each argument among the node's edges.
        self.slots = {fields[position]: slot for slot, position in enumerate(node.present)}

    def adjoint(self, cotangents: Tensors) -> InputTangents:
        config = self._node.config.recording(self.inputs.weight_hr is not None)
        primals = primals_of(self.inputs, self.result)
        return AdjointSweep.run(config, self.schedule, primals, cotangents)  # type: ignore[no-any-return]

    def gradients(self, adjoint: InputTangents, wanted: SweepInputs) -> Tensors:
        return forward_gradients(self.cell, self.inputs, self.result, adjoint, wanted)

    def unprojected(self) -> Tensor:
        """Return what `weight_hr` multiplies, [N, H]."""
        return hidden_value(self.cell, primals_of(self.inputs, self.result))

    @contextlib.contextmanager
    def replaced_by(self, stand_in: Callable[[Tensors, SweepInputs], Tensors]) -> Iterator[None]:
        """Have `stand_in(cotangents, wanted)` give the gradients of the inputs."""
        self._node.stand_in = stand_in
        try:
            yield
        finally:
            del self._node.stand_in
