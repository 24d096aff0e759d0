"""The three functions, and their arguments."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep._dynamo import dynamo_disabled
from backsweep._tape_context import unobserved
from backsweep._torch import Nested
from backsweep.ode._arguments import ArrayLike, as_tensor, positive
from backsweep.ode._host_sync import largest
from backsweep.ode._odeint._direct_solve import Integrated
from backsweep.ode._odeint._dispatch import by_adjoint, by_backprop
from backsweep.ode._odeint._events import first_zero, refuse_lost_gradient
from backsweep.ode._odeint._parameters import only_in
from backsweep.ode._problem._analysis import prepare
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._layout import StateLayout
from backsweep.ode._problem._setup import set_up
from backsweep.ode._solution import SolveError
from backsweep.ode._solvers import _tableaus
from backsweep.ode._solvers._esdirk import Kvaerno5
from backsweep.ode._solvers._explicit import Bosh3, Dopri5, FixedStep, Tsit5
from backsweep.ode._solvers._rosenbrock import Rodas5P

_ADAPTIVE = {
    "dopri5": Dopri5(),
    "bosh3": Bosh3(),
    "tsit5": Tsit5(),
    "kvaerno5": Kvaerno5(),
    "rodas5p": Rodas5P(),
}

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
    "Those are bs.ode.solve's arguments. Here the solver is method=, such as 'kvaerno5', "
    "max_steps is options={'max_num_steps': ...}, and dt is options={'step_size': ...}."
)


@dynamo_disabled
def odeint(
    func: Callable[[Tensor, Nested], Nested],
    y0: Tensor | Sequence[Tensor],
    t: Tensor,
    *,
    rtol: ArrayLike = 1e-7,
    atol: ArrayLike = 1e-9,
    method: str | None = None,
    options: Mapping[str, object] | None = None,
    event_fn: Callable[[Tensor, Nested], Tensor] | None = None,
) -> Nested:
    """torchdiffeq's `odeint`: solve `dy/dt = func(t, y)`, with autograd's graph of the steps.

    An explicit method calls `func` once a stage, so it may use dropout or update buffers.

    Example:
        >>> bs.ode.odeint(lambda t, y: -y, torch.tensor(1.0), torch.tensor([0.0, 1.0]))
        tensor([1.0000, 0.3679])

    Args:
        func: gets a 0-d `t`, and `y` in the shape of `y0`. All of the state shares its steps.
        y0: a tensor of any shape, or a tuple of them.
        t: [T], increasing or decreasing. The first is the time of `y0`.
        rtol: the relative tolerance, or one for each tensor of `y0`.
        atol: the absolute tolerance, likewise.
        method: "dopri5" (the default), "bosh3", "tsit5", "rodas5p" or "kvaerno5"; or, with fixed
            steps,
            "euler", "midpoint", "heun2", "heun3" or "rk4", which is the 3/8 rule.
        options: "first_step", "max_step", "max_num_steps", "step_t" and "jump_t" for an adaptive
            method. A fixed one takes "step_size", and by default steps from each `t` to the next.
        event_fn: ends the solve when any of its entries reaches zero. `t` then has two entries,
            which give the start and the direction.

    Returns:
        The states, [T, ...]. With `event_fn`, the event's time, and the first and last states.

    References:
        Chen, Rubanova, Bettencourt and Duvenaud, Neural ordinary differential equations, NeurIPS
        2018.
    """
    return _integrate(func, y0, t, rtol, atol, method, options, event_fn, by_backprop)


@dynamo_disabled
def odeint_adjoint(
    func: Callable[[Tensor, Nested], Nested],
    y0: Tensor | Sequence[Tensor],
    t: Tensor,
    *,
    rtol: ArrayLike = 1e-7,
    atol: ArrayLike = 1e-9,
    method: str | None = None,
    options: Mapping[str, object] | None = None,
    event_fn: Callable[[Tensor, Nested], Tensor] | None = None,
    adjoint_rtol: float | None = None,
    adjoint_atol: float | None = None,
    adjoint_method: str | None = None,
    adjoint_options: Mapping[str, object] | None = None,
    adjoint_params: Iterable[Tensor] | None = None,
) -> Nested:
    """`odeint`, differentiated by `InterpolatingAdjoint(checkpointing=True)`, in less memory.

    With fixed steps it gives the exact gradient of those steps, from checkpoints. A `func` that
    draws random numbers or updates buffers keeps the whole graph, and warns.

    Example:
        >>> k, t = torch.tensor(1.0, requires_grad=True), torch.tensor([0.0, 1.0])
        >>> ys = bs.ode.odeint_adjoint(lambda t, y: -k * y, torch.tensor(1.0), t)
        >>> torch.autograd.grad(ys[-1], k)
        (tensor(-0.3679),)

    Args:
        func: as in `odeint`. It is called again in the backward pass.
        y0: a tensor of any shape, or a tuple of them.
        t: [T], increasing or decreasing. The first is the time of `y0`.
        rtol: the relative tolerance.
        atol: the absolute tolerance.
        method: as in `odeint`.
        options: as in `odeint`.
        event_fn: as in `odeint`.
        adjoint_rtol: both passes use the tighter of this and `rtol`.
        adjoint_atol: likewise.
        adjoint_method: must be `method`, if it is given.
        adjoint_options: may repeat `options`, or ask for the "seminorm".
        adjoint_params: the only tensors, besides `y0` and `t`, that get gradients. By default,
            whatever `func` captures does.

    Returns:
        What `odeint` does.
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
    if adjoint_params is not None:
        adjoint_params = (
            [adjoint_params] if isinstance(adjoint_params, Tensor) else [*adjoint_params]
        )
        if not all(isinstance(each, Tensor) for each in adjoint_params):
            raise TypeError(
                "adjoint_params must be a sequence of tensors, such as func.parameters()."
            )
    return _integrate(
        func, y0, t, rtol, atol, method, options, event_fn, by_adjoint, adjoint_params
    )


