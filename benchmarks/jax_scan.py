"""The same training step as a jitted `lax.scan`, with the input projection hoisted out of it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.nn import sigmoid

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


def training_job(work: Workload) -> Job:
    def loss(weights: list[Any], x: Any) -> Any:
        weight_ih, weight_hh, bias_ih, bias_hh = weights

        def step(state: tuple[Any, Any], from_x: Any) -> tuple[Any, Any]:
            state = _cell(work.layer.mode, from_x, state[0] @ weight_hh.T + bias_hh, *state)
            return state, state[0]

        zeros = jnp.zeros((x.shape[1], weight_hh.shape[1]))
        return jnp.square(jax.lax.scan(step, (zeros, zeros), x @ weight_ih.T + bias_ih)[1]).sum()

    *weights, x = (jnp.asarray(t.detach().numpy()) for t in (*work.layer.parameters(), work.x))
    gradient = jax.jit(jax.grad(loss))
    assert_agree(torch.from_numpy(np.array(gradient(weights, x)[1])), work.theirs())
    return lambda: jax.block_until_ready(gradient(weights, x))
