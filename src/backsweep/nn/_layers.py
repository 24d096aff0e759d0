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
from backsweep.nn._dispatch._checkpoint import read_checkpoint
from backsweep.nn._dispatch._selection import run_stack
from backsweep.nn._dispatch._stack import Stack
from backsweep.nn._export._operators import check_exportable, checking_shapes, export_stack
from backsweep.nn._inputs._checks import as_torch_error, check_like_weight, refuse_scripting
from backsweep.nn._inputs._lengths import Lengths
from backsweep.nn._inputs._operands import read_layer_weights, read_state, state_widths
from backsweep.nn._inputs._tokens import Resets, read_tokens
from backsweep.nn._opacus import refuse_opacus

Input = TypeVar("Input", bound=Tensor | PackedSequence)


class LayerBase(_torch.Unflattened):
    """What the three layers share."""

    checkpoint: int | None = None  # Converted layers and older pickles have none of their own.

    def extra_repr(self) -> str:
        every = vars(self).get("checkpoint")
        return super().extra_repr() + (f", checkpoint={every}" if type(every) is int else "")

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_scripting()

    def _forward_in_sweeps(
        self, input: Tensor | PackedSequence, hx: Any, lengths: Lengths | None, reset: Resets | None
    ) -> tuple[Any, list[Tensor]]:
        refuse_opacus(self)
        return as_one_call(run_layer, self, input, hx, lengths, reset)


def is_torch_layer(module: object) -> bool:
    """Whether `module` is an RNN, GRU or LSTM that runs torch's kernels."""
    return isinstance(module, nn.RNNBase) and not isinstance(module, LayerBase)


def run_layer(
    layer: LayerBase, input: Input, hx: Any, lengths: Lengths | None, reset: Resets | None
) -> tuple[Any, list[Tensor]]:
    """Return the output, and the parts of the final state."""
    if isinstance(input, Proxy):
        refuse_scripting()
    if not _torch.is_exported():
        return _run(layer, input, hx, lengths, reset, exported=False)
    check_exportable(input, lengths, reset, layer.proj_size)
    with checking_shapes():
        return _run(layer, input, hx, lengths, reset, exported=True)


def _run(
    layer: LayerBase, input: Input, hx: Any, lengths: Lengths | None, reset: Any, exported: bool
) -> tuple[Any, list[Tensor]]:
    if reset is not None and layer.bidirectional:
        raise ValueError(
            "reset= cannot be used with bidirectional=True: the backward direction has no "
            "state from before a step. Pass the pieces as separate rows, with lengths=."
        )
    try:
        weights = read_layer_weights(layer)
        layout = read_tokens(input, lengths, reset, layer.input_size, layer.batch_first, exported)
        check_like_weight("input", layout.tokens, first := weights[0].weight_ih)
        initial = []
        if hx is not None:
            widths, rows = state_widths(layer), (len(weights), layout.batch)
            initial = layout.sort_rows(read_state(hx, widths, rows, layout.batched, first))
    except (ValueError, TypeError) as error:
        raise as_torch_error(error, layer, input, hx) from None
    dropout = layer.dropout if layer.training else 0.0
    directions = 2 if layer.bidirectional else 1
    stack = Stack(layer.mode, weights, initial, directions, dropout, _checkpoint_of(layer))
    y, *final = export_stack(layout, stack) if exported else run_stack(layer, layout, stack)
    return layout.write_output(y), [layout.write_state(part) for part in final]


def _checkpoint_of(layer: LayerBase) -> int | None:
    every: object = layer.checkpoint
    if every is None or type(layer) in (RNN, GRU, LSTM):
        return read_checkpoint(every)
    # A subclass may have its own use for the name.
    return every if type(every) is int and every > 0 else None


def _set_checkpoint(layer: LayerBase, every: object) -> None:
    if every is not None:
        layer.checkpoint = read_checkpoint(every)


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
        """Return the last layer's `h` at every step, laid out like `input`, and the final `h_n`.

        Args:
            input: [T, B, I], or [B, T, I] with `batch_first`, or [T, I], or a `PackedSequence`.
            hx: [layers * directions, B, H], as `h_n` is; zeros by default. A state without a batch
                axis, or with a batch of 1, is shared by every row.
            lengths: [B] integers, the steps that count in each row; see `LSTM.forward`.
            reset: [T, B] booleans, the steps that start from a zero state; see `LSTM.forward`.
        """
        output, (h_n,) = self._forward_in_sweeps(input, hx, lengths, reset)
        return output, h_n


