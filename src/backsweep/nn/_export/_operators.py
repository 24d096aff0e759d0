"""A stack of layers as an exporter or a tracer records it: in operations that need no backsweep.

Each layer becomes an ONNX node, torch's own operator, or a scan. That operator takes no lengths,
and `torch.export` unrolls it to find its shapes, which fixes the number of steps.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from backsweep import _torch
from backsweep._devices import is_cuda
from backsweep.nn._cells import cell_step
from backsweep.nn._dispatch._sweeps import Weights, cast
from backsweep.nn._export._onnx import onnx_layer
from backsweep.nn._inputs._lengths import sequence_mask
from backsweep.recurrence import autocast_dtype, without_autocast


def is_dynamic(size: int) -> bool:
    # Strict export shows every size as an int. This module is slow to import.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(size)


def check_not_packed(input: object) -> None:
    if isinstance(input, PackedSequence):
        raise RuntimeError(
            "A PackedSequence cannot be exported or traced, as its layout would be fixed in the "
            "program. Pass the padded input, with lengths= as a tensor."
        )


def check_exportable(input: Tensor | PackedSequence, reset: object) -> Tensor:
    check_not_packed(input)
    if reset is not None:
        raise RuntimeError(
            "reset= cannot be exported or traced, as the standard recurrent operators have no such "
            "input. Leave it out, and zero those rows of hx between calls of the program."
        )
    return input  # type: ignore[return-value]


def export_stack(
    mode: str,
    x: Tensor,
    weights: Sequence[Weights],
    initial: Sequence[Tensor],
    lengths: Tensor | None,
    directions: int,
    dropout: float,
) -> list[Tensor]:
    """Return the output [T, B, directions * P], then the final `h`, and `c` for an LSTM.

    Args:
        x: [T, B, I].
        weights: for each layer, those of each direction.
        initial: `h`, with `c` for an LSTM, each [len(weights), B, features]; empty for zeros.
        lengths: [B] int64.
    """
    _check_supported(weights[0], lengths)
    results_in = x.dtype if x.dtype == torch.float64 else autocast_dtype(x.device) or x.dtype
    dtype = torch.promote_types(results_in, torch.float32) if x.is_cpu else results_in
    x, finals = cast(x, dtype), []
    weights = [Weights(*[cast(weight, dtype) for weight in of_layer]) for of_layer in weights]
    initial = [cast(state, dtype) for state in initial] or _zeros(mode, x, weights)
    valid = None if lengths is None else sequence_mask(lengths, x.shape[0], x.device).unsqueeze(2)
    x = x if valid is None else torch.where(valid, x, 0)
    with without_autocast(x.device):
        for first in range(0, len(weights), directions):
            layer = slice(first, first + directions)
            x = functional.dropout(x, dropout) if first and dropout else x
            states = [state[layer] for state in initial]
            if _torch.is_exporting_to_onnx():
                x, *final = onnx_layer(mode, x, weights[layer], states, lengths)
            elif valid is not None or (_torch.is_exporting() and is_dynamic(x.shape[0])):
                x, *final = _scanned_layer(mode, x, weights[layer], states, valid)
            else:
                x, *final = _torch_layer(mode, x, weights[layer], states)
            x = x if valid is None else torch.where(valid, x, 0)
            finals.append(final)
        results = x, *[torch.cat(states) for states in zip(*finals, strict=True)]
        return [cast(result, results_in) for result in results]


def _check_supported(weights: Weights, lengths: Tensor | None) -> None:
    is_traced = not _torch.is_exporting()
    if is_traced and lengths is not None:
        raise RuntimeError(
            "lengths= cannot be traced, as torch's recurrent operators have no such input. "
            "Use torch.export.export, or torch.onnx.export without dynamo=False."
        )
    to_onnx = torch.onnx.is_in_onnx_export() if is_traced else _torch.is_exporting_to_onnx()
    if to_onnx and weights.weight_hr is not None:
        raise RuntimeError(
            "An LSTM with proj_size cannot be exported to ONNX, whose LSTM has no projection. "
            "Use torch.export.export, or proj_size=0 with a Linear after the layer."
        )


def _zeros(mode: str, x: Tensor, weights: Sequence[Weights]) -> list[Tensor]:
    gates, outputs = weights[0].weight_hh.shape
    widths = [outputs, gates // 4] if mode == "LSTM" else [outputs]
    return [x.new_zeros(len(weights), x.shape[1], width) for width in widths]


def _torch_layer(
    mode: str, x: Tensor, weights: Sequence[Weights], states: Sequence[Tensor]
) -> Sequence[Tensor]:
    flat = [weight for of_direction in weights for weight in of_direction if weight is not None]
    states = [state.contiguous() for state in states]
    # cuDNN has a backward pass only after a forward one in training mode.
    options = weights[0].bias_ih is not None, 1, 0.0, is_cuda(x.device), len(weights) == 2, False
    layer: Callable[..., Sequence[Tensor]] = getattr(torch, mode.lower())
    return layer(x, states if mode == "LSTM" else states[0], flat, *options)


def _scanned_layer(
    mode: str, x: Tensor, weights: Sequence[Weights], states: Sequence[Tensor], valid: Tensor | None
) -> Sequence[Tensor]:
    steps = [x] if valid is None else [x, valid]
    forward = _scanned(mode, weights[0], [state[0] for state in states], steps)
    if len(weights) == 1:
        return forward[0], *[state.unsqueeze(0) for state in forward[1:]]
    flipped = [tensor.flip(0) for tensor in steps]
    y, *final = _scanned(mode, weights[1], [state[1] for state in states], flipped)
    finals = [torch.stack(pair) for pair in zip(forward[1:], final, strict=True)]
    return torch.cat([forward[0], y.flip(0)], 2), *finals


def _scanned(mode: str, weights: Weights, start: list[Tensor], steps: list[Tensor]) -> list[Tensor]:
    def step(state: list[Tensor], now: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        new = cell_step(mode, weights, now[0], state)
        if len(now) == 2:
            new = [torch.where(now[1], *pair) for pair in zip(new, state, strict=True)]
        return new, new[0].clone()

    # Given a view, the scan's own compilation guards on its base, and fails at the next layer.
    start, steps = (
        [t.clone(memory_format=torch.contiguous_format) for t in each] for each in (start, steps)
    )
    final, y = _torch.scan(step, start, steps)
    return [y, *final]
