"""The benchmarks' solves as jitted diffrax: functions from `rtol` to a flat gradient."""

from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import optimistix
import torch
from torch import Tensor, nn

from benchmarks.stiff_problems import Fit


def _solve(field: Any, t0: Any, t1: Any, u: Any, rtol: Any, most_steps: int, **options: Any) -> Any:
    """A small `most_steps`, with a checkpoint for each, is diffrax's fastest setting."""
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field), diffrax.Tsit5(), t0, t1, None, u,
        stepsize_controller=diffrax.PIDController(rtol, rtol / 10), max_steps=most_steps,
        adjoint=diffrax.RecursiveCheckpointAdjoint(most_steps), **options,
    )  # fmt: skip


def gradient_of(loss: Any, *tensors: Tensor) -> Callable[[float], Tensor]:
    arrays = [jnp.asarray(each.numpy(force=True)) for each in tensors]

    @jax.jit
    def gradient(given: list[Any], rtol: Any) -> Any:
        return jnp.concatenate([each.ravel() for each in jax.grad(loss)(given, rtol)])

    return lambda rtol: torch.from_dlpack(jax.block_until_ready(gradient(arrays, rtol)))


def neural(
    network: nn.Module, u0: Tensor, times: Tensor, end: int, is_mapped: bool, most_steps: int = 8
) -> Callable[[float], Tensor]:
    """diffrax has no jumps, so this scans over the spans between them.

    Args:
        is_mapped: whether each sample has its own steps, under `vmap`, or all share theirs.
    """
    counts = (times.ceil() - 1).clamp(min=0).long().bincount()
    saves = torch.arange(1, end + 1).to(times).unsqueeze(1).repeat(1, int(counts.max()))
    is_used = torch.arange(saves.shape[1]) < counts.unsqueeze(1)
    saves[is_used] = times
    saves, is_used, starts = (jnp.asarray(each.numpy()) for each in (saves, is_used, u0))

    def loss(weights: list[Any], rtol: Any) -> Any:
        def field(t: Any, u: Any, _: None) -> Any:
            u = jnp.tanh(u @ weights[0].T + weights[1])
            return jnp.tanh(u @ weights[2].T + weights[3]) @ weights[4].T + weights[5]

        def span(u: Any, given: Any) -> Any:
            t0, ts, mask = given
            saveat = diffrax.SaveAt(ts=ts, t1=True)
            ys = _solve(field, t0, t0 + 1, u, rtol, most_steps, saveat=saveat).ys
            return ys[-1] / 2 + 1, jnp.square(ys[:-1]).reshape(len(ts), -1).sum(1) @ mask

        def total(u: Any) -> Any:
            return jax.lax.scan(span, u, (jnp.arange(float(end)), saves, is_used))[1].sum()

        return (jax.vmap(total) if is_mapped else total)(starts).sum() / (len(times) * starts.size)

    return gradient_of(loss, *network.parameters())


def balls(
    heights: Tensor, restitution: Tensor, end: float, flights: int
) -> Callable[[float], Tensor]:
    """diffrax's events end a solve, so this scans over as many flights as any ball has."""
    floor = diffrax.Event(lambda t, y, args, **_: y[0], optimistix.Newton(1e-5, 1e-5), False)

    def fall(t: Any, u: Any, _: None) -> Any:
        return jnp.stack([u[1], -9.81])

    def final_height(height: Any, restitution: Any, rtol: Any) -> Any:
        def flight(state: Any, _: None) -> Any:
            sol = _solve(fall, state[0], end, state[1], rtol, 16, event=floor, throw=False)
            # Without this lift, it finds the same bounce again.
            bounced = jnp.stack([1e-6, -restitution * sol.ys[-1, 1]])
            return (sol.ts[-1], jnp.where(sol.event_mask, bounced, sol.ys[-1])), None

        return jax.lax.scan(flight, (0.0, jnp.stack([height, 0.0])), length=flights)[0][1][0]

    def loss(given: list[Any], rtol: Any) -> Any:
        return jnp.square(jax.vmap(final_height, (0, None, None))(*given, rtol)).sum()

    return gradient_of(loss, heights, restitution)


def stiff_gradient(fit: Fit) -> Any:
    """Return the function from one set of factors and `rtol` to the gradient, by `Kvaerno5`.

    Forward mode halves the default's time, and for one error PI control gains some more.
    """
    problem = fit.problem

    def loss(given: Any, rtol: Any) -> Any:
        constants = given * jnp.array(problem.constants)
        controller = diffrax.PIDController(*fit.tolerances(rtol), pcoeff=0.3, icoeff=0.4)
        sol = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: jnp.stack(problem.equations(t, y, constants))),
            diffrax.Kvaerno5(), 0, fit.times[-1], None, jnp.array(problem.u0, float),
            saveat=diffrax.SaveAt(ts=fit.times), adjoint=diffrax.ForwardMode(), max_steps=10**5,
            stepsize_controller=controller,
        )  # fmt: skip
        return jnp.square(jnp.array(fit.weights) * sol.ys).sum()

    return jax.jacfwd(loss)


def parameter_sets(fit: Fit, factors: Tensor) -> Callable[[float], Tensor]:
    gradient = jax.jit(jax.vmap(stiff_gradient(fit), (0, None)))
    with jax.enable_x64(True):
        sets = jnp.asarray(factors.numpy(force=True))

    def job(rtol: float) -> Tensor:
        with jax.enable_x64(True):
            return torch.from_dlpack(jax.block_until_ready(gradient(sets, rtol)))

    return job
