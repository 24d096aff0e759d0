"""The user's field, conditions and affects, as functions of flat states and of solver time."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.ode._callbacks import Callback, DiscreteCallback
from backsweep.ode._indexing import RowFunction, take_column

ON_SURFACE = 1e-300  # the size of the margin of a switch whose operands are equal


class Jumps(enum.IntEnum):
    """Where a continuous condition may jump over zero."""

    NONE = 0
    AT_FIXED_TIMES = 1
    ANYWHERE = 2


class FlatCallback(NamedTuple):
    """A callback on flat states. Its *priority* is its index in a system: 0 goes first."""

    place: int  # in the user's list; -1 for the callback of the field's switches
    given: Callback | None
    condition: RowFunction | None
    affect: RowFunction | None
    width: int | None = None  # of a vector of conditions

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
    """Return a field of `t` and `u` alone, from one that takes a third argument or holds one."""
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
    column: Tensor | None = None  # [B]: each row's own, of the margins or a vector of conditions

    @property
    def crossings(self) -> int:
        """The number of the user's continuous callbacks, and so the priority of any switches."""
        return self.monitored - (self.switches is not None)

    @property
    def widths(self) -> list[int]:
        """How many conditions each of the user's continuous callbacks has."""
        return [each.width or 1 for each in self.callbacks[: self.crossings]]

    @property
    def columns(self) -> int:
        """How many they have in all, and so the first column of the margins."""
        return sum(self.widths)

    @property
    def widest(self) -> int:
        """The longest vector of conditions, or 0."""
        return max((each.width or 0 for each in self.callbacks), default=0)

    def holding(self, modes: Tensor | None, column: Tensor | None = None) -> "System":
        """Return the system in `modes`, and with `column` if one is given."""
        system = self if column is None else dataclasses.replace(self, column=column)
        if modes is None or self.switches is None:
            return system
        return dataclasses.replace(system, field=hold(self.field, modes), modes=modes)

    def crossing(self, priority: int) -> RowFunction:
        """Return the one condition, [B], of a continuous callback that each row's event is of."""
        callback, column = self.callbacks[priority], self.column
        function = callback.condition or self.margins
        if callback.condition is not None and callback.width is None:
            return function
        assert column is not None
        return lambda t, u: take_column(function(t, u), column)

    def margins(self, t: Tensor, u: Tensor) -> Tensor:
        assert self.switches is not None
        return self.switches.margins(t, u, self.modes)

    def conditions(self, t: Tensor, u: Tensor, t_margins: Tensor | None = None) -> Tensor:
        """Return the continuous callbacks' conditions and then the margins, [B, C] in float64."""
        functions = filter(
            None, (callback.condition for callback in self.callbacks[: self.crossings])
        )
        columns = [function(t, u).double().view(len(t), -1) for function in functions]
        if self.switches is not None:
            columns.append(self.margins(t if t_margins is None else t_margins, u))
        return torch.cat(columns, 1)

    def through(self, call: Callable[..., Tensor]) -> "System":
        """Return the system whose functions run as `call(function, *arguments)`."""

        def wrap(function: RowFunction | None) -> RowFunction | None:
            return function and functools.partial(call, function)

        wrapped = [
            x._replace(condition=wrap(x.condition), affect=wrap(x.affect)) for x in self.callbacks
        ]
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
