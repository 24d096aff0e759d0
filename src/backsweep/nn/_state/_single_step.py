"""One time step of a layer, without the fixed cost of a sweep.

On a CPU one kernel takes the whole step for a few rows without gradients, and `FusedStep` serves
more rows, or a graph. Anything else takes `cell_step`. Each way returns None for a call that it
does not serve, and leaves errors to the layer.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backsweep import _torch
from backsweep._tape_context import is_recording
from backsweep.kernels import CELLS, requested_backend, to_device, try_cpu
from backsweep.nn._dispatch._stack import Stack, Tensors
from backsweep.nn._dispatch._step import cell_step
from backsweep.nn._inputs._operands import Weights, weight_shapes
from backsweep.nn._layers import GRU, LSTM, RNN, LayerBase
from backsweep.recurrence import FusedStep, autocast_dtype

_LAYERS, _PLAIN, _DTYPES = (LSTM, GRU, RNN), (nn.Parameter, Tensor), (torch.float32, torch.float64)
_STREAMED_BYTES = 2**20  # of weights, times rows; past this a matrix product is faster
_FUSED_BYTES = 2**21  # of a layer's weights, which a fused step packs every time


def has_fast_step(layer: Any, x: Tensor) -> bool:
    """Whether `fast_step` may be tried."""
    return (
        type(layer) in _LAYERS
        and type(x) is Tensor
        and x.dtype in _DTYPES
        and not x.is_neg()
        and x.shape[1] == layer.input_size
        and _torch.runs_plainly()
        and not _torch.has_hooks(layer)
        and not _torch.has_assigned_weights(layer)
        and requested_backend() == "auto"
        and not (torch.is_autocast_enabled("cpu") if x.is_cpu else autocast_dtype(x.device))
    )


def fast_step(layer: Any, x: Tensor, parts: Tensors, reset: Tensor | None) -> Tensors | None:
    """Return the output [B, P] and the parts of the next state, or None.

    Args:
        parts: of the state; none for zeros.
        reset: booleans [B], the rows that start from zeros.
    """
    if parts and x.is_cpu and not (layer.training and layer.dropout):
        sizes = layer.num_layers, *x.shape, layer.hidden_size, layer.proj_size
        kernel = _kernel(layer.mode, x.dtype, layer.bias, *sizes)
        if kernel is not None and (result := _in_kernel(kernel, layer, x, parts, reset)):
            return result
    return _in_cells(layer, x, parts if reset is None else restarted(parts, reset))


def restarted(parts: Tensors, rows: Tensor, starts: Tensors = ()) -> Tensors:
    """Return the parts of a state, with `rows` put back to `starts`, [layers, width], or zeros."""
    if not parts:
        return parts
    # A new tensor, since the graph keeps it and the caller may write to theirs.
    kept = ~to_device(rows, parts[0].device).unsqueeze(1)
    if not starts:
        return [torch.where(kept, part, 0.0) for part in parts]
    return [
        torch.where(kept, p, start.unsqueeze(1)) for p, start in zip(parts, starts, strict=True)
    ]


class _Kernel(NamedTuple):
    names: Sequence[str]  # five for each layer
    shapes: Sequence[tuple[int, ...]]  # of `h`, `c` and those weights; () if absent
    streaming: Callable[[], Callable[..., None] | None]  # compiled at its first use
    fused: FusedStep | None


@functools.lru_cache(256)
def _kernel(mode: str, dtype: torch.dtype, bias: bool, *sizes: int) -> _Kernel | None:
    layers, rows, inputs, units, projection = sizes
    outputs, names, shapes = projection or units, [], []
    for layer in range(layers):
        own = weight_shapes(mode, outputs if layer else inputs, units, bias, projection)
        names += [f"{name}_l{layer}" for name in Weights._fields]
        shapes += [own.get(name, ()) for name in Weights._fields]
    size = sum(map(math.prod, shapes)) * dtype.itemsize
    streams = rows * size <= _STREAMED_BYTES
    fuses = rows and not projection and size <= layers * _FUSED_BYTES
    if not (streams or fuses) or (cpu := try_cpu("auto", lambda cpu: cpu)) is None:
        return None

    @functools.cache
    def streaming() -> Callable[..., None] | None:
        form = CELLS[mode], dtype.itemsize, layers, inputs, units, outputs
        return try_cpu("auto", lambda cpu: cpu.streaming_step(*form)) if streams else None

    state = (layers, rows, outputs), (layers, rows, units) if mode == "LSTM" else ()
    fused = FusedStep(cpu, mode, dtype, layers, rows, inputs, units) if fuses else None
    return _Kernel(names, (*state, *shapes), streaming, fused)


def _in_kernel(
    kernel: _Kernel, layer: LayerBase, x: Tensor, parts: Tensors, reset: Tensor | None
) -> Tensors | None:
    tensors: list[Any]
    dtype, tensors = x.dtype, [parts[0], parts[1] if kernel.shapes[1] else None]
    tensors += map(_torch.own_parameters(layer).get, kernel.names)
    addresses = [0] * len(tensors)
    for index, shape in enumerate(kernel.shapes):
        if (tensor := tensors[index]) is None and not shape:
            continue
        if not (
            type(tensor) in _PLAIN
            and tensor.dtype is dtype
            and tensor.shape == shape
            and tensor.is_cpu
            and tensor.is_contiguous()
        ):
            return None
        addresses[index] = tensor.data_ptr()
    if not (reset is None or (type(reset) is Tensor and reset.is_cpu)):
        return None
    x, has_graph = x.contiguous(), torch.is_grad_enabled()
    if not has_graph and reset is None and (run := kernel.streaming()):
        size, h, c = kernel.shapes[0][1:], torch.empty_like(parts[0]), tensors[1]
        y, c = x.new_empty(size), None if c is None else torch.empty_like(c)
        results = y.data_ptr(), h.data_ptr(), 0 if c is None else c.data_ptr()
        run(size[0], x.data_ptr(), *addresses, *results)
        return (y, h) if c is None else (y, h, c)
    if (fused := kernel.fused) is None or (has_graph and is_recording.get()):
        return None  # A tape knows the nodes of torch's cell.
    del tensors[6::5]  # the projections
    flags = None if reset is None else reset.contiguous()
    return try_cpu("auto", lambda _: fused(flags, x, *tensors))


def _in_cells(layer: LayerBase, x: Tensor, parts: Tensors) -> Tensors | None:
    mode = layer.mode
    weights = [
        Weights(**{name.rpartition("_l")[0]: getattr(layer, name) for name in names})
        for names in layer._all_weights
    ]
    first = weights[0].weight_ih
    is_sharded = hasattr(first, "placements")
    if is_sharded or any(t.dtype != x.dtype or t.device != x.device for t in (first, *parts)):
        return None

    def step(x: Tensor, index: int, state: Tensors) -> Tensors:
        new = cell_step(mode, weights[index], x, state)
        return [new[0], *new]

    stack = Stack(mode, weights, parts, 1, layer.dropout if layer.training else 0.0)
    stack = stack if parts else stack._replace(initial=stack.state_in(x.dtype, len(x)))
    y, *new = stack.by_direction(step, x)
    return [y.clone(), *new]  # The caller may change `y` in place.
