"""A forward sweep whose output is known already, with the derivatives of any other."""

import dataclasses
from typing import Any

from torch import Tensor

from backsweep import _torch
from backsweep.kernels import CELLS, Inputs, Schedule, rebuild_trajectory
from backsweep.recurrence._operators import Plan, Tensors
from backsweep.recurrence._rules import ForwardSweep


@dataclasses.dataclass
class _Known(Plan):
    output: Tensor = dataclasses.field(kw_only=True)


class _RebuiltSweep(ForwardSweep):
    @classmethod
    def forward(cls, *arguments: Any) -> Tensors:
        plan, (schedule, inputs) = arguments[0], cls.operator.split(arguments[1:])
        kernels, cell = plan.kernels(inputs.x.device), CELLS[plan.cell]
        return tuple(
            rebuild_trajectory(
                kernels, cell, plan.reverse, plan.batch, schedule, inputs, plan.output
            )
        )


def rebuild_recurrence(
    plan: Plan, schedule: Schedule, inputs: Inputs, y: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Do what `run_recurrence` does, given its `y`. No transform may apply to the arguments."""
    known = _Known(*plan.arguments(), output=y.detach())
    y, h_n, c_n, *_ = _torch.apply_untransformed(_RebuiltSweep, known, *schedule, *inputs)
    return y, h_n, c_n
