"""The same layer as a jitted `lax.scan`, with the input projection hoisted out of it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.nn import sigmoid
from torch import Tensor, nn

from benchmarks.measures import Job
from benchmarks.workloads import Workload, assert_agree


def _cell(mode: str, from_x: Any, from_h: Any, h: Any, c: Any) -> tuple[Any, Any]:
    if mode == "LSTM":
        i, f, g, o = jnp.split(from_x + from_h, 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        return sigmoid(o) * jnp.tanh(c), c
    if mode == "GRU":
        (xr, xu, xn), (hr, hu, hn) = jnp.split(from_x, 3, -1), jnp.split(from_h, 3, -1)
        n = jnp.tanh(xn + sigmoid(xr + hr) * hn)
        return n + sigmoid(xu + hu) * (h - n), c
    return jnp.tanh(from_x + from_h), c


def _loss(mode: str, weights: list[Any], x: Any) -> Any:
    weight_ih, weight_hh, bias_ih, bias_hh = weights

    def step(state: tuple[Any, Any], from_x: Any) -> tuple[Any, Any]:
        state = _cell(mode, from_x, state[0] @ weight_hh.T + bias_hh, *state)
        return state, state[0]

    zeros = jnp.zeros((*x.shape[1:-1], weight_hh.shape[1]))
    return jnp.square(jax.lax.scan(step, (zeros, zeros), x @ weight_ih.T + bias_ih)[1]).sum()


def _job(gradient: Any, layer: nn.RNNBase, x: Tensor) -> Job:
    *weights, batch = (jnp.asarray(t.detach().numpy()) for t in (*layer.parameters(), x))
    jitted = jax.jit(gradient)
    return lambda: torch.from_dlpack(jax.block_until_ready(jitted(weights, batch))[1])


def training_job(work: Workload) -> Job:
    job = _job(jax.grad(functools.partial(_loss, work.layer.mode)), work.layer, work.x)
    assert_agree(job(), work.theirs())
    return job


def per_sample_job(layer: nn.RNNBase, x: Tensor) -> Job:
    return _job(jax.vmap(jax.grad(functools.partial(_loss, layer.mode)), (None, 1)), layer, x)
