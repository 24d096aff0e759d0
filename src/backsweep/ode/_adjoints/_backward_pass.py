"""What the adjoints share: the record of a solve, and the gradients that they add up."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._adjoints._checkpoints import Checkpoints
from backsweep.ode._adjoints._replay import IdlePoint
from backsweep.ode._autodiff._captures import CaptureVjp
from backsweep.ode._indexing import add_at, take
from backsweep.ode._problem._definition import STOPS, Problem
from backsweep.ode._problem._system import detached_call
from backsweep.ode._stepping._outputs import EventLog, Outputs
from backsweep.ode._stepping._state import SolverState


class ForwardRecord(NamedTuple):
    problem: Problem
    start: SolverState
    outputs: Outputs
    captured: Sequence[Tensor]


class History(NamedTuple):
    """What `integration_loop` leaves to an adjoint, besides the `ForwardRecord`."""

    end: SolverState
    log: EventLog
    checkpoints: Checkpoints


class BackwardPass:
    """One backward pass. With a batch of cotangents, every gradient has that axis last."""

    def __init__(self, record: ForwardRecord, cotangents: Outputs) -> None:
        self.record, self.cotangents, self.idle = record, cotangents, IdlePoint.near(record.start)
        self.tail = tuple(cotangents.t.shape[1:])
        self.capture_vjp = CaptureVjp(record.captured, self.tail)
        system = record.problem.system
        self.problem = dataclasses.replace(
            record.problem.through(self.capture_vjp.call), frozen=system.through(detached_call)
        )
        self.tables = self.problem.tables
        self.of_tables = {key: self._zeros(t) for key, t in self.tables.items() if t.requires_grad}
        self.of_captured = [self._zeros(tensor) for tensor in record.captured]
        has_trained_times = STOPS in self.of_tables or self.problem.clock.start.requires_grad
        self.is_timed = bool(system.monitored) or has_trained_times

    def hold(self, modes: Tensor | None, column: Tensor | None = None) -> None:
        self.problem = self.problem.holding(modes, column)

    def _zeros(self, like: Tensor) -> Tensor:
        dtype = torch.promote_types(like.dtype, torch.float32)
        return torch.zeros((*like.shape, *self.tail), dtype=dtype, device=like.device)

    def read(self, slots: dict[int, Tensor]) -> dict[int, Tensor]:
        """Return the tables' entries at `slots`, as leaves if their gradients are wanted."""
        entries = {key: take(self.tables[key].detach(), own) for key, own in slots.items()}
        return {key: each.requires_grad_(key in self.of_tables) for key, each in entries.items()}

    def vjp(
        self,
        pairs: Sequence[tuple[Tensor, Tensor]],
        inputs: Sequence[Tensor],
        read: dict[int, Tensor],
        slots: dict[int, Tensor],
    ) -> Sequence[Tensor]:
        """Return the gradients of `inputs`. Add up those of captures, and of what was `read`."""
        keys = [key for key, entries in read.items() if entries.requires_grad]
        found, captured = self.capture_vjp.vjp_of_used(
            pairs, [*inputs, *(read[key] for key in keys)]
        )
        for key, gradient in zip(keys, found[len(inputs) :], strict=True):
            add_at(self.of_tables[key], slots[key], gradient)
        for total, term in zip(self.of_captured, captured, strict=True):
            if term is not None:
                total.add_(term)
        return found[: len(inputs)]

    def gradients(self, of_t0: Tensor, of_u0: Tensor) -> list[Tensor]:
        return [of_t0, of_u0, *self.of_tables.values(), *self.of_captured]
