"""Serving a subclass that reaches torch's kernel without `super()`, as by `nn.GRU.forward`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from backsweep._torch import are_flat_weights_of
from backsweep.nn._layers import LayerBase


class Redirection(TorchFunctionMode):
    """Runs our sweeps for a call of `torch.gru` or its kin that is just what `layer` computes."""

    def __init__(self, layer: LayerBase) -> None:
        super().__init__()
        self.layer = layer

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        layer, both = self.layer, self.layer.bidirectional
        if function is getattr(torch, layer.mode.lower()) and len(args) == 9:
            options = layer.bias, layer.num_layers, layer.dropout, layer.training, both
            if are_flat_weights_of(layer, args[2]) and args[3:] == (*options, layer.batch_first):
                return self._run(args[0], args[1])
            if are_flat_weights_of(layer, args[3]) and args[4:] == options:
                return self._run(PackedSequence(*args[:2]), args[2])
        return function(*args, **kwargs or {})

    def _run(self, input: Tensor | PackedSequence, hx: Any) -> tuple[Tensor, ...]:
        output, final = self.layer._forward_in_sweeps(input, hx, None, None)
        return output.data if isinstance(output, PackedSequence) else output, *final
