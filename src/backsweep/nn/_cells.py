"""`RNNCell`, `LSTMCell` and `GRUCell`: one step, in operations that every gradient mode has."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.types import Device

from backsweep import _torch
from backsweep._tape_context import as_one_call
from backsweep.kernels import CELLS
from backsweep.nn._dispatch._sweeps import Weights
from backsweep.nn._inputs._checks import check_like_weight, check_tensor
from backsweep.nn._inputs._errors import as_torch_error
from backsweep.nn._inputs._tokens import check_size
from backsweep.nn._opacus import refuse_opacus

# On a CPU these are the same operations, called from C++. On a GPU they lack forward mode.
_NATIVE = {"GRU": torch.gru_cell, "RNN_TANH": torch.rnn_tanh_cell, "RNN_RELU": torch.rnn_relu_cell}


def cell_step(mode: str, weights: Weights, x: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    """Return the next `h`, with `c` for an LSTM. Each tensor is [B, features]."""
    is_lstm = mode == "LSTM"
    if x.is_cpu and weights.weight_hr is None and _torch.runs_plainly():
        if is_lstm:
            return list(torch.lstm_cell(x, list(state), *weights[:4]))
        return [_NATIVE[mode](x, state[0], *weights[:4])]
    cell = CELLS[mode]
    from_x = functional.linear(x, weights.weight_ih, weights.bias_ih).chunk(cell.gates, -1)
    from_h = functional.linear(state[0], weights.weight_hh, weights.bias_hh).chunk(cell.gates, -1)
    h, *c = cell.step(cell.combine(from_x, from_h) + ([state[-1]] if cell.carries else []))
    h = h if weights.weight_hr is None else functional.linear(h, weights.weight_hr)
    return [h, *c] if is_lstm else [h]


def mode_of(cell: nn.RNNCellBase) -> str:
    """Return the kind of one of our cells or of torch's, as a layer's `mode`."""
    if isinstance(cell, nn.RNNCell):
        return f"RNN_{cell.nonlinearity.upper()}"
    return "LSTM" if isinstance(cell, nn.LSTMCell) else "GRU"


def read_weights(cell: nn.RNNCellBase) -> Weights:
    """Read each weight once, since a parametrisation computes it anew every time."""
    weights = Weights(cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
    gates = CELLS[mode_of(cell)].gates * cell.hidden_size
    shapes = (gates, cell.input_size), (gates, cell.hidden_size), (gates,), (gates,)
    for name, weight, shape in zip(weights._fields, weights, shapes, strict=False):
        if weight is not None:
            check_like_weight(name, weight, weights.weight_ih)
            if weight.shape != shape:
                raise ValueError(
                    f"{name} has shape {list(weight.shape)}, but this cell needs {list(shape)}. "
                    "To change a size, build a new cell."
                )
    return weights


def read_state(cell: nn.RNNCellBase, hx: object, rows: Sequence[int], like: Tensor) -> list[Tensor]:
    """Return the parts of `hx`, each expanded to [*rows, H]; none if it is None."""
    is_lstm, shape = mode_of(cell) == "LSTM", (*rows, cell.hidden_size)
    if hx is None:
        return []
    if is_lstm and not (isinstance(hx, tuple | list) and len(hx) == 2):
        raise TypeError("An LSTM has two states. Pass hx=(h_0, c_0), or None for zeros.")
    parts = [check_tensor("hx", part) for part in (hx if is_lstm else [hx])]  # type: ignore[attr-defined]
    for part in parts:
        check_like_weight("hx", part, like)
        # Ranks come first: comparing the batch with a width would constrain a dynamic batch.
        if part.shape not in ((shape, (1, shape[-1])) if rows and part.ndim == 2 else [shape[-1:]]):
            raise ValueError(
                f"hx has shape {list(part.shape)}, but this cell and input need {list(shape)}. "
                "Pass hx=None to start from zeros."
            )
    return [p if p.ndim == len(shape) and p.shape == shape else p.expand(shape) for p in parts]


def _read_arguments(cell: nn.RNNCellBase, input: Tensor, hx: object, like: Tensor) -> list[Tensor]:
    if check_tensor("input", input).ndim not in (1, 2):
        raise ValueError(
            f"input has shape {list(input.shape)}, but a cell takes one step: [batch, features] or "
            "[features]. For a sequence, use bs.nn.Recurrence(cell)."
        )
    check_size(input, cell.input_size)
    check_like_weight("input", input, like)
    rows = input.shape[:-1]
    return read_state(cell, hx, rows, like) or [input.new_zeros(*rows, cell.hidden_size)] * 2


def _run(cell: nn.RNNCellBase, stock: type[nn.Module], input: Tensor, hx: object) -> list[Tensor]:
    refuse_opacus(cell)
    weights = Weights(cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
    try:
        state = _read_arguments(cell, input, hx, weights.weight_ih)
    except (ValueError, TypeError) as error:
        raise as_torch_error(error, stock.forward, cell, input, hx) from None
    if input.ndim == 2:
        return cell_step(mode_of(cell), weights, input, state)
    return [s[0] for s in cell_step(mode_of(cell), weights, input[None], [s[None] for s in state])]


class RNNCell(nn.RNNCell):
    """`torch.nn.RNNCell`, differentiable in every mode on every device."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):  # Torch would wait for the first call.
            raise ValueError(f"nonlinearity must be 'tanh' or 'relu', but it is {nonlinearity!r}.")
        super().__init__(input_size, hidden_size, bias, nonlinearity, device, dtype)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Return the next `h`. The arguments are those of `LSTMCell.forward`, with one state."""
        return as_one_call(_run, self, nn.RNNCell, input, hx)[0]


class GRUCell(nn.GRUCell):
    """`torch.nn.GRUCell`, differentiable in every mode on every device."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Return the next `h`. The arguments are those of `LSTMCell.forward`, with one state."""
        return as_one_call(_run, self, nn.GRUCell, input, hx)[0]


class LSTMCell(nn.LSTMCell):
    """`torch.nn.LSTMCell`, differentiable in every mode on every device."""

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the next `(h, c)`.

        Args:
            input: [B, I], or [I].
            hx: `(h, c)`, each [B, H]; zeros by default. A state without a batch axis, or with a
                batch of 1, is shared by every row.
        """
        h, c = as_one_call(_run, self, nn.LSTMCell, input, hx)
        return h, c


STANDARD_CELLS = RNNCell, LSTMCell, GRUCell, nn.RNNCell, nn.LSTMCell, nn.GRUCell


def is_torch_cell(module: object) -> bool:
    return isinstance(module, nn.RNNCellBase) and not isinstance(
        module, RNNCell | GRUCell | LSTMCell
    )
