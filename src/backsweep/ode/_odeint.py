"""torchdiffeq's three functions: a scalar `t`, and steps that the whole state shares."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from backsweep._eager import eagerly
from backsweep.ode import _tableaus
from backsweep.ode._callbacks import ContinuousCallback
from backsweep.ode._integration import integrate
from backsweep.ode._numbers import as_tensor
from backsweep.ode._sensitivities import Backprop, InterpolatingAdjoint, Sensitivity
from backsweep.ode._setup import set_up
from backsweep.ode._solution import SolveError
from backsweep.ode._solvers import Bosh3, Dopri5, FixedStep, Kvaerno5, Tsit5
from backsweep.ode._state import Layout

_ADAPTIVE = {"dopri5": Dopri5(), "bosh3": Bosh3(), "tsit5": Tsit5(), "kvaerno5": Kvaerno5()}

# As there, "rk4" is the 3/8 rule, and saves between the steps lie on straight lines.
_FIXED = {
    "euler": _tableaus.EULER,
    "midpoint": _tableaus.linear(2, [[1 / 2]], [0, 1]),
    "heun2": _tableaus.linear(2, [[1]], [1 / 2, 1 / 2]),
    "heun3": _tableaus.linear(3, [[1 / 3], [0, 2 / 3]], [1 / 4, 0, 3 / 4]),
    "rk4": _tableaus.linear(4, [[1 / 3], [-1 / 3, 1], [1, -1, 1]], [1 / 8, 3 / 8, 3 / 8, 1 / 8]),
}
_FIXED_SOLVERS = {
    name: type(name, (FixedStep,), {"_tableau": tableau}) for name, tableau in _FIXED.items()
}
_OPTIONS = {"first_step": "first_step", "max_step": "max_step", "max_num_steps": "max_steps"}
_HOOKS = "callback_step", "callback_accept_step", "callback_reject_step"
_OTHER_NAMES = (
    "Those are bs.ode.solve's arguments. Here the solver is method=, such as 'kvaerno5', and "
    "max_steps is options={'max_num_steps': ...}."
)


@eagerly
def odeint(
    func: Callable[[Tensor, Any], Any],
    y0: Any,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: dict[str, Any] | None = None,
    event_fn: Callable[[Tensor, Any], Tensor] | None = None,
) -> Any:
    """Return the solution at the times `t`, [T, ...], differentiated by `Backprop`.

    With `event_fn`, return the time at which it first reaches zero, and the first and last states.
    """
    return _integrate(func, y0, t, rtol, atol, method, options, event_fn, Backprop())


@eagerly
def odeint_adjoint(
    func: Callable[[Tensor, Any], Any],
    y0: Any,
    t: Tensor,
    *,
    rtol: Any = 1e-7,
    atol: Any = 1e-9,
    method: str | None = None,
    options: dict[str, Any] | None = None,
    event_fn: Callable[[Tensor, Any], Tensor] | None = None,
    adjoint_rtol: Any = None,
    adjoint_atol: Any = None,
    adjoint_method: str | None = None,
    adjoint_options: dict[str, Any] | None = None,
    adjoint_params: Any = None,
) -> Any:
    """`odeint`, differentiated by `InterpolatingAdjoint(checkpointing=True)`.

    Whatever `func` captures gets its gradient, so `adjoint_params` is not needed. Both passes use
    the same method and options, and the tighter of each pair of tolerances.
    """
    if adjoint_method not in (None, method or "dopri5"):
        raise ValueError(f"adjoint_method={adjoint_method!r} is not supported: it must be method.")
    for name, value in (adjoint_options or {}).items():
        is_shared = name in (options or {}) and (options or {})[name] is value
        if not (is_shared or (name, value) in [("norm", "seminorm"), *(options or {}).items()]):
            raise ValueError(
                f"adjoint_options[{name!r}] is not supported: the backward pass uses options."
            )
    rtol, atol = _tighter(rtol, adjoint_rtol), _tighter(atol, adjoint_atol)
    sensitivity = InterpolatingAdjoint(checkpointing=True)
    return _integrate(func, y0, t, rtol, atol, method, options, event_fn, sensitivity)


def odeint_event(
    func: Callable[[Tensor, Any], Any],
    y0: Any,
    t0: Tensor,
    *,
    event_fn: Callable[[Tensor, Any], Tensor],
    reverse_time: bool = False,
    odeint_interface: Callable[..., Any] = odeint,
    **kwargs: Any,
) -> Any:
    """Return the time at which any entry of `event_fn` first reaches zero, and the first and last
    states. Tensors that only `event_fn` captures get their gradients too."""
    if odeint_interface not in (odeint, odeint_adjoint):
        raise ValueError("odeint_interface must be bs.ode.odeint or bs.ode.odeint_adjoint.")
    t0 = as_tensor(t0, "t0").reshape(())
    t0 = t0 if t0.is_floating_point() else t0.double()
    t = torch.stack([t0, torch.full_like(t0, -math.inf if reverse_time else math.inf)])
    return odeint_interface(func, y0, t, event_fn=event_fn, **kwargs)


def _tighter(forward: Any, backward: Any) -> Any:
    if backward is None:
        return forward
    if not all(isinstance(each, float | int) for each in (forward, backward)):
        raise ValueError("adjoint_rtol and adjoint_atol are supported only with numbers.")
    return min(forward, backward)


def _settings(
    method: str | None, options: dict[str, Any], t: Tensor, has_event: bool
) -> dict[str, Any]:
    """Return the arguments of `set_up` that `method` and `options` stand for."""
    method = method or "dopri5"
    if method in _ADAPTIVE:
        known = [*_OPTIONS, "step_t", "jump_t"]
        settings = {_OPTIONS[name]: options[name] for name in _OPTIONS if name in options}
        settings["solver"] = _ADAPTIVE[method]
        if settings.get("max_steps") is not None:  # There it counts from each of the times `t`.
            settings["max_steps"] = min(settings["max_steps"] * max(len(t) - 1, 1), 2**31)
        if given := [options[name] for name in known[-2:] if options.get(name) is not None]:
            settings["stops"] = torch.cat([torch.as_tensor(each).reshape(-1) for each in given])
    elif method in _FIXED:
        known, step = ["step_size"], options.get("step_size")
        if step is None and has_event:
            raise ValueError(
                f"With event_fn, method={method!r} needs options={{'step_size': ...}}."
            )
        solver = _FIXED_SOLVERS[method](math.inf if step is None else step)
        settings = {"solver": solver, "stops": t[1:-1] if step is None else None}
    else:
        names = ", ".join([*_ADAPTIVE, *_FIXED])
        raise ValueError(f"method={method!r} is not supported. Choose one of {names}.")
    for name in options.keys() - known:
        raise ValueError(
            f"options[{name!r}] is not supported with method={method!r}, which takes "
            f"{', '.join(known)}."
        )
    return settings


def _first_zero(
    entries: Callable[[Tensor, Any], Tensor], start: Tensor
) -> list[ContinuousCallback]:
    """End the solve when any of `entries` reaches zero. Any that start there are watched apart."""
    signs = start.sign()

    def least(chosen: Tensor, signs: Tensor | int) -> ContinuousCallback:
        return ContinuousCallback(
            lambda t, u: (entries(t, u).flatten() * signs)[chosen].min()[None], terminal=True
        )

    apart, others = (signs == 0).nonzero(), signs.nonzero()
    return [*(least(each, 1) for each in apart), *([least(others, signs)] if len(others) else [])]


def _integrate(
    func: Callable[[Tensor, Any], Any],
    y0: Any,
    t: Tensor,
    rtol: Any,
    atol: Any,
    method: str | None,
    options: dict[str, Any] | None,
    event_fn: Callable[[Tensor, Any], Tensor] | None,
    sensitivity: Sensitivity,
) -> Any:
    for name in (*_HOOKS, *(f"{hook}_adjoint" for hook in _HOOKS)):
        if hasattr(func, name):
            raise ValueError(f"func.{name} is not supported. Use bs.ode.solve and its callbacks.")
    if not (isinstance(t, Tensor) and t.is_floating_point() and t.ndim == 1 and len(t)):
        raise TypeError(
            "t must be a floating-point tensor of one dimension, starting at y0's time."
        )
    is_tuple = isinstance(y0, tuple | list)
    if not all(isinstance(each, Tensor) for each in (y0 if is_tuple else [y0])):
        raise TypeError("y0 must be a tensor, or a tuple of tensors.")

    def each(function: Callable[[Tensor], Tensor], state: Any) -> Any:
        return tuple(map(function, state)) if is_tuple else function(state)

    def on_row(function: Callable[[Tensor, Any], Any], time: Tensor, u: Any) -> Any:
        return function(time[0], each(lambda y: y[0], u))

    def field(time: Tensor, u: Any) -> Any:
        slope = on_row(func, time, u)
        if not is_tuple and getattr(slope, "shape", None) != y0.shape:
            found = list(slope.shape) if isinstance(slope, Tensor) else type(slope).__name__
            raise ValueError(f"func must return y0's shape, {list(y0.shape)}, but gave {found}.")
        return each(lambda y: y[None], slope)

    u0 = each(lambda y: y[None], y0)
    layout, span, callbacks = Layout(u0), (t[0], t[-1]), []
    if event_fn is not None:
        if len(t) != 2:
            raise ValueError(f"With event_fn, t must have 2 entries, but has {len(t)}.")
        start = event_fn(t[0].to(layout.device, layout.dtype), y0)
        callbacks = _first_zero(functools.partial(on_row, event_fn), start.detach().flatten())
        span = t[0], math.inf * (t[1] - t[0]).detach().sign()

    settings = _settings(method, options or {}, t, event_fn is not None)
    problem = set_up(
        field,
        layout,
        span,
        saveat=t if event_fn is None else t[:1],
        callbacks=callbacks,
        rtol=tuple(rtol) if is_tuple and isinstance(rtol, list) else rtol,
        atol=tuple(atol) if is_tuple and isinstance(atol, list) else atol,
        **settings,
    )
    try:
        solution = integrate(problem, layout.flatten(u0, "y0"), sensitivity)
    except SolveError as error:
        error.add_note(_OTHER_NAMES)
        raise
    if event_fn is None:
        return each(lambda ys: ys.squeeze(1), solution.ys)
    ends = zip(y0, solution.u_final, strict=True) if is_tuple else [(y0, solution.u_final)]
    states = tuple(torch.stack([first, last[0]]) for first, last in ends)
    return solution.t_final[0].to(t), states if is_tuple else states[0]
