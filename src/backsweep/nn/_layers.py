"""`RNN`, `LSTM` and `GRU`: subclasses of torch's, so that code which asks for those finds them.

`convert` puts these classes under users' own subclasses, so helpers are functions, not methods.
"""

import numbers
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence
from torch.types import Device

from backsweep import _torch
from backsweep._tape_context import as_one_call
from backsweep._torch import Unflattened, weights_in_use
from backsweep.kernels import CELLS
from backsweep.nn._dispatch._stack import run_stack
from backsweep.nn._dispatch._sweeps import Weights
from backsweep.nn._export._operators import check_exportable, export_stack
from backsweep.nn._inputs._checks import (
    DTYPES,
    check_like_weight,
    check_tensor,
    checking_shapes,
    refuse_scripting,
)
from backsweep.nn._inputs._errors import as_torch_error
from backsweep.nn._inputs._lengths import Lengths, read_lengths
from backsweep.nn._inputs._tokens import check_input, expand_state, read_tokens
from backsweep.nn._opacus import refuse_opacus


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
    if _torch.is_exported():
        with checking_shapes():
            return _export(layer, check_exportable(input, reset), hx, lengths)
    if reset is not None and layer.bidirectional:
        raise ValueError(
            "reset= cannot be used with bidirectional=True: the backward direction has no "
            "state from before a step. Pass the pieces as separate rows, with lengths=."
        )
    try:
        weights = _read_weights(layer)
        layout = read_tokens(input, lengths, reset, layer.input_size, layer.batch_first)
        check_like_weight("input", layout.tokens, weights[0].weight_ih)
        initial = [
            layout.read_state(name, state, len(weights), width)
            for name, state, width in _read_states(layer, hx, weights[0].weight_ih)
        ]
    except (ValueError, TypeError) as error:
        stock = next(cls for cls in (nn.LSTM, nn.GRU, nn.RNN) if isinstance(layer, cls))
        raise as_torch_error(error, stock.forward, layer, input, hx) from None
    dropout = layer.dropout if layer.training else 0.0
    output, *final = run_stack(
        layer, layer.mode, layout, weights, initial, _directions(layer), dropout
    )
    return layout.write_output(output), [layout.write_state(state) for state in final]


def _export(
    layer: LayerBase, input: Tensor, hx: Any, lengths: Lengths | None
) -> tuple[Tensor, list[Tensor]]:
    """Do what `run_layer` does, in standard operations and with no condition on a dynamic size."""
    weights = _read_weights(layer)
    x = check_input(input, layer.input_size, layer.batch_first)
    check_like_weight("input", x, weights[0].weight_ih)
    batched, batch = input.ndim == 3, x.shape[1]
    initial = [
        expand_state(name, state, (len(weights), batch, width), batched)
        for name, state, width in _read_states(layer, hx, weights[0].weight_ih)
    ]
    counts = None if lengths is None else read_lengths(lengths, batch, batched)
    dropout = layer.dropout if layer.training else 0.0
    y, *final = export_stack(layer.mode, x, weights, initial, counts, _directions(layer), dropout)
    if not batched:
        return y.squeeze(1), [state.squeeze(1) for state in final]
    if layer.batch_first:  # A later view of transposed strides would fix a batch of 1.
        y = y.transpose(0, 1).clone(memory_format=torch.contiguous_format)
    return y, final


def _directions(layer: LayerBase) -> int:
    return 2 if layer.bidirectional else 1


def _weight_shapes(layer: LayerBase, depth: int) -> dict[str, tuple[int, ...]]:
    gates = CELLS[layer.mode].gates * layer.hidden_size
    outputs = layer.proj_size or layer.hidden_size
    inputs = outputs * _directions(layer) if depth else layer.input_size
    shapes: dict[str, tuple[int, ...]]
    shapes = {"weight_ih": (gates, inputs), "weight_hh": (gates, outputs)}
    if layer.bias:
        shapes.update(bias_ih=(gates,), bias_hh=(gates,))
    if layer.proj_size:
        shapes.update(weight_hr=(outputs, layer.hidden_size))
    return shapes


def _read_weights(layer: LayerBase) -> list[Weights]:
    """Read each weight once, since a parametrisation computes it anew every time."""
    flat = weights_in_use(layer)
    first = check_tensor("weight_ih_l0", flat[0])
    if first.dtype not in DTYPES:
        raise ValueError(
            f"The layer has dtype {first.dtype}, but must have one of {DTYPES}. "
            "Convert it with .to(), or use torch.nn for other types."
        )
    weights = []
    for index, names in enumerate(layer._all_weights):
        shapes = _weight_shapes(layer, index // _directions(layer))
        tensors = flat[index * len(names) : (index + 1) * len(names)]
        for name, weight, shape in zip(names, tensors, shapes.values(), strict=True):
            check_like_weight(name, check_tensor(name, weight), first)
            if weight.shape != shape:
                raise ValueError(
                    f"{name} has shape {list(weight.shape)}, but this layer needs "
                    f"{list(shape)}. To change a size, build a new layer."
                )
        weights.append(Weights(**dict(zip(shapes, tensors, strict=True))))
    return weights


def _read_states(layer: LayerBase, hx: Any, like: Tensor) -> list[tuple[str, Tensor, int]]:
    """Return the name, value and due width of each part of `hx`, which must meet weight `like`."""
    if hx is None:
        return []
    if layer.mode != "LSTM":
        states = [("hx", hx, layer.hidden_size)]
    elif isinstance(hx, tuple | list) and len(hx) == 2:
        outputs = layer.proj_size or layer.hidden_size
        states = [("h_0 in hx", hx[0], outputs), ("c_0 in hx", hx[1], layer.hidden_size)]
    else:
        raise TypeError("An LSTM has two states. Pass hx=(h_0, c_0), or None for zeros.")
    for name, state, _ in states:
        check_like_weight(name, check_tensor(name, state), like)
    return states


def _integers(*sizes: Any) -> list[Any]:
    """Torch refuses NumPy's."""
    return [int(size) if isinstance(size, numbers.Integral) else size for size in sizes]


class _SingleState(LayerBase):
    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | PackedSequence | None = None,
    ) -> tuple[Any, Tensor]:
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
        input: Tensor | PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | PackedSequence | None = None,
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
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
