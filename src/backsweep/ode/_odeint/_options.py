"""Reading `options` and `adjoint_options`. Each has its effect, or is refused by name."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep.ode._arguments import as_tensor, count, positive
from backsweep.ode._host_sync import largest
from backsweep.ode._odeint._methods import ADAPTIVE
from backsweep.ode._problem._tolerance import Controller

_OF_ADAPTIVE = (
    "first_step", "min_step", "max_step", "max_num_steps", "step_t", "jump_t", "norm", "dtype",
    "safety", "ifactor", "dfactor",
)  # fmt: skip
_OF_FIXED = "step_size", "grid_constructor", "interp", "perturb"
_MOST = 2**31


class Options(NamedTuple):
    """Those of one pass.

    Attributes:
        max_steps: from each of the times `t` to the next.
        stops: [N], `step_t` and `jump_t`. The field is read on either side of both.
    """

    controller: Controller
    first_step: float | None
    max_step: float | None
    max_steps: int | None
    stops: Tensor | None
    lists_jumps: bool
    norm: Callable[[Any], Any] | None
    step_size: float | None
    grid_constructor: Callable[[Any, Any, Tensor], Any] | None
    is_cubic: bool
    perturb: bool

    def most_steps(self, t: Tensor) -> int | None:
        return self.max_steps and min(self.max_steps * max(len(t) - 1, 1), _MOST)


def read_options(method: str, given: Any, device: torch.device, label: str = "options") -> Options:
    """None stands for an option's default. `label` is the argument's name, for errors."""
    options, known = _entries(given, label), _OF_ADAPTIVE if method in ADAPTIVE else _OF_FIXED
    for name in options.keys() - known:
        raise ValueError(
            f"{label}[{name!r}] is not supported with method={method!r}, which takes "
            f"{', '.join(known)}."
        )

    def read(name: str, reader: Callable[[Any, str], Any], default: Any = None) -> Any:
        return reader(options[name], f"{label}[{name!r}]") if name in options else default

    default = Controller()
    controller = Controller(
        read("safety", _number("above 0 and at most 1", lambda x: 0 < x <= 1), default.safety),
        read("dfactor", _number("between 0 and 1", lambda x: 0 < x < 1), default.shrink),
        read("ifactor", _number("of 1 or more", lambda x: x >= 1), default.grow),
        read("min_step", _number("of 0 or more", lambda x: x >= 0), default.min_step),
        read("dtype", _one_of(torch.float32, torch.float64), default.dtype),
    )
    first_step, max_step = read("first_step", positive), read("max_step", positive)
    if controller.min_step > (max_step or math.inf):
        raise ValueError(
            f"{label}['min_step'] is {controller.min_step}, above max_step, which is {max_step}."
        )
    if {"step_size", "grid_constructor"} <= options.keys():
        raise ValueError(f"{label} has both step_size and grid_constructor. Give one of them.")
    stops = [read(name, as_tensor) for name in ("step_t", "jump_t") if name in options]
    return Options(
        controller,
        first_step and max(first_step, controller.min_step),
        max_step,
        read("max_num_steps", lambda value, name: count(value, name, 1, 2**63)),
        torch.cat([each.to(device).reshape(-1) for each in stops]) if stops else None,
        "jump_t" in options,
        read("norm", _function),
        read("step_size", positive),
        read("grid_constructor", _function),
        read("interp", _one_of("linear", "cubic")) == "cubic",
        bool(read("perturb", _one_of(False, True))),
    )


class BackwardOptions(NamedTuple):
    """`options`, without their norm and their limit on steps, and `adjoint_options` over them.

    Attributes:
        own: the names of those that the forward pass does not have.
    """

    options: Options
    is_seminorm: bool
    own: list[str]


def read_adjoint_options(
    method: str, forward: Any, given: Any, device: torch.device
) -> BackwardOptions:
    forward, options = _entries(forward, "options"), _entries(given, "adjoint_options")
    is_seminorm = isinstance(options.get("norm"), str)
    if is_seminorm and (norm := options.pop("norm")) != "seminorm":
        raise ValueError(
            f"adjoint_options['norm'] must be 'seminorm' or a function, but is {norm!r}."
        )
    inherited = {name: x for name, x in forward.items() if name not in ("norm", "max_num_steps")}
    found = read_options(method, inherited | options, device, "adjoint_options")
    shared = {"interp": "linear", "perturb": False} | forward
    own = [name for name, value in options.items() if not _is_same(value, shared.get(name))]
    if own and method not in ADAPTIVE:
        raise ValueError(
            f"adjoint_options[{own[0]!r}] differs from options, but with fixed steps the backward "
            "pass retraces the forward one, for its exact gradient. Give it in options alone."
        )
    return BackwardOptions(found, is_seminorm, own)


def inner_grid(grid: Any, t: Tensor) -> Tensor:
    """Check what `grid_constructor` gave, and return it without its ends, which are `t`'s."""
    if not (isinstance(grid, Tensor) and grid.is_floating_point() and grid.ndim == 1 and len(grid)):
        found = f"{grid.dtype} {list(grid.shape)}" if isinstance(grid, Tensor) else repr(grid)
        raise TypeError(
            "options['grid_constructor'] must return the times of the steps, as a floating-point "
            f"tensor of one dimension, but gave {found:.60}."
        )
    points: Tensor = grid.to(t.device, torch.promote_types(grid.dtype, torch.float32))
    times, ends = points.detach().double(), torch.stack([t[0], t[-1]]).detach().double()
    rounding = 4 * max(torch.finfo(each.dtype).eps for each in (grid, t)) * ends.abs().max()
    misses = ~((torch.stack([times[0], times[-1]]) - ends).abs() <= rounding)
    turns = ~(times.diff() * (ends[1] - ends[0]) >= 0)
    is_off, is_unsorted = largest(misses.any()[None], turns.any()[None])
    if is_off or is_unsorted:
        fault = "its ends are elsewhere" if is_off else "they are out of order, or NaN"
        raise ValueError(
            "options['grid_constructor'] must return times that run from t[0] to t[-1], but "
            f"{fault}. Build them from its argument t, which may be decreasing."
        )
    return points[1:-1]