def odeint_event(
    func: Callable[[Tensor, Nested], Nested],
    y0: Tensor | Sequence[Tensor],
    t0: Tensor,
    *,
    event_fn: Callable[[Tensor, Nested], Tensor],
    reverse_time: bool = False,
    odeint_interface: Callable[..., Nested] = odeint,
    **kwargs: object,
) -> Nested:
    """Solve from `t0` until any entry of `event_fn` reaches zero, as torchdiffeq's function does.

    Example:
        >>> y0, t0 = torch.tensor(1.0), torch.tensor(0.0)
        >>> bs.ode.odeint_event(lambda t, y: -y, y0, t0, event_fn=lambda t, y: y - 0.5)
        (tensor(0.6931), tensor([1.0000, 0.5000]))

    Args:
        func: as in `odeint`.
        y0: a tensor of any shape, or a tuple of them.
        t0: the time of `y0`.
        event_fn: of `t` and `y`. Tensors that only it captures get their gradients too.
        reverse_time: whether to solve backwards.
        odeint_interface: `odeint` or `odeint_adjoint`.
        **kwargs: for that function.

    Returns:
        The event's time, and the first and last states, [2, ...].
    """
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
    method: str | None, options: Mapping[str, Any], t: Tensor, has_event: bool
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
            stops = (torch.as_tensor(each, device=t.device).reshape(-1) for each in given)
            settings["stops"] = torch.cat([*stops])
    elif method in _FIXED:
        known, step = ["step_size"], options.get("step_size")
        if step is None and has_event:
            raise ValueError(
                f"With event_fn, method={method!r} needs options={{'step_size': ...}}."
            )
        dt = math.inf if step is None else positive(step, "options['step_size']")
        solver = _FIXED_SOLVERS[method](dt)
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


def _check(func: Any, y0: Sequence[Any], t: Any, has_event: bool) -> None:
    for name in (*_HOOKS, *(f"{hook}_adjoint" for hook in _HOOKS)):
        if hasattr(func, name):
            raise ValueError(f"func.{name} is not supported. Use bs.ode.solve and its callbacks.")
    if not (isinstance(t, Tensor) and t.is_floating_point() and t.ndim == 1 and len(t)):
        raise TypeError(
            "t must be a floating-point tensor of one dimension, starting at y0's time."
        )
    if has_event and len(t) != 2:
        raise ValueError(f"With event_fn, t must have 2 entries, but has {len(t)}.")
    steps = t.detach().diff(prepend=t.detach()[:1])
    if all(largest(~(steps >= 0), ~(steps <= 0))):
        raise ValueError("t must be increasing or decreasing, with no NaN.")
    if not (y0 and all(isinstance(each, Tensor) for each in y0)):
        raise TypeError("y0 must be a tensor, or a tuple of tensors.")
    kinds = sorted({f"{each.dtype} on {each.device}" for each in y0})
    if len(kinds) > 1 or not y0[0].is_floating_point():
        raise TypeError(
            "y0 must have one real floating-point dtype and one device, but has "
            f"{', '.join(kinds)}. Convert it with .float() or torch.view_as_real."
        )


