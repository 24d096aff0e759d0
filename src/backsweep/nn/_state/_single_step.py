"""One time step of a layer, without the fixed cost of a sweep.

In benchmarks/streaming.py, `cell_step` is 2 to 5 times as fast as a sweep of one step,
and at batch 1 the kernel is 3 to 4 times as fast again. Each returns None for a call that it does
not serve, and leaves errors to the layer.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backsweep import _torch
from backsweep.kernels import CELLS, requested_backend, try_cpu
from backsweep.nn._dispatch._stack import Stack, Tensors
from backsweep.nn._dispatch._step import cell_step
from backsweep.nn._inputs._operands import Weights, weight_shapes
from backsweep.nn._layers import GRU, LSTM, RNN, LayerBase
from backsweep.recurrence import autocast_dtype

_LAYERS, _PLAIN, _DTYPES = (LSTM, GRU, RNN), (nn.Parameter, Tensor), (torch.float32, torch.float64)
_KERNEL_BYTES = 2**20  # of weights, times rows; past this a matrix product is faster


def fast_step(layer: Any, x: Any, state: Any) -> tuple[Tensor, Any] | None:
    """Return the output [B, P] and the next state. `state` is None or has the batch of `x`."""
    if (
        type(layer) not in _LAYERS
        or type(x) is not Tensor
        or x.dtype not in _DTYPES
        or x.shape[1:] != (layer.input_size,)
        or not _torch.runs_plainly()
        or _torch.has_hooks(layer)
        or _torch.has_assigned_weights(layer)
        or requested_backend() != "auto"
    ):
        return None
    needs_torch = torch.is_grad_enabled() or (layer.training and layer.dropout)
    is_plain = x.is_cpu and not (needs_torch or torch.is_autocast_enabled("cpu"))
    if is_plain and state is not None and (result := _in_kernel(layer, x, state)):
        return result
    return None if autocast_dtype(x.device) else _in_cells(layer, x, state)


class _Kernel(NamedTuple):
    run: Callable[..., None]
    weights: Sequence[tuple[str, tuple[int, ...]]]  # five for each layer; () if absent
    max_rows: int


@functools.lru_cache(256)
def _kernel(mode: str, dtype: torch.dtype, bias: bool, *sizes: int) -> _Kernel | None:
    layers, inputs, units, projection = sizes
    outputs, weights = projection or units, []
    for layer in range(layers):
        shapes = weight_shapes(mode, outputs if layer else inputs, units, bias, projection)
        weights += [(f"{name}_l{layer}", shapes.get(name, ())) for name in Weights._fields]
    size = sum(math.prod(shape) for _, shape in weights) * dtype.itemsize
    form = CELLS[mode], dtype.itemsize, layers, inputs, units, outputs
    run = try_cpu("auto", lambda cpu: cpu.streaming_step(*form))
    return None if run is None else _Kernel(run, weights, _KERNEL_BYTES // size)


def _in_kernel(layer: LayerBase, x: Tensor, state: Any) -> tuple[Tensor, Any] | None:
    dtype, (rows, inputs), layers, units = x.dtype, x.shape, layer.num_layers, layer.hidden_size
    kernel = _kernel(layer.mode, dtype, layer.bias, layers, inputs, units, layer.proj_size)
    if kernel is None or rows > kernel.max_rows:
        return None
    x, outputs, is_lstm = x.contiguous(), layer.proj_size or units, layer.mode == "LSTM"
    h, c = state if is_lstm else (state, None)
    parameters, addresses = _torch.own_parameters(layer), []
    operands: list[tuple[Any, tuple[int, ...]]]
    operands = [(h, (layers, rows, outputs)), (c, (layers, rows, units) if is_lstm else ())]
    for tensor, shape in operands + [(parameters.get(name), s) for name, s in kernel.weights]:
        if not shape:
            addresses.append(0)
        elif (
            type(tensor) in _PLAIN
            and tensor.dtype is dtype
            and tensor.shape == shape
            and tensor.is_cpu
            and tensor.is_contiguous()
        ):
            addresses.append(tensor.data_ptr())
        else:
            return None
    y, h = x.new_empty((rows, outputs)), torch.empty_like(h)
    c = None if c is None else torch.empty_like(c)
    results = y.data_ptr(), h.data_ptr(), 0 if c is None else c.data_ptr()
    kernel.run(rows, x.data_ptr(), *addresses, *results)
    return y, (h, c) if is_lstm else h


def _in_cells(layer: LayerBase, x: Tensor, state: Any) -> tuple[Tensor, Any] | None:
    mode, is_lstm = layer.mode, layer.mode == "LSTM"
    weights = [
        Weights(**{name.rpartition("_l")[0]: getattr(layer, name) for name in names})
        for names in layer._all_weights
    ]
    first, parts = weights[0].weight_ih, () if state is None else state if is_lstm else [state]
    is_sharded = hasattr(first, "placements")
    if is_sharded or any(t.dtype != x.dtype or t.device != x.device for t in (first, *parts)):
        return None

    def step(x: Tensor, index: int, state: Tensors) -> Tensors:
        new = cell_step(mode, weights[index], x, state)
        return [new[0], *new]

    stack = Stack(mode, weights, parts, 1, layer.dropout if layer.training else 0.0)
    stack = stack if parts else stack._replace(initial=stack.state_in(x.dtype, len(x)))
    y, *new = stack.by_direction(step, x)
    return y.clone(), tuple(new) if is_lstm else new[0]  # The caller may change `y` in place.
