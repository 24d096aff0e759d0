"""What may interrupt a solve."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from torch import Tensor

from backsweep._torch import Nested
from backsweep.ode._arguments import ArrayLike

Affect: TypeAlias = Callable[[Tensor, Nested], Nested]
Condition: TypeAlias = Callable[[Tensor, Nested], Tensor]


class Callback:
    """The base class of the four callbacks, for annotations.

    Conditions and affects get the whole batch, in order, with `t` of shape [B]. An affect's result
    is kept only for the rows that fired. The solve raises if they mix the rows, or change Python
    state on which a result depends.

    Example:
        >>> doses: list[bs.ode.Callback] = [bs.ode.PeriodicCallback(12, lambda t, u: u + 1)]
    """


def _check_functions(**functions: object) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(
                f"{name} must be a function of (t, u), but is a {type(function).__name__}. Check "
                "the order of the arguments."
            )


@dataclass(frozen=True, eq=False)
class PresetTimeCallback(Callback):
    """Set `u = affect(t, u)` at each of `times` in the span, both ends included.

    Example:
        >>> doses = bs.ode.PresetTimeCallback([0, 1], lambda t, u, d: u + d, values=[5.0, 2.0])
        >>> bs.ode.solve(lambda t, u: -u, torch.zeros(1), (0, 1), callbacks=doses).u_final
        tensor([3.8394])

    Args:
        times: [K], or [K, B] for a schedule for each sample, in any order. NaN is an unused slot.
        affect: returns the new state, nested as `u` is.
        values: [K, ...] or [K, B, ...], as `times` is, where B may be 1. The affect then gets a
            third argument, [B, ...], with each row's value.
    """

    times: ArrayLike
    affect: Affect | Callable[[Tensor, Nested, Tensor], Nested]
    values: ArrayLike | None = None

    def __post_init__(self) -> None:
        _check_functions(affect=self.affect)


@dataclass(frozen=True, eq=False)
class PeriodicCallback(Callback):
    """Set `u = affect(t, u)` after each whole `period` from `t0`, up to and including `t1`.

    Example:
        >>> double = bs.ode.PeriodicCallback(1, lambda t, u: 2 * u)
        >>> bs.ode.solve(lambda t, u: 0 * u, torch.ones(1), (0, 3), callbacks=double).u_final
        tensor([8.])

    Args:
        period: a scalar or [B]. It is positive in reverse time too.
        affect: returns the new state, nested as `u` is.
    """

    period: ArrayLike
    affect: Affect

    def __post_init__(self) -> None:
        _check_functions(affect=self.affect)


@dataclass(frozen=True, eq=False)
class DiscreteCallback(Callback):
    """Set `u = affect(t, u)` in the rows where `condition(t, u)` is true when it is tested.

    Example:
        >>> refill = bs.ode.DiscreteCallback(lambda t, u: u < 0.5, lambda t, u: u + 1, times=[1])
        >>> u0 = torch.tensor([1.0, 2.0])
        >>> bs.ode.solve(lambda t, u: -u, u0, (0, 1), callbacks=refill).u_final
        tensor([1.3679, 0.7358])

    Args:
        condition: returns booleans, [B].
        affect: returns the new state, nested as `u` is.
        times: when to test, [K] or [K, B]. By default it is after every step, so that the result
            depends on the solver's steps.
    """

    condition: Condition
    affect: Affect
    times: ArrayLike | None = None

    def __post_init__(self) -> None:
        _check_functions(condition=self.condition, affect=self.affect)


@dataclass(frozen=True, eq=False)
class ContinuousCallback(Callback):
    """Set `u = affect(t, u)` where `condition(t, u)` crosses zero.

    The crossing is located on the solver's dense output, and its time is differentiated by the
    implicit function theorem. A start at zero is no crossing, and nor is an affect's jump over it.

    Example:
        >>> half = bs.ode.ContinuousCallback(lambda t, u: u - 0.5, terminal=True)
        >>> sol = bs.ode.solve(lambda t, u: -u, torch.ones(1), (0, 9), callbacks=half)
        >>> round(sol.t_final.item(), 3)  # log(2)
        0.693

        Two neurons that each reset at a threshold:

        >>> spike = bs.ode.ContinuousCallback(lambda t, v: v - 1, lambda t, v, fired: v * ~fired)
        >>> drive = torch.tensor([[1.0, 0.8]])
        >>> sol = bs.ode.solve(lambda t, v: drive, torch.zeros(1, 2), (0, 1.5), callbacks=spike)
        >>> sol.events.fired[:, 0].tolist()
        [[True, False], [False, True]]

    Args:
        condition: returns floats, [B], or [B, K] for K conditions.
        affect: returns the new state, nested as `u` is. With None the crossing is only logged. With
            K conditions it gets a third argument, `fired`: booleans [B, K], true for those that
            crossed. Conditions that cross together fire together.
        direction: 1 for upward crossings only, -1 for downward, 0 for both, as the solve proceeds.
        terminal: whether the sample's solve ends there.

    References:
        Chen, Amos and Nickel, Learning neural event functions for ordinary differential equations,
        ICLR 2021.
    """

    condition: Condition
    affect: Affect | Callable[[Tensor, Nested, Tensor], Nested] | None = None
    direction: int = 0
    terminal: bool = False

    def __post_init__(self) -> None:
        _check_functions(condition=self.condition)
        if self.affect is not None:
            _check_functions(affect=self.affect)
        if isinstance(self.direction, bool) or self.direction not in (-1, 0, 1):
            raise ValueError(
                f"direction must be 1 (upward), -1 (downward) or 0 (both), not {self.direction!r}."
            )
        if np.ndim(self.terminal):
            raise TypeError(
                "terminal is one boolean, for all of a callback's conditions. Put those that end "
                "the solve in a callback of their own."
            )


CALLBACKS = PresetTimeCallback, PeriodicCallback, DiscreteCallback, ContinuousCallback
