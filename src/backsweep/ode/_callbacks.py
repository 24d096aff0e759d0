"""What may interrupt a solve.

Conditions and affects get the whole batch, in order, with `t` of shape [B]. They must be pure and
treat rows independently. An affect's result is kept only for the rows that fired.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

Affect: TypeAlias = Callable[..., Any]
Condition: TypeAlias = Callable[[Tensor, Any], Tensor]


def _check_functions(**functions: object) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(
                f"{name} must be a function of (t, u), but is a {type(function).__name__}. Check "
                "the order of the arguments."
            )


@dataclass(frozen=True, eq=False)
class PresetTimeCallback:
    """Set `u = affect(t, u)` at each of `times` in the span, both ends included.

    Args:
        times: [K], or [K, B] for a schedule for each sample, in any order. NaN is an unused slot.
        values: [K, ...] or [K, B, ...], as `times` is. The affect then gets a third argument,
            [B, ...], with each row's value.
    """

    times: Any
    affect: Affect
    values: Any = None

    def __post_init__(self) -> None:
        _check_functions(affect=self.affect)


@dataclass(frozen=True, eq=False)
class PeriodicCallback:
    """Set `u = affect(t, u)` after each whole `period`, a scalar or [B], from `t0` up to `t1`."""

    period: Any
    affect: Affect

    def __post_init__(self) -> None:
        _check_functions(affect=self.affect)


@dataclass(frozen=True, eq=False)
class DiscreteCallback:
    """Set `u = affect(t, u)` in the rows where `condition(t, u)`, booleans [B], is true.

    Args:
        times: when to test, [K] or [K, B]. By default it is after every step, so that the result
            depends on the solver's steps.
    """

    condition: Condition
    affect: Affect
    times: Any = None

    def __post_init__(self) -> None:
        _check_functions(condition=self.condition, affect=self.affect)


@dataclass(frozen=True, eq=False)
class ContinuousCallback:
    """Set `u = affect(t, u)` where `condition(t, u)`, floats [B], crosses zero.

    A start at zero is no crossing, and nor is a jump over zero.

    Args:
        direction: 1 for upward crossings only, -1 for downward, 0 for both, as the solve proceeds.
        terminal: whether the sample's solve ends there.
    """

    condition: Condition
    affect: Affect | None = None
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


Callback: TypeAlias = PresetTimeCallback | PeriodicCallback | DiscreteCallback | ContinuousCallback
