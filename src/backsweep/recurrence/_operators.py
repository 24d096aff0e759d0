"""The three sweeps as dispatcher operators, so that a tracer sees each as one node."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.kernels import CELLS, STATES, InputTangents, Schedule, SweepInputs, Trajectory
from backsweep.kernels._interface import VECTORS, Kernels, Primals, SweepSpec
from backsweep.kernels._selection import load_kernels
from backsweep.recurrence._autocast import without_autocast
from backsweep.recurrence._dropped_terms import call_with_rules, refuse_dropped_terms

Tensors: TypeAlias = Sequence[Tensor | None]

library = torch.library.Library("backsweep", "FRAGMENT")


@dataclasses.dataclass(slots=True)  # not a tuple, which torch.func would take apart
class SweepConfig:
    """The arguments of a sweep that are not tensors."""

    cell: str
    backend: str
    precision: torch.dtype  # that the operands of a recurrent product may be rounded to
    batch: int
    reverse: bool
    record: bool = False  # also return what only the sweep's own derivatives need

    def recording(self, record: bool = True) -> "SweepConfig":
        return SweepConfig(
            self.cell, self.backend, self.precision, self.batch, self.reverse, record
        )

    def arguments(self) -> tuple[str, str, torch.dtype, int, bool, bool]:
        return self.cell, self.backend, self.precision, self.batch, self.reverse, self.record

    def kernels(self, device: torch.device) -> Kernels:
        return load_kernels(self.backend, device, self.precision)


_SCHEMA = "str cell, str backend, ScalarType precision, SymInt batch, bool reverse, bool record"


def split_config(arguments: Sequence[Any]) -> tuple[SweepConfig, Tensors]:
    return SweepConfig(*arguments[:6]), arguments[6:]


@functools.cache
def _returned(result: Any, absent: tuple[str, ...], carries: bool) -> tuple[bool, ...]:
    return tuple(f not in absent and (carries or not f.startswith("c")) for f in result._fields)


class Operator:
    """A sweep. It takes the fields of `parts` in a row, and returns those of `result`.

    Args:
        name: the kernel's.
        parts: by their prefixes in the schema. Exported programs store those, so they never change.
        recorded: the results that are None unless the config says `record`.
    """

    def __init__(
        self, name: str, parts: dict[str, Any], result: Any, recorded: tuple[str, ...] = ()
    ) -> None:
        self.name, self.result, self.recorded = name, result, recorded
        records = *parts.values(), result
        bounds = itertools.accumulate((len(record._fields) for record in records), initial=0)
        self._spans = list(zip(records, itertools.pairwise(bounds), strict=True))
        fields = [(prefix, field) for prefix, part in parts.items() for field in part._fields]
        self.ranks = [1 if field in VECTORS else 2 for _, field in fields]  # without a group axis
        tensors = ", ".join(f"Tensor? {prefix}_{field}" for prefix, field in fields)
        library.define(f"{name}({_SCHEMA}, {tensors}) -> Tensor[]")
        library.impl(name, self._from_dispatcher, "CompositeExplicitAutograd")
        torch.library.register_fake(f"backsweep::{name}", self._fake, lib=library)
        self._operator: Callable[..., list[Tensor]] = getattr(torch.ops.backsweep, name).default

    def __call__(self, config: SweepConfig, tensors: Tensors) -> tuple[Tensor | None, ...]:
        results = iter(self._dispatch(*config.arguments(), *tensors))
        return tuple([next(results) if returned else None for returned in self._returns(config)])

    def split(self, values: Sequence[Any]) -> list[Any]:
        """Gather a row of values into `parts`, and into a `result` if the row goes on."""
        size = len(values)
        return [part._make(values[start:end]) for part, (start, end) in self._spans if start < size]

    def group_shape(self, tensors: Tensors) -> tuple[int, ...]:
        """Return `(G,)` if any of `tensors` has a group axis, else `()`."""
        for tensor, rank in zip(tensors, self.ranks, strict=True):
            if tensor is not None and tensor.ndim > rank:
                return (tensor.shape[0],)
        return ()

    def _dispatch(self, *arguments: Any) -> list[Tensor]:
        """Skip the dispatcher where it has nothing to do: it costs as much as a short sweep."""
        if _torch.are_bare(arguments[6:]) and not _torch.is_profiled():
            return self._run(*arguments)
        return call_with_rules(self._operator, *arguments)

    def _from_dispatcher(self, *arguments: Any) -> list[Tensor]:
        refuse_dropped_terms(self.name)
        return self._run(*arguments)

    def _returns(self, config: SweepConfig) -> tuple[bool, ...]:
        absent = () if config.record else self.recorded
        return _returned(self.result, absent, CELLS[config.cell].carries)

    def _allocate(
        self, config: SweepConfig, tensors: Tensors, given: SweepInputs | Primals
    ) -> list[Tensor | None]:
        cell, like, groups = CELLS[config.cell], given[0], self.group_shape(tensors)
        *_, gate_width, outputs = given.weight_hh.shape
        tokens, units = like.shape[-2], gate_width // cell.gates
        widths = {"y": outputs, "h": outputs, "c": units, "z": units * cell.blocks}
        return [
            like.new_empty((*groups, config.batch if field in STATES else tokens, widths[field[0]]))
            if returned
            else None
            for field, returned in zip(self.result._fields, self._returns(config), strict=True)
        ]

    def _fake(self, *arguments: Any) -> list[Tensor]:
        config, tensors = split_config(arguments)
        results = self._allocate(config, tensors, self.split(tensors)[1])
        return [result for result in results if result is not None]

    def _run(self, *arguments: Any) -> list[Tensor]:
        config, tensors = split_config(arguments)
        schedule, given, *others = self.split(tensors)
        _check_operands(config.batch, schedule, given[0], tensors[len(schedule) :])
        out = self.result._make(self._allocate(config, tensors, given))
        kernel = getattr(config.kernels(device := given[0].device), self.name)
        with without_autocast(device):
            kernel(SweepSpec(CELLS[config.cell], config.reverse, schedule), given, *others, out)
        return [result for result in out if result is not None]


def _check_operands(batch: int, schedule: Schedule, tokens: Tensor, floats: Tensors) -> None:
    """Check what the layer cannot: values, and the tangents that autograd passes unchecked."""
    dtype, device = tokens.dtype, tokens.device
    for tensor in floats:
        if tensor is not None and (tensor.dtype != dtype or tensor.device != device):
            raise ValueError(
                f"A {tensor.dtype} tangent on {tensor.device} reached a {tokens.dtype} layer on "
                f"{tokens.device}. Give each tangent the dtype and device of its tensor."
            )
    if schedule.batch_sizes is not None:
        check_batch_sizes(schedule.batch_sizes, batch, tokens.shape[-2])


def check_batch_sizes(batch_sizes: Tensor, batch: int, tokens: int) -> None:
    sizes = batch_sizes.tolist() if batch_sizes.ndim == 1 else []
    if not (
        sizes
        and sizes == sorted(sizes, reverse=True)
        and (sizes[0], sum(sizes)) == (batch, tokens)
        and sizes[-1] >= 0
    ):
        raise ValueError(
            f"The batch_sizes of this PackedSequence do not describe its {tokens} rows "
            f"in {batch} sequences. Build it with pack_padded_sequence or pack_sequence; "
            "under vmap, pass a padded input and lengths= instead."
        )


_INPUTS = {"schedule": Schedule, "inputs": SweepInputs}
_PRIMALS = {"schedule": Schedule, "point": Primals}
FORWARD = Operator("forward", _INPUTS, Trajectory, recorded=("z", "h", "c"))
TANGENT = Operator("tangent", _PRIMALS | {"drive": InputTangents}, Trajectory)
ADJOINT = Operator("adjoint", _PRIMALS | {"trajectory": Trajectory}, InputTangents, ("y", "c_out"))
