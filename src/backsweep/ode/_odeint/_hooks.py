"""The `callback_*` methods of `func`, which are told of each step as `(t, y, dt)`."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep.ode._adjoints._backward_pass import BackwardPass
from backsweep.ode._autodiff._implicit_function import OrderLimit
from backsweep.ode._host_sync import largest
from backsweep.ode._odeint._state import UserState
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._step_options import Time

_NAMES = "callback_step", "callback_accept_step", "callback_reject_step"
_TIMES = (
    "The t and dt that func's callbacks get have no derivatives in the times of the solve. Detach "
    "them in the callback, or integrate the term as one more tensor of the state."
)
_STATE = (
    "With an implicit method, or a func that jumps, the y that func's callbacks get has no "
    "derivatives. Detach it in the callback, or integrate the term as one more tensor of the state."
)

_Hook = Callable[[Tensor, Any, Tensor], object] | None


class Callbacks(NamedTuple):
    step: _Hook
    accept: _Hook
    reject: _Hook


def find_callbacks(func: Any, suffix: str, is_adaptive: bool) -> Callbacks | None:
    """Return those of one pass, whose names end in `suffix`, if there are any."""
    names = [name + suffix for name in _NAMES]
    hooks = [getattr(func, name, None) for name in names]
    for name, hook in zip(names, hooks, strict=True):
        if not (hook is None or callable(hook)):
            raise TypeError(f"func.{name} must be a function of (t, y, dt), but is {hook!r}.")
        if hook is not None and name != names[0] and not is_adaptive:
            warnings.warn(
                f"func.{name} is never called, as fixed steps are not tested. Use {names[0]}, or "
                "an adaptive method.",
                stacklevel=2,
            )
    return Callbacks(*hooks) if any(each is not None for each in hooks) else None


def _on_host(value: Tensor | float) -> float:
    return largest(value.detach().reshape(-1))[0] if isinstance(value, Tensor) else value


class _Hooks:
    """Calls the user's functions, with the user's time and a positive `dt`, both in `dtype`."""

    def __init__(
        self, callbacks: Callbacks, problem: Problem, state: UserState, dtype: torch.dtype
    ) -> None:
        self._callbacks, self._state, self._layout = callbacks, state, problem.layout
        self._sign, self._dtype = 1 if problem.clock.direction is None else -1, dtype
        self._arguments: tuple[Tensor, Any, Tensor] | None = None

    def _times(self, t: float, t_to: float) -> Tensor:
        values = [self._sign * t, abs(t_to - t)]
        return torch.tensor(values, dtype=self._dtype, device=self._layout.device)

    def _announce(self, times: Tensor, y: Any) -> None:
        self._arguments = times[0], y, times[1]
        if self._callbacks.step is not None:
            self._callbacks.step(*self._arguments)

    def after(self, is_accepted: Tensor | bool) -> None:
        hook = self._callbacks.accept if _on_host(is_accepted) else self._callbacks.reject
        arguments, self._arguments = self._arguments, None
        if hook is not None and arguments is not None:
            hook(*arguments)


class ForwardHooks(_Hooks):
    """Tells of each step once, however often checkpoints or a restart repeat it.

    Args:
        t: the solve's times, if the callbacks' arguments may be differentiated.
    """

    def __init__(
        self,
        callbacks: Callbacks,
        problem: Problem,
        state: UserState,
        dtype: torch.dtype,
        t: Tensor | None,
    ) -> None:
        super().__init__(callbacks, problem, state, dtype)
        self._is_adaptive = problem.is_adaptive
        self._tried = self._passed = -math.inf  # the starts of the last try, and accepted step
        self._time_guard = None if t is None else _guard(t, _TIMES)
        self._state_guard: Tensor | None = None

    def refuse_derivatives(self, source: Tensor) -> None:
        """Learn that the states come without the graph that they would have in `source`."""
        self._state_guard = _guard(source, _STATE)

    def before(self, t: Time, t_to: Time, u: Tensor) -> None:
        t, t_to = _on_host(t), _on_host(t_to)
        if t <= self._passed or t_to == t:
            return
        self._tried, times = t, self._times(t, t_to)
        self._passed = self._passed if self._is_adaptive else t
        times = times if self._time_guard is None else times + self._time_guard.to(times)
        u = u if self._state_guard is None else u + self._state_guard
        self._announce(times, self._state.of(self._layout, u))

    def after(self, is_accepted: Tensor | bool) -> None:
        if _on_host(is_accepted):
            self._passed = self._tried
        super().after(is_accepted)


def _guard(source: Tensor, message: str) -> Tensor | None:
    """Return a zero whose gradient raises, if `source` needs one."""
    if not (torch.is_grad_enabled() and source.requires_grad):
        return None
    return OrderLimit.apply(source.sum(), 0, message)  # type: ignore[no-any-return]


class AdjointHooks(_Hooks):
    """Gives torchdiffeq's `(t's cotangent, y, y's cotangent, *gradients so far)` as the state.

    The first is not integrated here, and is zero. A tuple's tensors are joined into one vector.

    Args:
        parameters: whose gradients are given; with None, all that `func` captures.
    """

    def __init__(
        self,
        callbacks: Callbacks,
        problem: Problem,
        state: UserState,
        dtype: torch.dtype,
        parameters: Sequence[Tensor] | None,
    ) -> None:
        super().__init__(callbacks, problem, state, dtype)
        self._parameters = parameters

    def before(self, t: Time, t_to: Time, u: Tensor, of_u: Tensor, backward: BackwardPass) -> None:
        t, t_to = _on_host(t), _on_host(t_to)
        if t_to == t:
            return
        tail, captured, saves = backward.tail, backward.record.captured, backward.problem.saves.at
        if not backward.problem.is_adaptive:  # A save at its end is part of the step's own vjp.
            is_here = (saves == t).view(1, -1, 1, *[1] * len(tail))
            of_u = of_u + torch.where(is_here, backward.cotangents.ys, 0).sum(1)
        totals = dict(zip(map(id, captured), backward.of_captured, strict=True))
        gradients = [
            totals[id(each)].clone() if id(each) in totals else each.new_zeros((*each.shape, *tail))
            for each in (captured if self._parameters is None else self._parameters)
        ]
        if tail:  # A batch of cotangents comes first, as under vmap.
            of_u, *gradients = (each.movedim(-1, 0) for each in (of_u, *gradients))
        y = u.new_zeros(()), self._joined(u), self._joined(of_u), *gradients
        self._announce(self._times(t, t_to), y)

    def _joined(self, u: Tensor) -> Tensor:
        parts = self._state.narrowed(self._layout.nest(u.detach()))
        if not self._state.is_tuple:
            return parts[0]
        return torch.cat([each.reshape(*u.shape[:-2], -1) for each in parts], -1)