def _entries(given: Any, label: str) -> dict[str, Any]:
    if not (given is None or isinstance(given, Mapping)):
        raise TypeError(f"{label} must be a dict, but is a {type(given).__name__}.")
    return {name: value for name, value in (given or {}).items() if value is not None}


def _is_same(value: Any, other: Any) -> bool:
    if isinstance(value, Tensor) and isinstance(other, Tensor):
        return value.shape == other.shape and bool((value == other.to(value.device)).all())
    is_plain = all(isinstance(x, numbers.Real | str | list | tuple) for x in (value, other))
    return value is other or (is_plain and value == other)


def _number(limits: str, is_within: Callable[[float], bool]) -> Callable[[Any, str], float]:
    def read(value: Any, name: str) -> float:
        is_tensor = isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad
        is_number = is_tensor or isinstance(value, numbers.Real)
        if not (is_number and math.isfinite(value) and is_within(float(value))):
            raise ValueError(f"{name} must be a finite number {limits}, but is {value!r}.")
        return float(value)

    return read


def _one_of(*choices: Any) -> Callable[[Any, str], Any]:
    def read(value: Any, name: str) -> Any:
        if value not in choices:
            listed = " or ".join(map(repr, choices))
            raise ValueError(f"{name} must be {listed}, but is {value!r}.")
        return value

    return read


def _function(value: Any, name: str) -> Any:
    if not callable(value):
        advice = " 'seminorm' goes in adjoint_options." * (value == "seminorm")
        raise TypeError(f"{name} must be a function, but is {value!r}.{advice}")
    return value
