"""The manual's cells as jitted `lax.scan`s, with all that can be hoisted out of them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.lax import scan
from jax.nn import log_sigmoid, sigmoid, softplus
from torch import Tensor, nn

from benchmarks.measures import Job

_Weights = dict[str, Any]


def _linear(w: _Weights, name: str, x: Any) -> Any:
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def _min_gru(w: _Weights, x: Any) -> Any:
    def step(h: Any, z: Any) -> Any:
        gate, candidate = jnp.split(z, 2, -1)
        h = h + sigmoid(gate) * (candidate - h)
        return h, h

    z = _linear(w, "linear", x)
    return scan(step, jnp.zeros((z.shape[1], z.shape[2] // 2)), z)[1]


def _lru(w: _Weights, x: Any) -> Any:
    pole = jnp.exp(-jnp.exp(w["log_decay"]) + 1j * w["phase"])
    u = jnp.sqrt(1 - jnp.abs(pole) ** 2) * (x @ w["B"].real.T + 1j * (x @ w["B"].imag.T))
    h = scan(lambda h, u: (pole * h + u,) * 2, jnp.zeros_like(u[0]), u)[1]
    return h.real @ w["C"].real.T - h.imag @ w["C"].imag.T


def _selective_scan(w: _Weights, x: Any) -> Any:
    def step(h: Any, inputs: Any) -> Any:
        dt, u, b, c = inputs
        h = jnp.exp(dt[..., None] * a) * h + (dt * u)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(2)

    a, u, rank = -jnp.exp(w["log_A"]), _linear(w, "widen", x), w["step.weight"].shape[1]
    dt, b, c = jnp.split(_linear(w, "select", u), [rank, rank + a.shape[1]], -1)
    inputs = softplus(_linear(w, "step", dt)), u, b, c
    return scan(step, jnp.zeros((x.shape[1], *a.shape)), inputs)[1] + w["D"] * u


def _slstm(w: _Weights, x: Any) -> Any:
    def step(state: Any, z: Any) -> Any:
        h, c, n, m = state
        recurrent = jnp.einsum("bhi,hij->bhj", h, w["R"])
        i, f, z, o = jnp.split(z.reshape(recurrent.shape) + recurrent, 4, -1)
        f = log_sigmoid(f) + m
        m = jnp.maximum(f, i)
        i, f = jnp.exp(i - m), jnp.exp(f - m)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        h = sigmoid(o) * c / n
        return (h, c, n, m), h

    zeros = jnp.zeros((x.shape[1], *w["R"].shape[:2]))
    return scan(step, (zeros,) * 4, _linear(w, "linear", x))[1]


@jax.custom_jvp
def _spike(excess: Any) -> Any:
    return (excess > 0).astype(excess.dtype)


_spike.defjvps(lambda change, _, excess: change / (1 + 25 * jnp.abs(excess)) ** 2)


def _lif(w: _Weights, x: Any) -> Any:
    def step(v: Any, current: Any) -> Any:
        v = 0.9 * v + current - (v > 1)
        return v, _spike(v - 1)

    currents = _linear(w, "linear", x)
    return scan(step, jnp.zeros_like(currents[0]), currents)[1]


def _conv_lstm(w: _Weights, x: Any) -> Any:
    def convolve(images: Any, filters: Any) -> Any:
        return jax.lax.conv(images, filters, (1, 1), "SAME")

    def step(state: Any, z: Any) -> Any:
        h, c = state
        i, f, g, o = jnp.split(z + convolve(h, from_h), 4, 1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    from_x, from_h = jnp.split(w["conv.weight"], [x.shape[2]], 1)
    z = convolve(x.reshape(-1, *x.shape[2:]), from_x) + w["conv.bias"][:, None, None]
    zeros = jnp.zeros((x.shape[1], from_h.shape[1], *x.shape[3:]))
    return scan(step, (zeros, zeros), z.reshape(*x.shape[:2], *z.shape[1:]))[1]


_LAYERS: dict[str, Callable[[_Weights, Any], Any]] = {
    "MinGRU": _min_gru,
    "LRU": _lru,
    "SelectiveScan": _selective_scan,
    "SLSTM": _slstm,
    "LIF": _lif,
    "ConvLSTM": _conv_lstm,
}


def training_job(cell: nn.Module, x: Tensor) -> Job:
    """It returns the gradient of the cell's first parameter."""
    layer, batch = _LAYERS[type(cell).__name__], jnp.asarray(x.numpy())
    weights = {name: jnp.asarray(p.detach().numpy()) for name, p in cell.named_parameters()}
    gradient, first = (
        jax.jit(jax.grad(lambda w, x: jnp.square(layer(w, x)).sum())),
        next(iter(weights)),
    )
    return lambda: torch.from_dlpack(jax.block_until_ready(gradient(weights, batch))[first])
