"""A recorded event as a differentiable function: its time, and its affect.

Every sensitivity differentiates these two with autograd, which gives all the terms of the adjoint's
jump, on the state's device.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep.ode._autodiff._implicit_function import differentiable_root
from backsweep.ode._autodiff._row_derivatives import row_gradients
from backsweep.ode._events._location import Path
from backsweep.ode._host_sync import largest
from backsweep.ode._indexing import RowFunction, select
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._system import System

Fired: TypeAlias = Mapping[int, bool]  # the priorities that fired, and whether in every row


class RecordedRoot(NamedTuple):
    """Where in its step each row's condition crossed zero, and how fast, if it is `located`."""

    offset: Tensor
    rate: Tensor
    located: Tensor


class RecordedEvent(NamedTuple):
    fired: Fired
    priority: Tensor  # [B]
    t: Tensor  # [B], in solver time
    values: Mapping[int, Tensor]  # [B, ...], by priority
    crossed: Tensor | None = None  # [B, K]: what the affect of a vector of conditions is given

    def root_offset(
        self, system: System, path: Path, offset: Tensor, rate: Tensor, order: int
    ) -> Tensor:
        """Return `offset`, moving so as to keep each row's condition at its value along `path`.

        Args:
            rate: of the condition along the path, or 0 in rows whose offset is to stay as it is.
                It is infinite for a jump at a fixed time.
        """
        conditions = {}
        for each, everywhere in self.fired.items():
            if each < system.monitored:
                condition = system.crossing(each)
                if not (everywhere or system.skips_idle_rows):
                    condition = _only_for(condition, self.priority == each, *path(offset))
                conditions[each] = condition
        if not conditions:
            return offset

        is_fixed = rate == torch.inf

        def residual(offset: Tensor) -> Tensor:
            point, values = path(offset), torch.zeros_like(offset)
            for each, condition in conditions.items():
                values = torch.where(self.priority == each, condition(*point), values)
            return torch.where(is_fixed, point[0], values)

        step = torch.where(is_fixed, -1, torch.where(rate == 0, 0, -1 / rate))
        return differentiable_root(offset, residual, step.mul, order)

    def affect(self, system: System, t: Tensor, u: Tensor) -> Tensor:
        after = u
        for each, everywhere in self.fired.items():
            if (affect := system.callbacks[each].affect) is not None:
                inputs = [t, u, self.values[each]] if each in self.values else [t, u]
                if self.crossed is not None and (width := system.callbacks[each].width):
                    inputs.append(self.crossed[:, :width])
                if everywhere:
                    return affect(*inputs)
                rows = self.priority == each
                guarded = affect if system.skips_idle_rows else _only_for(affect, rows, *inputs)
                after = select(rows, guarded(*inputs), after)
        return after


def which_fired(events: Sequence[tuple[Tensor, Sequence[int]]]) -> list[Fired]:
    """For each pair of the rows' priorities and the candidates among them, with one wait."""
    rows = [priority == each for priority, candidates in events for each in candidates]
    flags = largest(*rows, *(~each for each in rows)) if rows else []
    pairs = iter(zip(flags[: len(rows)], flags[len(rows) :], strict=True))
    return [
        {each: not others for each, (some, others) in zip(candidates, pairs, strict=False) if some}
        for _, candidates in events
    ]


def value_slots(
    problem: Problem, fired: Fired, priority: Tensor, slot: Tensor
) -> dict[int, Tensor]:
    """Return where each row reads the values of the callbacks that fired, [B, 1]."""
    return {n: (slot * (priority == n)).unsqueeze(1) for n in fired if n in problem.values}


def _only_for(
    function: RowFunction, rows: Tensor, t: Tensor, u: Tensor, *values: Tensor
) -> RowFunction:
    """Keep the other rows from spoiling a shared gradient, as a zero cotangent times NaN would.

    They are given constants: their own, or another row's if the function is singular at those.
    """
    constants = [value.detach() for value in values]
    results = row_gradients(lambda t, u: function(t, u, *constants), t, u)
    is_sound = torch.cat([each.reshape(len(t), -1).isfinite() for each in results], 1).all(1)
    own = torch.arange(len(t), device=t.device)
    source = torch.where(is_sound, own, rows.int().argmax())
    spares = [each.detach()[source] for each in (t, u, *values)]
    return lambda *inputs: function(*map(select, [rows] * len(spares), inputs, spares))
