"""A forward sweep whose output is known already, with the derivatives of any other."""

import dataclasses
from typing import Any

from torch import Tensor
from torch.nn import functional

from backsweep import _torch
from backsweep.kernels import (
    CELLS,
    Cell,
    Kernels,
    LinearScan,
    Lstm,
    Schedule,
    SweepInputs,
    Trajectory,
    combine_sides,
)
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
        return tuple(
            _reconstruct_trajectory(
                kernels, cell, config.reverse, config.batch, schedule, inputs, config.output
            )
        )


def reconstruct_recurrence(
    config: SweepConfig, schedule: Schedule, inputs: SweepInputs, y: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Do what `run_recurrence` does, given its `y`. No transform may apply to the arguments."""
    known = _KnownOutput(*config.arguments(), output=y.detach())
    y, h_n, c_n, *_ = _torch.apply_untransformed(_ReconstructedSweep, known, *schedule, *inputs)
    return y, h_n, c_n


def _reconstruct_trajectory(
    kernels: Kernels,
    cell: Cell,
    reverse: bool,
    batch: int,
    schedule: Schedule,
    inputs: SweepInputs,
    y: Tensor,
) -> Trajectory:
    """Return the result of the forward sweep whose output is `y`. All its tokens are live."""

    def scan(scale: Tensor | None, shift: Tensor, initial: Tensor | None) -> tuple[Tensor, Tensor]:
        results = shift.new_empty(shift.shape), shift.new_empty(batch, shift.shape[1])
        kernels.scan(reverse, schedule, LinearScan(scale, shift, initial, *results))
        return results

    h, h_n = scan(None, y, inputs.h_0)
    from_x = functional.linear(inputs.x, inputs.weight_ih, inputs.bias_ih)
    z = combine_sides(cell, from_x, functional.linear(h, inputs.weight_hh, inputs.bias_hh))
    c = c_n = None
    if isinstance(cell, Lstm):
        c, c_n = scan(*cell.carry_terms(*z.chunk(cell.blocks, -1)[:3]), inputs.c_0)
    elif cell.carries:
        c, c_n = h.clone(), h_n.clone()
    return Trajectory(y, h_n, c_n, z, h, c)