class RNN(_SingleState, nn.RNN):
    """An Elman network: `torch.nn.RNN` with every gradient mode, `lengths=` and `reset=`.

    Each step computes `h' = tanh(W_ih x + b_ih + W_hh h + b_hh)`. It is the cheapest layer; a `GRU`
    or an `LSTM` learns longer dependencies.

    Example:
        >>> out, h = bs.nn.RNN(3, 8, nonlinearity="relu")(torch.randn(5, 2, 3))
        >>> out.shape, h.shape
        (torch.Size([5, 2, 8]), torch.Size([1, 2, 8]))

    Args:
        input_size: I, the features of each step.
        hidden_size: H, the features of the state.
        num_layers: how many layers to stack; each reads the `h` of the one below.
        nonlinearity: "tanh", or "relu" in its place.
        bias: whether there are `b_ih` and `b_hh`.
        batch_first: whether input and output are [B, T, features]. The state never is.
        dropout: its probability between layers, in train mode.
        bidirectional: add to each layer one that runs backwards, and concatenate their outputs.
        device: of the parameters.
        dtype: of the parameters: float32, float64, bfloat16 or float16.
        checkpoint: keep one state every so many steps, and compute the rest again in the backward
            pass. About the square root of the number of steps takes the least memory.

    References:
        Elman, "Finding Structure in Time", Cognitive Science, 1990.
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
        *,
        checkpoint: int | None = None,
    ) -> None:
        sizes = _integers(input_size, hidden_size, num_layers)
        options = nonlinearity, bias, batch_first, dropout, bidirectional
        nn.RNN.__init__(self, *sizes, *options, device=device, dtype=dtype)
        _set_checkpoint(self, checkpoint)


class GRU(_SingleState, nn.GRU):
    """A gated recurrent unit: `torch.nn.GRU` with every gradient mode, `lengths=` and `reset=`.

        r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)       (x_r, x_z, x_n) = W_ih x + b_ih
        h' = (1 - z) * tanh(x_n + r * h_n) + z * h          (h_r, h_z, h_n) = W_hh h + b_hh

    Example:
        >>> gru, x = bs.nn.GRU(3, 8), torch.randn(4, 3)
        >>> out, h = gru(x, reset=torch.tensor([False, False, True, False]))
        >>> torch.allclose(out[2:], gru(x[2:])[0], atol=1e-5)  # A new episode starts at step 2.
        True

    Args:
        input_size: I, the features of each step.
        hidden_size: H, the features of the state.
        num_layers: how many layers to stack; each reads the `h` of the one below.
        bias: whether there are `b_ih` and `b_hh`.
        batch_first: whether input and output are [B, T, features]. The state never is.
        dropout: its probability between layers, in train mode.
        bidirectional: add to each layer one that runs backwards, and concatenate their outputs.
        device: of the parameters.
        dtype: of the parameters: float32, float64, bfloat16 or float16.
        checkpoint: keep one state every so many steps, and compute the rest again in the backward
            pass. About the square root of the number of steps takes the least memory.

    References:
        Cho et al., "Learning Phrase Representations using RNN Encoder-Decoder for Statistical
        Machine Translation", EMNLP, 2014. As in torch, `r` acts after the product with `h`.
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
        *,
        checkpoint: int | None = None,
    ) -> None:
        sizes = _integers(input_size, hidden_size, num_layers)
        options = bias, batch_first, dropout, bidirectional
        nn.GRU.__init__(self, *sizes, *options, device=device, dtype=dtype)
        _set_checkpoint(self, checkpoint)


class LSTM(LayerBase, nn.LSTM):
    """Long short-term memory: `torch.nn.LSTM` with every gradient mode, `lengths=` and `reset=`.

        i, f, g, o = W_ih x + b_ih + W_hh h + b_hh
        c' = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h' = sigmoid(o) * tanh(c')

    Example:
        >>> lstm = bs.nn.LSTM(3, 8, bidirectional=True)
        >>> out, (h, c) = lstm(torch.randn(5, 2, 3), lengths=[5, 3])
        >>> out.shape, h.shape, bool(out[3:, 1].any())
        (torch.Size([5, 2, 16]), torch.Size([2, 2, 8]), False)

    Args:
        input_size: I, the features of each step.
        hidden_size: H, the features of the state.
        num_layers: how many layers to stack; each reads the `h` of the one below.
        bias: whether there are `b_ih` and `b_hh`.
        batch_first: whether input and output are [B, T, features]. The state never is.
        dropout: its probability between layers, in train mode.
        bidirectional: add to each layer one that runs backwards, and concatenate their outputs.
        proj_size: if not 0, `h'` is then multiplied by `W_hr`, and has this many features.
        device: of the parameters.
        dtype: of the parameters: float32, float64, bfloat16 or float16.
        checkpoint: keep one state every so many steps, and compute the rest again in the backward
            pass. About the square root of the number of steps takes the least memory.

    References:
        Hochreiter and Schmidhuber, "Long Short-Term Memory", Neural Computation, 1997.
        The forget gate: Gers, Schmidhuber and Cummins, "Learning to Forget", same journal, 2000.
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
        *,
        checkpoint: int | None = None,
    ) -> None:
        sizes = _integers(input_size, hidden_size, num_layers)
        options = bias, batch_first, dropout, bidirectional, *_integers(proj_size)
        nn.LSTM.__init__(self, *sizes, *options, device=device, dtype=dtype)
        _set_checkpoint(self, checkpoint)

    def forward(
        self,
        input: Input,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | PackedSequence | None = None,
    ) -> tuple[Input, tuple[Tensor, Tensor]]:
        """Return the last layer's `h` at every step, laid out like `input`, and `(h_n, c_n)`.

        Args:
            input: [T, B, I], or [B, T, I] with `batch_first`, or [T, I], or a `PackedSequence`.
            hx: `(h_0, c_0)`, each [layers * directions, B, features], as `h_n` and `c_n` are; zeros
                by default. A state without a batch axis, or with a batch of 1, is shared by rows.
            lengths: [B] integers from 0 to T. Later steps are padding: they are never read, their
                output is zero, and the final state is that of the last real step.
            reset: booleans, shaped like `input` without its last axis. The row's state is set to
                zero before each marked step, and no gradient crosses it.

        Raises:
            ValueError: for a wrong shape, dtype, device or length. It is a `RuntimeError` too.
        """
        output, (h_n, c_n) = self._forward_in_sweeps(input, hx, lengths, reset)
        return output, (h_n, c_n)
