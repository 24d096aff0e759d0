"""`Recurrence`: any cell, run over time."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from backsweep._tape_context import as_one_call
from backsweep._torch import Nested, has_hooks, is_exported
from backsweep.nn._cell_loop import CellLoop
from backsweep.nn._cells import STANDARD_CELLS
from backsweep.nn._dispatch._checkpoint import read_checkpoint
from backsweep.nn._dispatch._selection import run_stack
from backsweep.nn._dispatch._stack import Stack
from backsweep.nn._inputs._checks import DTYPES, check_like_weight
from backsweep.nn._inputs._lengths import Lengths, read_lengths
from backsweep.nn._inputs._nested import filled, map_tensors
from backsweep.nn._inputs._operands import mode_of, read_cell_weights, read_state, state_widths
from backsweep.nn._inputs._padded import PaddedInput, swap_axes
from backsweep.nn._inputs._tokens import Restart, read_tokens
from backsweep.nn._opacus import refuse_opacus


class Recurrence(nn.Module):
    """A layer that runs `cell` over time, in every gradient mode, with `lengths=` and `reset=`.

    Example:
        >>> def running_sum(x, total):
        ...     total = x if total is None else total + x
        ...     return total, total
        >>> bs.nn.Recurrence(running_sum)(torch.ones(3, 2), lengths=[3, 2])[0].tolist()
        [[1.0, 1.0], [2.0, 2.0], [3.0, 0.0]]

    Args:
        cell: `cell(x_t, state) -> (y_t, state)`, where `state` is None at the start. Each of them
            may be tensors nested in tuples, lists, dicts and dataclasses. An `RNNCell`, `GRUCell`
            or `LSTMCell` is taken as it is, and runs as fast as the layer of its kind.
        batch_first: whether the input and the output are [B, T, ...], not [T, B, ...].
        compile: run the loop and all its derivatives as kernels, on a CPU or an NVIDIA GPU. If the
            cell cannot be compiled, it runs as a Python loop, with a warning that says why.
        reverse: run each row backwards, from its own last step. The output keeps the input's order.
        checkpoint: keep only one state every so many steps for the backward pass, which computes
            the rest again. About the square root of the number of steps takes the least memory.
    """

    def __init__(
        self,
        cell: Callable[..., Nested],
        batch_first: bool = False,
        *,
        compile: bool = False,
        reverse: bool = False,
        checkpoint: int | None = None,
    ) -> None:
        super().__init__()
        if not callable(cell) or isinstance(cell, type | nn.RNNBase | Recurrence):
            found = f"the class {cell.__name__}" if isinstance(cell, type) else type(cell).__name__
            raise TypeError(
                f"Recurrence takes a cell, which computes one step, but got {found}. "
                "Pass a module or a function: cell(x_t, state) -> (y_t, state)."
            )
        self.cell, self.batch_first, self.compiles = cell, batch_first, compile
        self.reverse, self.checkpoint = reverse, read_checkpoint(checkpoint)

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults = {"compiles": False, "reverse": False, "checkpoint": None}
        super().__setstate__(defaults | state)  # Older pickles lack them.

    def extra_repr(self) -> str:
        options = {"batch_first": self.batch_first, "compile": self.compiles}
        options |= {"reverse": self.reverse, "checkpoint": self.checkpoint}  # type: ignore[dict-item]
        return ", ".join(f"{name}={value}" for name, value in options.items() if value)

    def forward(
        self,
        input: Nested,
        hx: Nested = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | PackedSequence | None = None,
    ) -> tuple[Nested, Nested]:
        """Return the output at every step, laid out like `input`, and the final state.

        Args:
            input: [T, B, ...], or [B, T, ...] with `batch_first`, or a `PackedSequence`.
            hx: the state to start from, as the cell returns it; None by default.
            lengths: [B] integers from 0 to T. Padding never reaches the cell, and its output is
                zero. A row of length zero keeps its `hx`, or gets zeros if that is None.
            reset: booleans over the steps and the batch. At each marked step, the row goes on as
                if its state were None. For this a Python loop runs the cell twice at that step.
        """
        refuse_opacus(self)
        return (self._run_back if self.reverse else self._run)(input, hx, lengths, reset)

    def _run(self, input: Any, hx: Any, lengths: Lengths | None, reset: Any) -> tuple[Any, Any]:
        cell = self.cell
        if isinstance(cell, STANDARD_CELLS):
            if _is_unchanged(cell):
                return as_one_call(self._sweep, cell, input, hx, lengths, reset)
            if isinstance(input, Tensor) and input.ndim == 2:
                raise ValueError(
                    "A cell with hooks or its own forward needs batched input. Add a batch axis."
                )
        reset, fresh = reset if isinstance(reset, Restart) else (reset, None)
        padded = PaddedInput(input, lengths, reset, self.batch_first)
        if not padded.steps:
            raise ValueError("input has no steps, so the cell's output is unknown. Skip this call.")
        output, state = CellLoop(self, self._call, padded, fresh and filled(hx, fresh)).run(hx)
        return padded.write(output), state

    def _run_back(self, input: Any, hx: Any, lengths: Any, reset: Any) -> tuple[Any, Any]:
        if isinstance(self.cell, STANDARD_CELLS) and isinstance(input, Tensor) and input.ndim == 2:
            axis = 0 if self.batch_first else 1
            lengths = None if lengths is None else read_lengths(lengths, 1, False)
            input, reset = map_tensors(lambda tensor: tensor.unsqueeze(axis), (input, reset))
            output, state = self._run_back(
                input, map_tensors(lambda h: h[None], hx), lengths, reset
            )
            return output.squeeze(axis), map_tensors(lambda h: h[0], state)
        padded = PaddedInput(input, lengths, reset, self.batch_first)
        x, reset = swap_axes(padded.flipped((padded.x, padded.reset)), self.batch_first)
        output, state = self._run(
            x, hx, None if padded.valid is None else padded.valid.sum(0), reset
        )
        return padded.write(padded.flipped(swap_axes(output, self.batch_first))), state

    def _sweep(
        self, cell: nn.RNNCellBase, input: Any, hx: Any, lengths: Lengths | None, reset: Any
    ) -> tuple[Any, Any]:
        weights = read_cell_weights(cell)
        layout = read_tokens(input, lengths, reset, cell.input_size, self.batch_first)
        check_like_weight("input", layout.tokens, first := weights.weight_ih)
        initial = read_state(hx, state_widths(cell), (layout.batch,), layout.batched, first)
        initial = layout.sort_rows([part.unsqueeze(0) for part in initial])
        stack = Stack(mode_of(cell), [weights], initial, checkpoint=self.checkpoint)
        output, *final = run_stack(self, layout, stack)
        state = tuple(layout.write_state(part).squeeze(0) for part in final)
        return layout.write_output(output), state if len(state) > 1 else state[0]

    def _call(self, x: Any, state: Any) -> tuple[Any, Any]:
        result = self.cell(x, state)
        if isinstance(self.cell, nn.RNNCellBase):  # These return their state alone.
            if isinstance(result, Tensor):
                return result, result
            is_state = isinstance(result[-1], Tensor)
            if is_state and len(self.cell.weight_hh) == 4 * self.cell.hidden_size:  # an LSTM's
                return result[0], result
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"The cell returned a {type(result).__name__}, but must return a pair, "
                "(y_t, state). If they are the same tensor, return it twice."
            )
        return result[0], result[1]


def _is_unchanged(cell: nn.RNNCellBase) -> bool:
    """Whether calling `cell` does only what a sweep does, in a way that sweeps serve."""
    return (
        any(type(cell).forward is standard.forward for standard in STANDARD_CELLS)
        and "forward" not in vars(cell)
        and not has_hooks(cell)
        and not is_exported()
        and all(parameter.dtype in DTYPES for parameter in cell.parameters())
    )
