"""`RNNCell`, `LSTMCell` and `GRUCell`: one step, in operations that every gradient mode has."""

import torch
from torch import Tensor, nn
from torch.types import Device

from backsweep._tape_context import as_one_call
from backsweep.nn._dispatch._step import cell_step
from backsweep.nn._inputs._checks import as_torch_error, check_like_weight, check_tensor
from backsweep.nn._inputs._operands import Weights, mode_of, read_state, state_widths
from backsweep.nn._inputs._tokens import check_size
from backsweep.nn._opacus import refuse_opacus


def _run_cell(cell: nn.RNNCellBase, input: Tensor, hx: object) -> list[Tensor]:
    refuse_opacus(cell)
    weights = Weights(cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
    try:
        if check_tensor("input", input).ndim not in (1, 2):
            raise ValueError(
                f"input has shape {list(input.shape)}, but a cell takes one step: [batch, features]"
                " or [features]. For a sequence, use bs.nn.Recurrence(cell)."
            )
        check_size(input, cell.input_size)
        check_like_weight("input", input, weights.weight_ih)
        batched = input.ndim == 2
        x = input if batched else input.unsqueeze(0)
        state = read_state(hx, state_widths(cell), x.shape[:1], batched, weights.weight_ih)
    except (ValueError, TypeError) as error:
        raise as_torch_error(error, cell, input, hx) from None
    state = state or [x.new_zeros(x.shape[0], cell.hidden_size)] * 2
    state = cell_step(mode_of(cell), weights, x, state)
    return state if batched else [part[0] for part in state]


class _SingleStateCell(nn.RNNCellBase):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Take one step, and return the next `h`, [B, H] or [H].

        Args:
            input: [B, I], or [I].
            hx: [B, H]; zeros by default. [1, H] or [H] is shared by every row.
        """
        return as_one_call(_run_cell, self, input, hx)[0]


class RNNCell(_SingleStateCell, nn.RNNCell):
    """One step of an `RNN`: `torch.nn.RNNCell`, with every gradient mode on every device.

    Example:
        >>> bs.nn.RNNCell(3, 8)(torch.randn(2, 3)).shape
        torch.Size([2, 8])

    Args:
        input_size: I, the features of the input.
        hidden_size: H, the features of the state.
        bias: whether there are `b_ih` and `b_hh`.
        nonlinearity: "tanh" or "relu".
        device: of the parameters.
        dtype: of the parameters.
    """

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


class GRUCell(_SingleStateCell, nn.GRUCell):
    """One step of a `GRU`: `torch.nn.GRUCell`, with every gradient mode on every device.

    Example:
        >>> bs.nn.GRUCell(3, 8)(torch.randn(2, 3), torch.ones(8)).shape
        torch.Size([2, 8])

    Args:
        input_size: I, the features of the input.
        hidden_size: H, the features of the state.
        bias: whether there are `b_ih` and `b_hh`.
        device: of the parameters.
        dtype: of the parameters.
    """


class LSTMCell(nn.LSTMCell):
    """One step of an `LSTM`: `torch.nn.LSTMCell`, with every gradient mode on every device.

    Example:
        >>> [part.shape for part in bs.nn.LSTMCell(3, 8)(torch.randn(2, 3))]
        [torch.Size([2, 8]), torch.Size([2, 8])]

    Args:
        input_size: I, the features of the input.
        hidden_size: H, the features of the state.
        bias: whether there are `b_ih` and `b_hh`.
        device: of the parameters.
        dtype: of the parameters.
    """

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Take one step, and return the next `(h, c)`, each [B, H] or [H].

        Args:
            input: [B, I], or [I].
            hx: `(h, c)`, each [B, H]; zeros by default. [1, H] or [H] is shared by every row.
        """
        h, c = as_one_call(_run_cell, self, input, hx)
        return h, c


STANDARD_CELLS = RNNCell, LSTMCell, GRUCell, nn.RNNCell, nn.LSTMCell, nn.GRUCell


def is_torch_cell(module: object) -> bool:
    ours = RNNCell, GRUCell, LSTMCell
    return isinstance(module, nn.RNNCellBase) and not isinstance(module, ours)
