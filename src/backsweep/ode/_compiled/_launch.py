"""Launching the forward and the backward kernel: the buffers that each fills, and their reading."""

import functools
from collections.abc import Hashable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from backsweep import compiler
from backsweep.compiler import KernelSpec
from backsweep.ode._compiled._backward import backward_kernel
from backsweep.ode._compiled._forward import Counts
from backsweep.ode._compiled._problem import TapeEntry, flat_entries
from backsweep.ode._problem._definition import SAVES, STOPS
from backsweep.ode._stepping._outputs import FinalStatus, Outputs


@functools.lru_cache(256)
def _capacities(field: str, batch: int) -> list[int]:
    """Return how many steps and events such a solve needed last time, to be updated in place."""
    return [0, 0]


def _buffer(like: Tensor, batch: int, slots: int, width: int) -> Tensor:
    """Slots come first in memory, as in a solution. The pages of unused ones stay untouched."""
    return like.new_empty_strided((batch, slots, width), (width, batch * width, 1))


def run_forward(
    spec: KernelSpec, u0: Tensor, keeps_tape: bool
) -> tuple[Outputs, FinalStatus, Counts, dict[str, Tensor]]:
    """Guess the sizes of the tape and the event log. If they were too small, solve again."""
    (batch, size), times = u0.shape, spec.per_row["start"]
    capacities = _capacities(spec.functions[0].graph.digest, batch)
    stops = spec.indexed["at"].shape[1]
    steps, events = max(64 + stops, capacities[0] * 3 // 2), max(8, stops, capacities[1] * 5 // 4)
    while True:
        tape = {
            "steps": _buffer(times, batch, steps * keeps_tape, len(TapeEntry._fields)),
            "states": _buffer(u0, batch, steps * keeps_tape, size),
        }
        if modes := spec.settings.modes:  # type: ignore[attr-defined]
            tape["modes"] = _buffer(times, batch, steps * keeps_tape, modes)
        ys = _buffer(u0, batch, spec.indexed["saves"].shape[1], size).zero_()
        entries = _buffer(times, batch, events, 4).zero_()
        before, after = (_buffer(u0, batch, events, size).zero_() for _ in range(2))
        t, u = times.new_zeros(batch), u0.new_zeros(batch, size)
        numbers = spec.per_row["last"].new_zeros(len(Counts._fields), batch)
        rows = {"u0": u0, "t": t, "u": u, "counts": numbers.T}
        tables = {"ys": ys, "entries": entries, "u_before": before, "u_after": after, **tape}
        compiler.launch(spec.with_buffers(rows, tables))
        most = dict(zip(Counts._fields, numbers.amax(1).tolist(), strict=True))
        capacities[:] = steps_needed, events_needed = most["taped"], most["events"]
        if steps_needed * keeps_tape <= steps and events_needed <= events:
            break
        steps, events = capacities

    counts = Counts(*numbers.unbind())
    when, rate, priority, is_flat = entries[:, :events_needed].unbind(2)
    # Autograd forbids changing in place a view that a custom function returned.
    log = (each.detach() for each in (when, before[:, :events_needed], after[:, :events_needed]))
    end = FinalStatus(t, *counts[:4], priority.long(), is_flat, rate)
    return Outputs(ys, t, u, *log), end, counts, tape


class CompiledAdjoint:
    """From the cotangents of `Outputs` to the gradients of t0, u0, the tables and the captures.

    Args:
        given: the tables that need a gradient, by their keys in `Problem.tables`.
    """

    _prepared: ClassVar[set[Hashable]] = set()

    def __init__(
        self, spec: KernelSpec, taped: Tensor, tape: dict[str, Tensor], given: dict[int, Tensor]
    ) -> None:
        wanted = tuple(tuple(each.requires_grad for each in f.tensors) for f in spec.functions)
        # The copies keep the gradient right, whatever happens to the weights before it is taken.
        with torch.no_grad():
            copies = [f.with_tensors([each.clone() for each in f.tensors]) for f in spec.functions]
        self._shapes = {key: table.shape for key, table in given.items()}
        self._spec = KernelSpec(
            "a solve's gradient", backward_kernel, spec.settings, spec.batch, spec.dtype,
            {**spec.per_row, "taped": taped}, {**spec.indexed, **tape},
            copies, wanted, (spec.key, wanted),
        )  # fmt: skip

    def prepare(self, outputs: Outputs) -> None:
        """Compile now, while a solve that cannot be differentiated can still run eagerly."""
        if self._spec.key not in self._prepared:
            compiler.precompile(self._complete(outputs)[0])
            self._prepared.add(self._spec.key)

    def __call__(self, cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
        if (given := Outputs(*cotangents)).t.ndim > 1:
            found = map(self, zip(*(each.unbind(-1) for each in given), strict=True))
            return [torch.stack(each, -1) for each in zip(*found, strict=True)]
        spec, gradients = self._complete(given)
        return [*gradients, *compiler.launch(spec)]

    def _complete(self, given: Outputs) -> tuple[KernelSpec, list[Tensor]]:
        """Return the kernel, and where it puts the gradients of t0, u0 and the tables."""
        sources = self._spec.indexed
        names = {STOPS: ("at", "of_stops"), SAVES: ("saves", "of_saves")}
        names |= {int(n[6:]): (n, f"of_{n}") for n in sources if n.startswith("values")}
        gradients = [given.t.new_empty(given.t.shape), given.u.new_empty(given.u.shape)]
        rows = {"of_t": given.t, "of_u": given.u, "of_t0": gradients[0], "of_u0": gradients[1]}
        tables = {"of_ys": given.ys, "of_times": given.times}
        tables |= {"of_before": given.before, "of_after": given.after}
        for key, (source, name) in names.items():
            if key in self._shapes:
                gradients.append(sources[source].new_zeros(self._shapes[key]))
                tables[name] = flat_entries(gradients[-1])
            else:
                tables[name] = sources[source][:, :0]
        return self._spec.with_buffers(rows, tables), gradients
