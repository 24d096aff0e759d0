"""`RNN`, `LSTM` and `GRU`: subclasses of torch's, so that code which asks for those finds them.

`convert` puts these classes under users' own subclasses, so helpers are functions, not methods.
"""

import numbers
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence
from torch.types import Device

from backsweep import _torch
from backsweep._tape_context import as_one_call
from backsweep._torch import Unflattened
from backsweep.nn._dispatch._selection import run_stack
from backsweep.nn._dispatch._stack import Stack
from backsweep.nn._export._operators import check_exportable, export_stack
from backsweep.nn._inputs._checks import check_like_weight, checking_shapes, refuse_scripting
from backsweep.nn._inputs._errors import as_torch_error
from backsweep.nn._inputs._lengths import Lengths
from backsweep.nn._inputs._operands import read_layer_weights, read_state, state_widths
from backsweep.nn._inputs._tokens import read_tokens
from backsweep.nn._opacus import refuse_opacus

Input = TypeVar("Input", bound=Tensor | PackedSequence)


class LayerBase(Unflattened):
    """What the three layers share."""

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_scripting()

    def _forward_in_sweeps(
        self,
        input: Tensor | PackedSequence,
        hx: Any,
        lengths: Lengths | None,
        reset: Tensor | PackedSequence | None,
    ) -> tuple[Any, list[Tensor]]:
        refuse_opacus(self)
        return as_one_call(run_layer, self, input, hx, lengths, reset)


def is_torch_layer(module: object) -> bool:
    """Whether `module` is an RNN, GRU or LSTM that runs torch's kernels."""
    return isinstance(module, nn.RNNBase) and not isinstance(module, LayerBase)


def run_layer(
    layer: LayerBase,
    input: Tensor | PackedSequence,
    hx: Any,
    lengths: Lengths | None,
    reset: Tensor | PackedSequence | None,
) -> tuple[Any, list[Tensor]]:
    """Return the output, and the parts of the final state."""
    if isinstance(input, Proxy):
        refuse_scripting()
    if is_exported := _torch.is_exported():
        check_exportable(input, lengths, reset, layer.proj_size)
    if reset is not None and layer.bidirectional:
        raise ValueError(
            "reset= cannot be used with bidirectional=True: the backward direction has no "
            "state from before a step. Pass the pieces as separate rows, with lengths=."
        )
    with checking_shapes():
        try:
            weights = read_layer_weights(layer)
            layout = read_tokens(input, lengths, reset, layer.input_size, layer.batch_first)
            check_like_weight("input", layout.tokens, first := weights[0].weight_ih)
            rows = len(weights), layout.batch
            initial = read_state(hx, state_widths(layer), rows, layout.batched, first)
        except (ValueError, TypeError) as error:
            raise as_torch_error(error, layer, input, hx) from None
        directions = 2 if layer.bidirectional else 1
        dropout = layer.dropout if layer.training else 0.0
        stack = Stack(layer.mode, weights, layout.sort_rows(initial), directions, dropout)
        y, *final = export_stack(layout, stack) if is_exported else run_stack(layer, layout, stack)
    return layout.write_output(y), [layout.write_state(part) for part in final]


def _integers(*sizes: Any) -> list[Any]:
    """Torch refuses NumPy's."""
    return [int(size) if isinstance(size, numbers.Integral) else size for size in sizes]


class _SingleState(LayerBase):
    def forward(
        self,
        input: Input,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | PackedSequence | None = None,
    ) -> tuple[Input, Tensor]:
        """Return the output at every step and the final state `h_n`.

        The arguments are those of `LSTM.forward`, except that `hx` is one tensor.
        """
        output, (h_n,) = self._forward_in_sweeps(input, hx, lengths, reset)
        return output, h_n


class RNN(_SingleState, nn.RNN):
    """`torch.nn.RNN`, differentiable in every mode, with `lengths=` and `reset=`.

    ```python
    out, h = bs.nn.RNN(12, 64, nonlinearity="relu")(x)
    ```
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = _integers(input_size, hidden_size, num_layers)
        options = nonlinearity, bias, batch_first, dropout, bidirectional
        nn.RNN.__init__(self, *sizes, *options, device=device, dtype=dtype)


class GRU(_SingleState, nn.GRU):
    """`torch.nn.GRU`, differentiable in every mode, with `lengths=` and `reset=`.

    ```python
    out, h = bs.nn.GRU(12, 64)(x, reset=episode_starts)
    ```
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = _integers(input_size, hidden_size, num_layers)
        options = bias, batch_first, dropout, bidirectional
        nn.GRU.__init__(self, *sizes, *options, device=device, dtype=dtype)


class LSTM(LayerBase, nn.LSTM):
    """`torch.nn.LSTM`, differentiable in every mode, with `lengths=` and `reset=`.

    ```python
    out, (h, c) = bs.nn.LSTM(12, 64, bidirectional=True)(x, lengths=lengths)
    ```
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = _integers(input_size, hidden_size, num_layers)
        options = bias, batch_first, dropout, bidirectional, *_integers(proj_size)
        nn.LSTM.__init__(self, *sizes, *options, device=device, dtype=dtype)

    def forward(
        self,
        input: Input,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | PackedSequence | None = None,
    ) -> tuple[Input, tuple[Tensor, Tensor]]:
        """Return the output at every step, laid out like `input`, and the final `(h_n, c_n)`.

        Args:
            input: [T, B, I], or [B, T, I] with `batch_first`, or [T, I], or a `PackedSequence`.
            hx: `(h_0, c_0)`, each [layers * directions, B, features]; zeros by default. A state
                without a batch axis, or with a batch of 1, is shared by every row.
            lengths: [B] integers from 0 to T. Later steps are padding: they are never read, their
                output is zero, and the final state is that of the last real step.
            reset: booleans, shaped like `input` without its last axis. The row's state is set to
                zero before each marked step, and no gradient crosses it.
        """
        output, (h_n, c_n) = self._forward_in_sweeps(input, hx, lengths, reset)
        return output, (h_n, c_n)
