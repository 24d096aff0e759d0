"""The user's field, conditions and affects, as functions of flat states and of solver time.

Solver time is float64 and always increases: it is the user's time, negated in rows that run
backwards.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep.ode._callbacks import Callback, ContinuousCallback, DiscreteCallback
from backsweep.ode._state import Layout

Function: TypeAlias = Callable[..., Tensor]  # of t [B], u [B, D] and perhaps values [B, ...]


class Rule(NamedTuple):
    """A callback. Its place among a system's rules is its rank: its turn in a tie."""

    place: int  # in the user's list
    callback: Callback
    condition: Function | None
    affect: Function | None

    @property
    def name(self) -> str:
        return f"callbacks[{self.place}] ({type(self.callback).__name__})"

    @property
    def follows_steps(self) -> bool:
        return isinstance(self.callback, DiscreteCallback) and self.callback.times is None


@dataclasses.dataclass(frozen=True)
class System:
    field: Function
    rules: Sequence[Rule]
    watched: int  # how many of the rules, from the first, are continuous
    skips_idle_rows: bool = False  # whether a zero cotangent gives zero gradients, even with NaN

    def conditions(self, t: Tensor, u: Tensor) -> Tensor:
        """Return the continuous callbacks' conditions, [B, watched]."""
        functions = filter(None, (rule.condition for rule in self.rules[: self.watched]))
        return torch.stack([function(t, u) for function in functions], 1)

    def through(self, call: Callable[..., Tensor]) -> "System":
        """Return the system whose functions run as `call(function, *arguments)`."""

        def wrap(function: Function | None) -> Function | None:
            return function and functools.partial(call, function)

        rules = [Rule(r.place, r.callback, wrap(r.condition), wrap(r.affect)) for r in self.rules]
        return System(
            functools.partial(call, self.field), rules, self.watched, self.skips_idle_rows
        )

    def oriented(self, direction: Tensor | None, dtype: torch.dtype) -> "System":
        """Go from the user's time to solver time. `direction` is 1 or -1 for each row, or None."""

        def clock(t: Tensor) -> Tensor:
            return (t if direction is None else t * direction).to(dtype, copy=True)

        system = self.through(lambda function, t, *rest: function(clock(t), *rest))
        if direction is None:
            return system
        signs = direction.to(dtype).unsqueeze(1)
        return dataclasses.replace(system, field=lambda t, u: system.field(t, u) * signs)


def detached_call(function: Function, *arguments: Tensor) -> Tensor:
    """Call for the value alone. Grad mode stays as it is, since a field may use autograd itself."""
    return function(*[argument.detach() for argument in arguments]).detach()


def build_system(
    f: Callable[[Tensor, Any], Any], callbacks: Sequence[Callback], layout: Layout
) -> System:
    """Wrap the user's functions. They take the user's time, in the state's dtype."""
    dtype = layout.dtype

    def field(t: Tensor, u: Tensor) -> Tensor:
        return layout.flatten(f(t, layout.nest(u)), "f")

    def rule(index: int, callback: Any) -> Rule:
        name = Rule(index, callback, None, None).name
        is_continuous = isinstance(callback, ContinuousCallback)

        def condition(t: Tensor, u: Tensor) -> Tensor:
            value = callback.condition(t, layout.nest(u))
            _check_condition(value, name, layout.batch, is_continuous)
            return value.reshape(-1).to(dtype if is_continuous else torch.bool)  # type: ignore[no-any-return]

        def affect(t: Tensor, u: Tensor, *values: Tensor) -> Tensor:
            # It gets a copy, which it is free to change in place.
            result = callback.affect(t, layout.nest(u.clone()), *values)
            return layout.flatten(result, f"The affect of {name}")

        has_condition = hasattr(callback, "condition")
        has_affect = callback.affect is not None
        return Rule(
            index, callback, condition if has_condition else None, affect if has_affect else None
        )

    rules = [rule(index, callback) for index, callback in enumerate(callbacks)]
    continuous = [each for each in rules if isinstance(each.callback, ContinuousCallback)]
    others = [each for each in rules if not isinstance(each.callback, ContinuousCallback)]
    return System(field, [*continuous, *others], len(continuous))


def _check_condition(value: Any, name: str, batch: int, is_continuous: bool) -> None:
    if not isinstance(value, Tensor) or value.shape not in ((batch,), (batch, 1)):
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ValueError(
            f"The condition of {name} must return a tensor with a value for each sample, of shape "
            f"[{batch}], but returned {found}. For several conditions, use several callbacks."
        )
    if is_continuous and not value.is_floating_point():
        raise TypeError(
            f"The condition of {name} returned {value.dtype}, but must return floats that cross "
            "zero at the event: write u - level for u > level, or use DiscreteCallback."
        )
    if not is_continuous and value.dtype != torch.bool:
        raise TypeError(
            f"The condition of {name} returned {value.dtype}, but must return booleans. To find "
            "where a value crosses zero, use ContinuousCallback."
        )
