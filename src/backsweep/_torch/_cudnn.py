"""cuDNN's layout of a recurrent stack's weights."""

import torch
from torch import Tensor

from backsweep._torch._checks import has

_APIS = (
    "torch._cudnn_rnn_flatten_weight",
    "torch.backends.cudnn.rnn.get_cudnn_mode",
    "torch.ops.aten._unsafe_view",
)


def flatten_for_cudnn(
    weights: list[Tensor], mode: str, layers: int, directions: int
) -> list[Tensor]:
    """Return differentiable copies of a stack's weights, in one buffer laid out for cuDNN."""
    if not has(*_APIS):  # PyTorch then lays them out itself, at every call.
        return [weight.clone(memory_format=torch.contiguous_format) for weight in weights]
    from torch.backends.cudnn.rnn import get_cudnn_mode

    # Flattening moves the tensors that it is given, so it gets aliases that autograd does not
    # know as views. An alias of an inference tensor could not be moved.
    sources = (w.clone() if w.is_inference() else w for w in weights)
    aliases = [torch.ops.aten._unsafe_view.default(w.contiguous(), w.shape) for w in sources]
    count = len(weights) // (layers * directions)
    (width, inputs), outputs = weights[0].shape, weights[1].shape[1]
    sizes = (width // 4, outputs) if count % 2 else (outputs, 0)  # hidden and projection
    with torch.no_grad():
        torch._cudnn_rnn_flatten_weight(
            aliases, count, inputs, get_cudnn_mode(mode), *sizes, layers, False, directions == 2
        )
    return aliases
