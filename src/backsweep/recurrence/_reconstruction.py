"""A forward sweep, reconstructed from the output that a vendor's kernel gave for torch's cells.

With the output known, the products of all the steps are one, and only elementwise scans remain.
All the tokens must be live.
"""

import dataclasses
from typing import Any

from torch import Tensor
from torch.nn import functional

from backsweep import _torch
from backsweep.kernels._cells import CELLS, Lstm
from backsweep.kernels._gate_layout import combine_sides
from backsweep.kernels._interface import LinearScan, Schedule, SweepInputs
from backsweep.recurrence._operators import SweepConfig, Tensors
from backsweep.recurrence._rules import ForwardSweep


@dataclasses.dataclass
class _KnownOutput(SweepConfig):
    output: Tensor = dataclasses.field(kw_only=True)


class _ReconstructedSweep(ForwardSweep):
    @classmethod
    def forward(cls, *arguments: Any) -> Tensors:
        config, (schedule, inputs) = arguments[0], cls.operator.split(arguments[1:])
        kernels, cell = config.kernels(inputs.x.device), CELLS[config.cell]

        def scan(scale: Tensor | None, shift: Tensor, initial: Tensor | None) -> tuple[Tensor, ...]:
            results = shift.new_empty(shift.shape), shift.new_empty(config.batch, shift.shape[1])
            kernels.scan(config.reverse, schedule, LinearScan(scale, shift, initial, *results))
            return results

        h, h_n = scan(None, config.output, inputs.h_0)
        from_x = functional.linear(inputs.x, inputs.weight_ih, inputs.bias_ih)
        z = combine_sides(cell, from_x, functional.linear(h, inputs.weight_hh, inputs.bias_hh))
        c = c_n = None
        if isinstance(cell, Lstm):
            c, c_n = scan(*cell.carry_terms(*z.chunk(cell.blocks, -1)[:3]), inputs.c_0)
        elif cell.carries:  # a GRU, whose carry is its h
            c, c_n = h.clone(), h_n.clone()
        return config.output, h_n, c_n, z, h, c


def reconstruct_recurrence(
    config: SweepConfig, schedule: Schedule, inputs: SweepInputs, y: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Do what `run_recurrence` does, given its `y`. No transform may apply to the arguments."""
    known = _KnownOutput(*config.arguments(), output=y.detach())
    y, h_n, c_n, *_ = _torch.apply_untransformed(_ReconstructedSweep, known, *schedule, *inputs)
    return y, h_n, c_n
