"""`RNN`, `LSTM` and `GRU`.

They derive from `nn.Module`, not `nn.RNNBase`: torch.compile, TorchJD and Avalanche all refuse or
special-case that class, and its flat weight buffer breaks `functional_call` on CUDA.
"""

import math
import numbers
import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence
from torch.types import Device

from backsweep import _torch_private
from backsweep.kernels import CELLS
from backsweep.nn._checks import (
    DTYPES,
    check_like_weight,
    check_nonlinearity,
    check_tensor,
    checking_shapes,
    refuse_scripting,
)
from backsweep.nn._export import check_exportable, export_stack
from backsweep.nn._lengths import Lengths, read_lengths
from backsweep.nn._sequences import check_input, expand_state, read_sequences
from backsweep.nn._stack import run_stack
from backsweep.nn._swept import Weights

_DEFAULTS = {
    "proj_size": 0,
    "num_layers": 1,
    "bias": True,
    "batch_first": False,
    "dropout": 0,
    "bidirectional": False,
}


class Recurrent(nn.Module):
    """What the three layers share. Its attributes are those of `nn.RNNBase`."""

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
        proj_size: int,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.mode = mode
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.bias = bias
        self.batch_first = batch_first
        self.dropout = dropout
        self.bidirectional = bidirectional
        self.proj_size = proj_size
        self._check_options()
        self.dropout = float(dropout)

        self._all_weights: list[list[str]] = []
        for index in range(num_layers * self._directions):
            layer, reverse = divmod(index, self._directions)
            suffix = f"_l{layer}_reverse" if reverse else f"_l{layer}"
            shapes = {name + suffix: shape for name, shape in self._shapes(layer).items()}
            for name, shape in shapes.items():
                setattr(self, name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
            self._all_weights.append(list(shapes))
        self._flat_weights_names = [name for names in self._all_weights for name in names]
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw every parameter again, uniformly within `1 / sqrt(hidden_size)` of zero."""
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Do nothing: there is no flat weight buffer to keep in step."""

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The weights of each layer and direction."""
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    def extra_repr(self) -> str:
        changed = (name for name, default in _DEFAULTS.items() if getattr(self, name) != default)
        options = "".join(f", {name}={getattr(self, name)}" for name in changed)
        return f"{self.input_size}, {self.hidden_size}{options}"

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_scripting()

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    def _shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        gates = CELLS[self.mode].gates * self.hidden_size
        outputs = self.proj_size or self.hidden_size
        inputs = outputs * self._directions if layer else self.input_size
        shapes: dict[str, tuple[int, ...]]
        shapes = {"weight_ih": (gates, inputs), "weight_hh": (gates, outputs)}
        if self.bias:
            shapes.update(bias_ih=(gates,), bias_hh=(gates,))
        if self.proj_size:
            shapes.update(weight_hr=(outputs, self.hidden_size))
        return shapes

    def _check_options(self) -> None:
        for name in "input_size", "hidden_size", "num_layers", "proj_size":
            value, least = getattr(self, name), 0 if name == "proj_size" else 1
            if not isinstance(value, numbers.Integral):
                raise TypeError(f"{name} must be an integer, but it is {value!r}.")
            if value < least:
                raise ValueError(f"{name} must be at least {least}, but it is {value}.")
            setattr(self, name, int(value))
        for name in "bias", "batch_first":
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, but it is {getattr(self, name)!r}.")
        if self.proj_size >= self.hidden_size:
            raise ValueError(
                f"proj_size={self.proj_size} must be smaller than hidden_size={self.hidden_size}."
            )
        dropout: Any = self.dropout
        if (
            isinstance(dropout, bool)
            or not isinstance(dropout, numbers.Real)
            or not 0 <= self.dropout <= 1
        ):
            raise ValueError(f"dropout must be a probability, from 0 to 1, but it is {dropout!r}.")
        if dropout and self.num_layers == 1:
            warnings.warn(
                f"dropout={dropout} has no effect with num_layers=1: it acts between layers.",
                stacklevel=4,
            )

    def _read_weights(self) -> list[Weights]:
        """Read each weight once, since a parametrisation computes it anew every time."""
        tensors = self.all_weights
        first = check_tensor("weight_ih_l0", tensors[0][0])
        if first.dtype not in DTYPES:
            raise ValueError(
                f"The layer has dtype {first.dtype}, but must have one of {DTYPES}. "
                "Convert it with .to(), or use torch.nn for other types."
            )
        weights = []
        for index, names in enumerate(self._all_weights):
            shapes = self._shapes(index // self._directions)
            for name, weight, shape in zip(names, tensors[index], shapes.values(), strict=True):
                check_like_weight(name, check_tensor(name, weight), first)
                if weight.shape != shape:
                    raise ValueError(
                        f"{name} has shape {list(weight.shape)}, but this layer needs "
                        f"{list(shape)}. To change a size, build a new layer."
                    )
            weights.append(Weights(**dict(zip(shapes, tensors[index], strict=True))))
        return weights

    def _with_widths(
        self, states: dict[str, Tensor], like: Tensor
    ) -> list[tuple[str, Tensor, int]]:
        """Check that the states can meet the weight `like`, and say how wide each must be."""
        for name, state in states.items():
            check_like_weight(name, check_tensor(name, state), like)
        widths = self.proj_size or self.hidden_size, self.hidden_size
        return list(zip(states, states.values(), widths, strict=False))

    def _run(
        self,
        input: Tensor | PackedSequence,
        states: dict[str, Tensor],
        lengths: Lengths | None,
        reset: Tensor | PackedSequence | None,
    ) -> tuple[Any, list[Tensor]]:
        if isinstance(input, Proxy):
            refuse_scripting()
        if _torch_private.is_exported():
            with checking_shapes():
                return self._export(check_exportable(input, reset), states, lengths)
        if reset is not None and self.bidirectional:
            raise ValueError(
                "reset= cannot be used with bidirectional=True: the backward direction has no "
                "state from before a step. Pass the pieces as separate rows, with lengths=."
            )
        weights = self._read_weights()
        sequences = read_sequences(input, lengths, reset, self.input_size, self.batch_first)
        check_like_weight("input", sequences.tokens, weights[0].weight_ih)
        initial = [
            sequences.read_state(name, state, len(weights), width)
            for name, state, width in self._with_widths(states, weights[0].weight_ih)
        ]
        dropout = self.dropout if self.training else 0.0
        output, *final = run_stack(
            self, self.mode, sequences, weights, initial, self._directions, dropout
        )
        return sequences.write_output(output), [sequences.write_state(state) for state in final]

    def _export(
        self, input: Tensor, states: dict[str, Tensor], lengths: Lengths | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Do what `_run` does, in standard operations and with no condition on a dynamic size."""
        weights = self._read_weights()
        x = check_input(input, self.input_size, self.batch_first)
        check_like_weight("input", x, weights[0].weight_ih)
        batched, batch = input.ndim == 3, x.shape[1]
        initial = [
            expand_state(name, state, (len(weights), batch, width), batched)
            for name, state, width in self._with_widths(states, weights[0].weight_ih)
        ]
        counts = None if lengths is None else read_lengths(lengths, batch, batched)
        dropout = self.dropout if self.training else 0.0
        y, *final = export_stack(self.mode, x, weights, initial, counts, self._directions, dropout)
        if not batched:
            return y.squeeze(1), [state.squeeze(1) for state in final]
        if self.batch_first:  # A later view of transposed strides would fix a batch of 1.
            y = y.transpose(0, 1).clone(memory_format=torch.contiguous_format)
        return y, final


class _SingleState(Recurrent):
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
        output, (h_n,) = self._run(input, {} if hx is None else {"hx": hx}, lengths, reset)
        return output, h_n


class RNN(_SingleState):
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
        check_nonlinearity(nonlinearity)
        options = num_layers, bias, batch_first, dropout, bidirectional
        mode = f"RNN_{nonlinearity.upper()}"
        super().__init__(mode, input_size, hidden_size, *options, 0, device, dtype)
        self.nonlinearity = nonlinearity


class GRU(_SingleState):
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
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("GRU", input_size, hidden_size, *options, 0, device, dtype)


class LSTM(Recurrent):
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
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("LSTM", input_size, hidden_size, *options, proj_size, device, dtype)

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
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError("An LSTM has two states. Pass hx=(h_0, c_0), or None for zeros.")
        states = {} if hx is None else {"h_0 in hx": hx[0], "c_0 in hx": hx[1]}
        output, (h_n, c_n) = self._run(input, states, lengths, reset)
        return output, (h_n, c_n)
