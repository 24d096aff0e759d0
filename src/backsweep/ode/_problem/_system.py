"""The user's field, conditions and affects, as functions of flat states and of solver time."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep._tape_context import observed
from backsweep.ode._callbacks import Callback, ContinuousCallback, DiscreteCallback
from backsweep.ode._indexing import RowFunction, take_column
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._solvers._mass_matrix import MassMatrix

ON_SURFACE = 1e-300  # the size of the margin of a switch whose operands are equal


class FlatCallback(NamedTuple):
    """A callback on flat states. Its *priority* is its index in a system: 0 goes first."""

    place: int  # in the user's list; -1 for the callback of the field's switches
    given: Callback | None
    condition: RowFunction | None
    affect: RowFunction | None

    @property
    def name(self) -> str:
        if self.given is None:
            return "a switch in f"
        return f"callbacks[{self.place}] ({type(self.given).__name__})"

    @property
    def follows_steps(self) -> bool:
        return isinstance(self.given, DiscreteCallback) and self.given.times is None


class Switches(NamedTuple):
    """The jumps of a field, whose modes, [B, M] in float64, are held from one event to the next.

    Attributes:
        margins: of `t`, `u` and the modes. Each is positive until its mode should change.
        refresh: of those and of margins to spare. It returns new modes where the margin is not
            positive and differs from the spared one, and wherever that is NaN.
    """

    margins: RowFunction
    refresh: RowFunction
    width: int
    dtype: torch.dtype  # of the times that those two get


@dataclasses.dataclass(frozen=True)
class _Held:
    field: RowFunction
    modes: Tensor

    def __call__(self, t: Tensor, u: Tensor) -> Tensor:
        return self.field(t, u, self.modes)


def hold(field: RowFunction, modes: Tensor) -> RowFunction:
    """Return a field of `t` and `u` alone, from one that takes modes or holds others."""
    return _Held(field.field if isinstance(field, _Held) else field, modes)


@dataclasses.dataclass(frozen=True)
class System:
    """With `switches`, the last continuous callback is theirs, and `holding` binds `field`."""

    field: RowFunction
    callbacks: Sequence[FlatCallback]
    monitored: int  # how many of the callbacks, from the first, are continuous
    skips_idle_rows: bool = False  # whether a zero cotangent gives zero gradients, even with NaN
    switches: Switches | None = None
    modes: Tensor | None = None

    @property
    def crossings(self) -> int:
        """The number of the user's continuous callbacks, and so the priority of any switches."""
        return self.monitored - (self.switches is not None)

    def holding(self, modes: Tensor | None, column: Tensor | None = None) -> "System":
        """Return the system in `modes`. The switches' condition is each row's margin `column`."""
        if modes is None or self.switches is None:
            return self
        callbacks, margins = list(self.callbacks), self.switches.margins
        if column is not None:
            callbacks[self.crossings] = callbacks[self.crossings]._replace(
                condition=lambda t, u: take_column(margins(t, u, modes), column)
            )
        return dataclasses.replace(
            self, field=hold(self.field, modes), callbacks=callbacks, modes=modes
        )

    def margins(self, t: Tensor, u: Tensor) -> Tensor:
        assert self.switches is not None
        return self.switches.margins(t, u, self.modes)

    def conditions(self, t: Tensor, u: Tensor, t_margins: Tensor | None = None) -> Tensor:
        """Return the continuous callbacks' conditions and then the margins, [B, C] in float64."""
        functions = filter(
            None, (callback.condition for callback in self.callbacks[: self.crossings])
        )
        columns = [function(t, u).double().unsqueeze(1) for function in functions]
        if self.switches is not None:
            columns.append(self.margins(t if t_margins is None else t_margins, u))
        return torch.cat(columns, 1)

    def through(self, call: Callable[..., Tensor]) -> "System":
        """Return the system whose functions run as `call(function, *arguments)`."""

        def wrap(function: RowFunction | None) -> RowFunction | None:
            return function and functools.partial(call, function)

        wrapped = [FlatCallback(*x[:2], wrap(x.condition), wrap(x.affect)) for x in self.callbacks]
        switches = self.switches
        if switches is not None:
            margins, refresh = (functools.partial(call, each) for each in switches[:2])
            switches = switches._replace(margins=margins, refresh=refresh)
        field = functools.partial(call, self.field)
        return System(field, wrapped, self.monitored, self.skips_idle_rows, switches)

    def oriented(self, direction: Tensor | None, dtype: torch.dtype) -> "System":
        """Go from the user's time, in `dtype`, to solver time. `direction` is ±1 for each row."""

        def call(dtype: torch.dtype, function: RowFunction, t: Tensor, *rest: Tensor) -> Tensor:
            return function((t if direction is None else t * direction).to(dtype, copy=True), *rest)

        system = self.through(functools.partial(call, dtype))
        if self.switches is not None:
            switches = self.through(functools.partial(call, self.switches.dtype)).switches
            system = dataclasses.replace(system, switches=switches)
        if direction is None:
            return system

        def field(t: Tensor, u: Tensor, *modes: Tensor) -> Tensor:
            return system.field(t, u, *modes) * direction.to(u.dtype).unsqueeze(1)

        return dataclasses.replace(system, field=field)


