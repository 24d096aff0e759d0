"""What `solve` returns."""

import enum
from dataclasses import dataclass
from typing import Any

from torch import Tensor


class Status(enum.IntEnum):
    """How a sample's solve ended. A failed sample keeps what it had reached."""

    OK = 0  # at t1, or at a terminal event
    STEP_UNDERFLOW = 1
    NOT_FINITE = 2
    TOO_MANY_STEPS = 3
    TOO_MANY_EVENTS = 4
    EVENTS_PILE_UP = 5
    FLAT_CROSSING = 6
    NEVER_ENDS = 7
    SLIDING = 8


class SolveError(RuntimeError):
    """A sample's solve failed, forwards or backwards."""


@dataclass(frozen=True, eq=False)
class Events:
    """Each sample's events in order, [E, B, ...], padded with zeros.

    Attributes:
        times: in float64.
        before, after: the state on either side.
        callback: the index in `callbacks`, or -1 for padding.
        rate: how fast a continuous callback's condition crossed zero. Gradients grow as its
            inverse. It has no gradient itself.
    """

    times: Tensor
    before: Any
    after: Any
    callback: Tensor
    valid: Tensor
    rate: Tensor


@dataclass(frozen=True, eq=False)
class Stats:
    """The steps that each sample tried, [B], and how the solve ran."""

    accepted: Tensor
    rejected: Tensor
    compiled: bool

    @property
    def steps(self) -> Tensor:
        return self.accepted + self.rejected


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of `solve`. States are nested as `u0` is.

    Attributes:
        ys: the states at the save times, [T, B, ...], and zero where `valid`, [T, B], is false.
        t_final: where each sample ended, [B], in float64.
        u_final: its state there, [B, ...], after any callback.
        status: a `Status` for each sample, [B].
    """

    ys: Any
    valid: Tensor
    t_final: Tensor
    u_final: Any
    events: Events
    status: Tensor
    stats: Stats
