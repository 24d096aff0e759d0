"""The three sweeps as dispatcher operators, so that a tracer sees each as one node."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from backsweep.kernels import CELLS, Drive, Inputs, Point, Schedule, Trajectory, load_kernels
from backsweep.recurrence._autocast import without_autocast

Tensors: TypeAlias = Sequence[Tensor | None]

library = torch.library.Library("backsweep", "FRAGMENT")


@dataclasses.dataclass(frozen=True)
class Plan:
    """The arguments of a sweep that are not tensors."""

    cell: str
    backend: str
    batch: int
    reverse: bool
    record: bool = False  # also return what only the sweep's own derivatives need

    def recording(self, record: bool = True) -> "Plan":
        return Plan(self.cell, self.backend, self.batch, self.reverse, record)

    def arguments(self) -> tuple[str, str, int, bool, bool]:
        return self.cell, self.backend, self.batch, self.reverse, self.record


PLAN_SCHEMA = "str cell, str backend, SymInt batch, bool reverse, bool record"


def count_groups(sizes: Iterable[int]) -> int:
    """Return what group axes of these sizes broadcast to."""
    return next((size for size in sizes if size != 1), 1)


class Operator:
    """A sweep. It takes the fields of `parts` in a row, and returns those of `result`.

    Args:
        name: the kernel's.
        recorded: the results that are None unless the plan says `record`.
    """

    def __init__(
        self, name: str, parts: tuple[Any, ...], result: Any, recorded: tuple[str, ...] = ()
    ) -> None:
        self.name, self.parts, self.result, self.recorded = name, parts, result, recorded
        self.tensor_schema = ", ".join(
            f"Tensor? {part.__name__.lower()}_{field}" for part in parts for field in part._fields
        )
        library.define(f"{name}({PLAN_SCHEMA}, {self.tensor_schema}) -> Tensor[]")
        library.impl(name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"backsweep::{name}", self._fake, lib=library)
        self._dispatch: Callable[..., list[Tensor]] = getattr(torch.ops.backsweep, name).default

    def __call__(self, plan: Plan, tensors: Tensors) -> tuple[Tensor | None, ...]:
        results = iter(self._dispatch(*plan.arguments(), *tensors))
        return tuple(next(results) if self._returns(plan, f) else None for f in self.result._fields)

    def split(self, tensors: Tensors) -> list[Any]:
        """Gather a row of tensors into `parts`, and into a `result` if the row goes on."""
        parts, start = [], 0
        for part in (*self.parts, self.result):
            if start < len(tensors):
                parts.append(part._make(tensors[start : start + len(part._fields)]))
            start += len(part._fields)
        return parts

    def _returns(self, plan: Plan, field: str) -> bool:
        if field.startswith("c") and not CELLS[plan.cell].carries:
            return False
        return plan.record or field not in self.recorded

    def _allocate(self, plan: Plan, tensors: Tensors, given: Inputs | Point) -> list[Tensor | None]:
        cell, tokens = CELLS[plan.cell], given[0]
        groups = count_groups(tensor.shape[0] for tensor in tensors if tensor is not None)
        _, gate_width, outputs = given.weight_hh.shape
        units = gate_width // cell.gates
        widths = {"y": outputs, "h": outputs, "c": units, "z": units * cell.blocks}

        def allocate(field: str) -> Tensor:
            rows = plan.batch if field.endswith(("_0", "_n")) else tokens.shape[1]
            return tokens.new_empty(groups, rows, widths[field[0]])

        return [allocate(f) if self._returns(plan, f) else None for f in self.result._fields]

    def _fake(self, *arguments: Any) -> list[Tensor]:
        plan, tensors = Plan(*arguments[:5]), arguments[5:]
        results = self._allocate(plan, tensors, self.split(tensors)[1])
        return [result for result in results if result is not None]

    def _run(self, *arguments: Any) -> list[Tensor]:
        plan, tensors = Plan(*arguments[:5]), arguments[5:]
        schedule, given, *others = self.split(tensors)
        _check_operands(plan, schedule, given[0], tensors[len(schedule) :])
        out = self.result._make(self._allocate(plan, tensors, given))
        kernel = getattr(load_kernels(plan.backend), self.name)
        with without_autocast(given[0].device):
            kernel(CELLS[plan.cell], plan.reverse, schedule, given, *others, out)
        return [result for result in out if result is not None]


def _check_operands(plan: Plan, schedule: Schedule, tokens: Tensor, floats: Tensors) -> None:
    """Check what the layer cannot: values, and the tangents that autograd passes unchecked."""
    for tensor in floats:
        if tensor is not None and (tensor.dtype, tensor.device) != (tokens.dtype, tokens.device):
            raise ValueError(
                f"A {tensor.dtype} tangent on {tensor.device} reached a {tokens.dtype} layer on "
                f"{tokens.device}. Give each tangent the dtype and device of its tensor."
            )
    if schedule.batch_sizes is None:
        return
    sizes = schedule.batch_sizes[0].tolist() if len(schedule.batch_sizes) == 1 else []
    if not (
        sizes
        and sizes == sorted(sizes, reverse=True)
        and (sizes[0], sum(sizes)) == (plan.batch, tokens.shape[1])
        and sizes[-1] >= 0
    ):
        raise ValueError(
            f"The batch_sizes of this PackedSequence do not describe its {tokens.shape[1]} rows of "
            f"data in {plan.batch} sequences. Build it with pack_padded_sequence or pack_sequence; "
            "under vmap, pass a padded input and lengths= instead."
        )


FORWARD = Operator("forward", (Schedule, Inputs), Trajectory, recorded=("z", "h", "c"))
TANGENT = Operator("tangent", (Schedule, Point, Drive), Trajectory)
ADJOINT = Operator("adjoint", (Schedule, Point, Trajectory), Drive, recorded=("y", "c_out"))