def _slopes(result: Any, y0: Sequence[Tensor], is_tuple: bool) -> tuple[Tensor, ...]:
    """Return what `func` gave, in the shapes of `y0`."""
    if is_tuple and not (isinstance(result, tuple | list | Tensor) and len(result) == len(y0)):
        raise ValueError(f"func must return a tuple of {len(y0)} tensors, as y0 is.")

    def shaped(place: int, slope: Any) -> Tensor:
        y = y0[place]
        slope = torch.full_like(y, slope) if isinstance(slope, float | int) else slope
        if isinstance(slope, Tensor) and not slope.is_complex():
            if slope.shape == y.shape:
                return slope
            if slope.numel() == y.numel() and (
                is_tuple or slope.squeeze().shape == y.squeeze().shape
            ):
                return slope.reshape(y.shape)
            pairs = zip(slope.shape[::-1], y.shape[::-1], strict=False)
            if slope.ndim <= y.ndim and all(size in (1, full) for size, full in pairs):
                return slope.expand(y.shape)
        name = f"y0[{place}]" if is_tuple else "y0"
        found = (
            f"{slope.dtype} of shape {list(slope.shape)}"
            if isinstance(slope, Tensor)
            else f"a {type(slope).__name__}"
        )
        raise ValueError(
            f"func must return a real tensor that broadcasts to {name}'s shape, {list(y.shape)}, "
            f"but gave {found}."
        )

    return tuple(shaped(*each) for each in enumerate(result if is_tuple else [result]))


def _integrate(
    func: Callable[[Tensor, Any], Any],
    y0: Any,
    t: Tensor,
    rtol: Any,
    atol: Any,
    method: str | None,
    options: Mapping[str, Any] | None,
    event_fn: Callable[[Tensor, Any], Tensor] | None,
    solver: Callable[[Problem, Tensor, bool], Integrated],
    parameters: Sequence[Tensor] | None = None,
) -> Any:
    is_tuple, options = isinstance(y0, tuple | list), options or {}
    parts = tuple(y0) if is_tuple else (y0,)
    _check(func, parts, t, event_fn is not None)
    # A 16-bit state is summed in float32, and no finer than its slopes allow.
    dtype, is_narrow = parts[0].dtype, parts[0].dtype.itemsize < 4
    rtol, atol = (
        tuple(x) if isinstance(x, list | tuple) and is_tuple else (x,) * len(parts)
        for x in (rtol, atol)
    )
    if is_narrow:
        # So far from zero, 16 bits would not resolve the span.
        [is_far] = largest((t[0].abs() > 4 * (t[-1] - t[0]).abs())[None])
        rtol = tuple(torch.as_tensor(each).clamp(min=torch.finfo(dtype).eps / 4) for each in rtol)
        atol = tuple(torch.as_tensor(each).clamp(min=torch.finfo(dtype).eps ** 2) for each in atol)

    def as_given(function: Callable[[Tensor, Any], Any], time: Tensor, y: Sequence[Tensor]) -> Any:
        if is_narrow:
            time, y = time if is_far else time.to(dtype), tuple(each.to(dtype) for each in y)
        return function(time, y if is_tuple else y[0])

    def field(time: Tensor, y: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return _slopes(as_given(func, time, y), y, is_tuple)

    def solve(t: Tensor, *y0: Tensor) -> list[Tensor]:
        layout = StateLayout(y0 := tuple(each.float() if is_narrow else each for each in y0), False)
        u0, times = layout.flatten(y0, "y0"), t.float() if t.itemsize < 4 else t
        span: Any = times[0], times[-1]
        callbacks, event = [], event_fn and functools.partial(as_given, event_fn)
        if event is not None:
            callbacks = first_zero(event, times[0].to(layout.device, layout.dtype), y0)
            span = times[0], math.inf * (times[1] - times[0]).detach().sign()
        settings = _settings(method, options, times, event is not None)
        settings |= {"saveat": times if event is None else times[:1], "rtol": rtol, "atol": atol}
        setting = functools.partial(set_up, field, layout, span, callbacks=callbacks, **settings)
        result = solver(prepare(setting, u0, coarsest=1e-3), u0, options.get("jump_t") is not None)
        if event is None:
            return [each.to(dtype) for each in layout.nest(result.ys)]
        refuse_lost_gradient(event, layout, result.t, result.u)
        states = layout.nest(torch.stack([u0, result.u]))
        return [result.t[0].to(t), *(each.to(dtype) for each in states)]

    def run() -> Sequence[Tensor]:
        return solve(t, *parts) if parameters is None else only_in(solve, [t, *parts], parameters)

    try:
        outputs = unobserved(run, (t, parts, event_fn), list)
    except SolveError as error:
        error.add_note(_OTHER_NAMES)
        raise
    states = tuple(outputs[-len(parts) :]) if is_tuple else outputs[-1]
    return states if event_fn is None else (outputs[0], states)