def detached_call(function: RowFunction, *arguments: Tensor) -> Tensor:
    """Call for the value alone. Grad mode stays as it is, since a field may use autograd itself."""
    return function(*[argument.detach() for argument in arguments]).detach()


def build_system(
    f: Callable[[Tensor, Any], Any],
    listed: Sequence[Callback],
    layout: StateLayout,
    mass: MassMatrix | None,
) -> System:
    """Wrap the user's functions. They take the user's time, in the state's dtype."""
    dtype = layout.dtype

    def field(t: Tensor, u: Tensor) -> Tensor:
        value = layout.flatten(observed(f, layout.time(t), layout.nest(u)), "f")
        return value if mass is None else mass.equations(value)

    def wrap(index: int, given: Any) -> FlatCallback:
        name = FlatCallback(index, given, None, None).name
        is_continuous = isinstance(given, ContinuousCallback)

        def condition(t: Tensor, u: Tensor) -> Tensor:
            value = given.condition(layout.time(t), layout.nest(u))
            _check_condition(value, name, layout, is_continuous)
            return value.reshape(-1).to(u.device, dtype if is_continuous else torch.bool)  # type: ignore[no-any-return]

        def affect(t: Tensor, u: Tensor, *values: Tensor) -> Tensor:
            # It gets a copy, which it is free to change in place.
            own = values if layout.is_batched else [each[0] for each in values]
            result = given.affect(layout.time(t), layout.nest(u.clone()), *own)
            return layout.flatten(result, f"The affect of {name}")

        has_condition = hasattr(given, "condition")
        has_affect = given.affect is not None
        return FlatCallback(
            index, given, condition if has_condition else None, affect if has_affect else None
        )

    callbacks = [wrap(index, given) for index, given in enumerate(listed)]
    continuous = [each for each in callbacks if isinstance(each.given, ContinuousCallback)]
    others = [each for each in callbacks if not isinstance(each.given, ContinuousCallback)]
    return System(field, [*continuous, *others], len(continuous))


def _check_condition(value: Any, name: str, layout: StateLayout, is_continuous: bool) -> None:
    shapes = [(layout.batch,), (layout.batch, 1)] if layout.is_batched else [(), (1,)]
    if not isinstance(value, Tensor) or value.shape not in shapes:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        wanted = f"a value for each sample, of shape [{layout.batch}]"
        raise ValueError(
            f"The condition of {name} must return a tensor with "
            f"{wanted if layout.is_batched else 'one value'}, but returned {found}. For several "
            f"conditions, use several callbacks.{layout.hint}"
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
