"""From the user's field, noise, conditions and affects to a `System`."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backsweep._tape_context import observed
from backsweep.ode._callbacks import Callback, ContinuousCallback
from backsweep.ode._inputs._knots import Knots
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._problem._noise import Noise
from backsweep.ode._problem._system import FlatCallback, System
from backsweep.ode._solvers._mass_matrix import MassMatrix

_Function = Callable[[Tensor, Any], Any]


class Drivers(NamedTuple):
    """What drives a solve from outside: the interpolations that it reads, and any noise."""

    knots: Knots | None = None
    noise: Noise | None = None


def build_system(
    f: _Function,
    listed: Sequence[Callback],
    layout: StateLayout,
    mass: MassMatrix | None,
    drivers: Drivers,
    widths: Sequence[int | None] = (),
) -> System:
    """Wrap the user's functions. They take the user's time, in the state's dtype.

    Args:
        widths: of the continuous callbacks that have vectors of conditions, if any has.
    """
    knots, noise = drivers

    def call(function: _Function, t: Tensor, u: Tensor) -> Any:
        arguments = layout.time(t), layout.nest(u)
        return function(*arguments) if knots is None else knots.call(function, *arguments)

    def observed_call(function: _Function, t: Tensor, u: Tensor) -> Any:
        return call(lambda *arguments: observed(function, *arguments), t, u)

    def field(t: Tensor, u: Tensor) -> Tensor:
        value = layout.flatten(observed_call(f, t, u), "f")
        return value if mass is None else mass.equations(value)

    def noisy_field(t: Tensor, u: Tensor, drive: Tensor | None = None) -> Tensor:
        assert noise is not None
        drive = u.new_zeros(len(u), noise.width(layout) + 2) if drive is None else drive
        # Either function may change its time in place.
        term = noise.term(lambda g, x: observed_call(g, t.clone(), x), layout, u, drive)
        return nn.functional.pad(field(t.clone(), u) + term, (0, u.shape[1] - layout.width))

    def wrap(index: int, given: Any, width: int | None = None) -> FlatCallback:
        name = FlatCallback(index, given, None, None).name
        is_continuous = isinstance(given, ContinuousCallback)

        def condition(t: Tensor, u: Tensor) -> Tensor:
            value = call(given.condition, t, u)
            _check_condition(value, name, layout, is_continuous, width)
            value = value.reshape(-1, *[width] * bool(width))
            return value.to(u.device, layout.dtype if is_continuous else torch.bool)  # type: ignore[no-any-return]

        def affect(t: Tensor, u: Tensor, *values: Tensor) -> Tensor:
            # It gets a copy, which it is free to change in place.
            own = values if layout.is_batched else [each[0] for each in values]
            result = given.affect(layout.time(t), layout.nest(u.clone()), *own)
            flat = layout.flatten(result, f"The affect of {name}")
            return torch.cat([flat, u[:, layout.width :]], 1) if layout.hides_columns else flat

        tests, acts = hasattr(given, "condition"), given.affect is not None
        return FlatCallback(
            index, given, condition if tests else None, affect if acts else None, width
        )

    continuous = [x for x in enumerate(listed) if isinstance(x[1], ContinuousCallback)]
    others = [wrap(*x) for x in enumerate(listed) if not isinstance(x[1], ContinuousCallback)]
    pairs = zip(continuous, widths or [None] * len(continuous), strict=True)
    callbacks = [*(wrap(*each, width) for each, width in pairs), *others]
    return System(field if noise is None else noisy_field, callbacks, len(continuous))


def condition_widths(
    system: System, layout: StateLayout, t: Tensor, u: Tensor
) -> tuple[int | None, ...]:
    """Call each continuous condition, and return the length of its vector if it gives one."""

    def width(callback: FlatCallback) -> int | None:
        given: Any = callback.given
        value = None
        with contextlib.suppress(Exception):  # Inspection will meet it again, and explain it.
            value = given.condition(layout.time(t.clone()), layout.nest(u.detach().clone()))
        if not isinstance(value, Tensor) or value.ndim != 1 + layout.is_batched:
            is_single = isinstance(value, Tensor) and value.ndim <= layout.is_batched
            if given.affect is not None and is_single and not _takes(given.affect, 2):
                raise TypeError(
                    f"The affect of {callback.name} must take (t, u). It gets a third argument, "
                    f"fired, only if the condition returns a vector, {_vector_shape(layout)}."
                )
            return None
        if value.shape[-1] <= 1:
            return 1 if given.affect is not None and not _takes(given.affect, 2) else None
        if given.affect is not None and not _takes(given.affect, 3):
            one = "a value for each sample" if layout.is_batched else "one value"
            raise TypeError(
                f"The condition of {callback.name} returned shape {list(value.shape)}, which is "
                f"{value.shape[-1]} conditions, so its affect must take (t, u, fired). For one "
                f"condition, return {one}."
            )
        if given.affect is not None and (name := _third_with_default(given.affect)):
            raise TypeError(
                f"The affect of {callback.name} gets fired as its third argument, which would "
                f"replace the default of {name!r}. Make it take (t, u, fired, {name}=...)."
            )
        return value.shape[-1]

    return tuple(map(width, system.callbacks[: system.crossings]))


def _takes(function: Any, count: int) -> bool:
    if type(function) is type(_takes) and function.__code__.co_argcount == count:
        return True  # A signature takes longer to read than a small compiled step.
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # It has no signature.
        pass
    return True


def _third_with_default(function: Any) -> str | None:
    if type(function) is type(_takes) and not function.__defaults__:
        return None
    with contextlib.suppress(ValueError, IndexError):
        third = [*inspect.signature(getattr(function, "forward", function)).parameters.values()][2]
        if third.default is not None and third.default is not third.empty:
            return third.name
    return None


def _vector_shape(layout: StateLayout) -> str:
    return f"[{layout.batch}, K]" if layout.is_batched else "[K]"


def _check_condition(
    value: Any, name: str, layout: StateLayout, is_continuous: bool, width: int | None
) -> None:
    rows = (layout.batch,) * layout.is_batched
    shapes = [(*rows, width)] if width else [rows, (*rows, 1)]
    if not isinstance(value, Tensor) or value.shape not in shapes:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        wanted = f"a value for each sample, of shape [{layout.batch}]"
        several = f"return {_vector_shape(layout)}" if is_continuous else "use several callbacks"
        raise ValueError(
            f"The condition of {name} must return a tensor with "
            f"{wanted if layout.is_batched else 'one value'}, but returned {found}. For several "
            f"conditions, {several}.{layout.hint}"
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
