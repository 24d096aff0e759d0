"""The public functions."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep._dynamo import dynamo_disabled
from backsweep._torch import Nested
from backsweep.ode._arguments import ArrayLike, as_tensor, common_device
from backsweep.ode._host_sync import largest
from backsweep.ode._odeint._call import Adjoint, Call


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
            Its `callback_step`, if it has one, gets `(t, y, dt)` before each try at a step, and
            its `callback_accept_step` or `callback_reject_step` after an adaptive one.
        y0: a real or complex tensor of any shape, or a tuple of them.
        t: [T], increasing or decreasing. The first is the time of `y0`.
        rtol: the relative tolerance, or one for each tensor of `y0`.
        atol: the absolute tolerance, likewise.
        method: "dopri5" (the default), "dopri8", "tsit5", "bosh3", "fehlberg2" or "adaptive_heun";
            "rodas5p" or "kvaerno5" for a stiff problem; or, with fixed steps, "euler", "midpoint",
            "heun2", "heun3" or "rk4", which is the 3/8 rule.
        options: an adaptive method takes "first_step", "min_step", "max_step", "max_num_steps",
            "step_t", "jump_t", "norm", "dtype", "safety", "ifactor" and "dfactor". A fixed one
            takes "step_size" or "grid_constructor", "interp" and "perturb", and by default steps
            from each `t` to the next.
        event_fn: ends the solve when any of its entries reaches zero. `t` then has two entries,
            which give the start and the direction.

    Returns:
        The states, [T, ...]. With `event_fn`, the event's time, and the first and last states.

    References:
        Chen, Rubanova, Bettencourt and Duvenaud, Neural ordinary differential equations, NeurIPS
        2018.
    """
    return Call(func, y0, t, (rtol, atol), method, options, event_fn).states()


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
        func: as in `odeint`. It is called again in the backward pass, whose steps go to its
            `callback_step_adjoint`, `callback_accept_step_adjoint` and
            `callback_reject_step_adjoint`.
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
        adjoint_options: replace entries of `options` in an adaptive backward pass. Its "norm" is
            "seminorm", which leaves the parameters' gradients out of the error, or a function of
            the tuple `(t, *y, *adjoint, *adjoint_params)`.
        adjoint_params: the only tensors, besides `y0` and `t`, that get gradients. By default,
            whatever `func` captures does, and every parameter of a module. Unused ones get zeros.

    Returns:
        What `odeint` does.
    """
    if adjoint_method not in (None, method or "dopri5"):
        raise ValueError(
            f"adjoint_method={adjoint_method!r} is not supported: both passes use method. Leave "
            "it out."
        )
    tolerances = _tighter(rtol, adjoint_rtol), _tighter(atol, adjoint_atol)
    if adjoint_params is not None:
        adjoint_params = (
            [adjoint_params] if isinstance(adjoint_params, Tensor) else [*adjoint_params]
        )
        if not all(isinstance(each, Tensor) for each in adjoint_params):
            raise TypeError(
                "adjoint_params must be a sequence of tensors, such as func.parameters()."
            )
    adjoint = Adjoint(adjoint_options, adjoint_params)
    return Call(func, y0, t, tolerances, method, options, event_fn, adjoint).states()


@dynamo_disabled
def odeint_dense(
    func: Callable[[Tensor, Nested], Nested],
    y0: Tensor | Sequence[Tensor],
    t0: Tensor | float,
    t1: Tensor | float,
    *,
    rtol: ArrayLike = 1e-7,
    atol: ArrayLike = 1e-9,
    method: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[[ArrayLike], Nested]:
    """Solve from `t0` to `t1` as `odeint` does, and return the solution as a function of time.

    Example:
        >>> k = torch.tensor(1.0, requires_grad=True)
        >>> solution = bs.ode.odeint_dense(lambda t, y: -k * y, torch.tensor(1.0), 0.0, 2.0)
        >>> solution([0.5, 1.0]).detach()
        tensor([0.6065, 0.3679])
        >>> torch.autograd.grad(solution(1.0), k)
        (tensor(-0.3679),)

    Args:
        func: as in `odeint`. The solution does not call it again.
        y0: a tensor of any shape, or a tuple of them.
        t0: the time of `y0`.
        t1: the end, on either side of `t0`.
        rtol: the relative tolerance.
        atol: the absolute tolerance.
        method: as in `odeint`.
        options: as in `odeint`.

    Returns:
        A function from times of any shape, which must lie in the span, to the states, with that
        shape first. It is differentiable in `y0`, `t0` and what `func` captures, and once in its
        argument.
    """
    ends = _time(t0, "t0"), _time(t1, "t1").detach()  # No state depends on where the solve ends.
    t = torch.stack([each.to(common_device(ends)) for each in ends])
    if largest(~t.isfinite())[0]:
        raise ValueError("t0 and t1 must be finite. To solve until an event, use odeint_event.")
    return Call(func, y0, t, (rtol, atol), method, options).dense()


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
        odeint_interface: `odeint` or `odeint_adjoint`, or a `functools.partial` of either.
        **kwargs: for that function.

    Returns:
        The event's time, and the first and last states, [2, ...].
    """
    interface = odeint_interface
    while isinstance(interface, functools.partial):
        interface = interface.func
    if interface not in (odeint, odeint_adjoint):  # Another would not differentiate the event.
        raise ValueError(
            "odeint_interface must be bs.ode.odeint or bs.ode.odeint_adjoint, or a "
            "functools.partial of either."
        )
    t0 = _time(t0, "t0")
    t = torch.stack([t0, torch.full_like(t0, -math.inf if reverse_time else math.inf)])
    return odeint_interface(func, y0, t, event_fn=event_fn, **kwargs)


def _time(value: Any, name: str) -> Tensor:
    time = as_tensor(value, name)
    if time.numel() != 1 or time.is_complex():
        raise ValueError(f"{name} must be one real number, but is {time.dtype} {list(time.shape)}.")
    return (time if time.is_floating_point() else time.double()).reshape(())


def _tighter(forward: Any, backward: Any) -> Any:
    if backward is None:
        return forward
    if not all(isinstance(each, float | int) for each in (forward, backward)):
        raise ValueError("adjoint_rtol and adjoint_atol are supported only with numbers.")
    return min(forward, backward)
