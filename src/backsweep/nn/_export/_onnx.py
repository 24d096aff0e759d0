"""A layer as one of ONNX's own `RNN`, `GRU` and `LSTM` nodes."""

from typing import Any

import torch
from torch import Tensor

from backsweep.nn._dispatch._stack import Stack, Tensors

# Where each of ONNX's gates is in torch's weights: iofc from ifgo, and zrh from rzn.
_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}


def onnx_layer(lengths: Tensor | None, x: Tensor, layer: Stack) -> Tensors:
    """Return the output [T, B, directions * H], arbitrary on padding, then the final states."""
    weights, states, directions = layer.weights, layer.initial, layer.directions
    (kind, _, activation), units = layer.mode.partition("_"), weights[0].weight_hh.shape[1]

    def gathered(name: str) -> Tensor:
        blocks = torch.stack([getattr(of_direction, name) for of_direction in weights])
        return torch.cat([blocks.narrow(1, gate * units, units) for gate in _GATES[kind]], 1)

    attributes: dict[str, Any] = {"hidden_size": units}
    attributes["direction"] = "bidirectional" if directions == 2 else "forward"
    if kind == "GRU":
        attributes["linear_before_reset"] = 1
    if activation:
        attributes["activations"] = [activation.capitalize()] * directions
    has_bias = weights[0].bias_ih is not None
    bias = torch.cat([gathered("bias_ih"), gathered("bias_hh")], 1) if has_bias else None
    # ONNX does not say what a row of length zero returns, so it takes a step that is discarded.
    counts = None if lengths is None else (lengths + (lengths == 0)).to(x.device, torch.int32)
    y, *finals = torch.onnx.ops.symbolic_multi_out(
        kind,
        [x, gathered("weight_ih"), gathered("weight_hh"), bias, counts, *states],
        attributes,
        dtypes=[x.dtype] * (1 + len(states)),
        shapes=[[x.shape[0], directions, x.shape[1], units], *[list(s.shape) for s in states]],
    )
    y, *finals = [result.to(x.device) for result in (y, *finals)]  # They are made on the CPU.
    if lengths is not None:
        empty = (lengths == 0).to(x.device).unsqueeze(1)
        finals = [torch.where(empty, *pair) for pair in zip(states, finals, strict=True)]
    return y.squeeze(1) if directions == 1 else torch.cat([y[:, 0], y[:, 1]], 2), *finals
