"""The vendor route: torch's own layers, which are cuDNN's on a GPU, for the calls they serve."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._devices import is_capturing
from backsweep.kernels import CELLS, Schedule, cudnn_serves, send
from backsweep.nn._dispatch._stack import Stack, Tensors, cast
from backsweep.nn._dispatch._sweeps import sweep_layers
from backsweep.nn._inputs._operands import Weights
from backsweep.nn._inputs._tokens import TokenInput
from backsweep.recurrence import SweepConfig, check_batch_sizes, is_ordinary, with_all_derivatives

_Layers: TypeAlias = Callable[[Tensor, Stack], Tensors]

_FUNCTIONS: dict[str, Callable[..., Tensors]] = {m: getattr(torch, m.lower()) for m in CELLS}

# cuDNN's limits
_MAX_STEPS = 2**16 - 1
_MAX_ELEMENTS = 2**31 - 1


def vendor_layers(config: SweepConfig, layout: TokenInput, stack: Stack) -> _Layers | None:
    """Return what runs `stack` or some of its layers, or None if torch's cannot do this call."""
    x, (_, reset, batch_sizes), lengths = layout.tokens, layout.schedule, layout.lengths
    operands = x, batch_sizes, lengths, *stack.initial, *stack.flat_weights()
    if reset is not None or not is_ordinary(operands):
        return None
    widest = max(x.shape[1], 2 * stack.weights[0].weight_hh.shape[1])
    if layout.steps > _MAX_STEPS or not 0 < len(x) * widest <= _MAX_ELEMENTS:
        return None
    run = functools.partial(_run, config, batch_sizes)
    if batch_sizes is not None:
        check_batch_sizes(batch_sizes, layout.batch, len(x))
        return run if batch_sizes[-1] else None
    if lengths is None:
        return run
    if is_capturing(x.device):  # Packing depends on the lengths, which a replay may change.
        return None
    lengths = lengths.cpu()
    if not lengths.any():
        return None
    return run if lengths.min() == layout.steps else _packing(config, lengths, x.device)


def call_native(
    x: Tensor, stack: Stack, train: bool, flat: Tensors = (), batch_sizes: Tensor | None = None
) -> Tensors:
    """Call `torch.lstm` or its kin. cuDNN has a backward pass only after a call with `train`."""
    state, flat = [part.contiguous() for part in stack.initial], flat or stack.flat_weights()
    hx, layers = state if stack.mode == "LSTM" else state[0], len(stack.weights) // stack.directions
    options = stack.weights[0].bias_ih is not None, layers, 0.0, train, stack.directions == 2
    if batch_sizes is None:
        return _FUNCTIONS[stack.mode](x, hx, flat, *options, False)
    return _FUNCTIONS[stack.mode](x, batch_sizes.contiguous(), hx, flat, *options)


def _packing(config: SweepConfig, lengths: Tensor, device: torch.device) -> _Layers:
    """Return `_run` for padded input. Rows of length zero, which torch refuses, are left out."""
    ordered, rows = (part[: lengths.count_nonzero()] for part in lengths.sort(descending=True))
    steps = torch.arange(int(ordered[0]), device="cpu").unsqueeze(1)
    valid = steps < ordered
    packed_config, batch_sizes = dataclasses.replace(config, batch=len(rows)), valid.sum(1)
    tokens, rows = send((steps * len(lengths) + rows)[valid], device), send(rows, device)

    def run(x: Tensor, stack: Stack) -> Tensors:
        state = stack.state_in(config.precision, config.batch)
        packed = stack._replace(initial=[part.index_select(1, rows) for part in stack.initial])
        y, *finals = _run(packed_config, batch_sizes, x.index_select(0, tokens), packed)
        return y.new_zeros(len(x), y.shape[1]).index_copy(0, tokens, y), *(
            part.index_copy(1, rows, final) for part, final in zip(state, finals, strict=True)
        )

    return run


def _run(config: SweepConfig, batch_sizes: Tensor | None, x: Tensor, stack: Stack) -> Tensors:
    flat, dtype, directions = stack.flat_weights(), config.precision, stack.directions
    names = [name for name, weight in stack.weights[0]._asdict().items() if weight is not None]
    inputs, count = [x, *flat, *stack.initial], len(stack.weights)
    train = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)

    def replay(inputs: Tensors, output: Tensor) -> list[Tensor]:
        """Build the graph of our sweeps, for a derivative that cuDNN lacks."""
        rest, schedule = iter(inputs[1:]), Schedule(None, None, batch_sizes)
        weights = [Weights(**{name: next(rest) for name in names}) for _ in range(count)]
        again = Stack(config.cell, weights, list(rest), directions)
        return [cast(t, dtype) for t in sweep_layers(config, schedule, inputs[0], again, output)]

    with _torch.outside_func_transforms():
        flat = [cast(weight, dtype) for weight in flat]
        if cudnn_serves(x.device, dtype):
            flat = _torch.flatten_for_cudnn(flat, stack.mode, count // directions, directions)
        stack, x = stack._replace(initial=stack.state_in(dtype, config.batch)), cast(x, dtype)
        x = x.unflatten(0, (-1, config.batch)) if batch_sizes is None else x
        y, *finals = call_native(x, stack, train, flat, batch_sizes)
        return with_all_derivatives([y.flatten(0, -2), *finals], inputs, replay)
