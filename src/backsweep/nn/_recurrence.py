"""`Recurrence`: any cell, run over time."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from backsweep._tape_context import as_one_call
from backsweep._torch import Nested, has_hooks, is_exported
from backsweep._warnings import SlowPathWarning
from backsweep.compiler import Unsupported
from backsweep.nn._batch_statistics import call_checked
from backsweep.nn._cells import STANDARD_CELLS
from backsweep.nn._dispatch._compiled_cell import run_compiled
from backsweep.nn._dispatch._selection import run_stack
from backsweep.nn._dispatch._stack import Stack
from backsweep.nn._inputs._checks import DTYPES, check_like_weight, is_traced
from backsweep.nn._inputs._lengths import Lengths
from backsweep.nn._inputs._nested import filled, map_tensors, tensors_of, where_rows
from backsweep.nn._inputs._operands import mode_of, read_cell_weights, read_state, state_widths
from backsweep.nn._inputs._padded import PaddedInput, steps_with_any
from backsweep.nn._inputs._tokens import read_tokens
from backsweep.nn._opacus import refuse_opacus

# Whether any row is padding or runs twice, in which case the cell must not mix its rows.
_Check: TypeAlias = Callable[[], bool] | None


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
        compile: run the loop and its gradient as CPU kernels. On another device, or if the cell
            cannot be compiled, it runs as a Python loop, with a warning that says why.
    """

    def __init__(
        self, cell: Callable[..., Nested], batch_first: bool = False, *, compile: bool = False
    ) -> None:
        super().__init__()
        if not callable(cell) or isinstance(cell, type | nn.RNNBase | Recurrence):
            found = f"the class {cell.__name__}" if isinstance(cell, type) else type(cell).__name__
            raise TypeError(
                f"Recurrence takes a cell, which computes one step, but got {found}. "
                "Pass a module or a function: cell(x_t, state) -> (y_t, state)."
            )
        self.cell, self.batch_first, self.compiles = cell, batch_first, compile

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"compiles": False} | state)  # Older pickles lack it.

    def extra_repr(self) -> str:
        options = {"batch_first": self.batch_first, "compile": self.compiles}
        return ", ".join(f"{name}=True" for name, is_set in options.items() if is_set)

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
                if its state were None. For this the cell runs twice at that step.
        """
        refuse_opacus(self)
        cell = self.cell
        if isinstance(cell, STANDARD_CELLS):
            if _is_unchanged(cell):
                return as_one_call(self._sweep, cell, input, hx, lengths, reset)
            if isinstance(input, Tensor) and input.ndim == 2:
                raise ValueError(
                    "A cell with hooks or its own forward needs batched input. Add a batch axis."
                )
        padded = PaddedInput(input, lengths, reset, self.batch_first)
        if not padded.steps:
            raise ValueError("input has no steps, so the cell's output is unknown. Skip this call.")
        output, state = self._loop(padded, hx)
        return padded.write(output), state

    def _sweep(
        self, cell: nn.RNNCellBase, input: Any, hx: Any, lengths: Lengths | None, reset: Any
    ) -> tuple[Any, Any]:
        weights = read_cell_weights(cell)
        layout = read_tokens(input, lengths, reset, cell.input_size, self.batch_first)
        check_like_weight("input", layout.tokens, first := weights.weight_ih)
        initial = read_state(hx, state_widths(cell), (layout.batch,), layout.batched, first)
        initial = layout.sort_rows([part.unsqueeze(0) for part in initial])
        output, *final = run_stack(self, layout, Stack(mode_of(cell), [weights], initial))
        state = tuple(layout.write_state(part).squeeze(0) for part in final)
        return layout.write_output(output), state if len(state) > 1 else state[0]

    def _loop(self, padded: PaddedInput, hx: Any) -> tuple[Any, Any]:
        x, (valid, reset) = padded.x, padded.masks_on(padded.device)
        if valid is not None:
            x = map_tensors(lambda tensor: _without_padding(tensor, valid), x)
        any_reset = steps_with_any(padded.reset, padded.steps)
        compiles = self.compiles and padded.steps > 1 and not is_traced()
        state, outputs, obstacle = hx, [], None
        # A cell may take another branch once it has a state, so two steps are checked.
        extra_rows = functools.partial(padded.has_extra_rows, hx is not None)
        check = None if valid is None and reset is None else extra_rows
        if compiles:  # The first step is apart, since it decides what the state is.
            x_0, is_valid, resets = map_tensors(lambda tensor: tensor[0], (x, valid, reset))
            y, state = self._step(state, x_0, is_valid, resets if any_reset[0] else None, check)
            outputs.append(y)
            try:
                rest = x, valid, reset if any(any_reset[1:]) else None
                output, state = run_compiled(self.cell, self._step, rest, y, state)
            except Unsupported as error:
                obstacle = str(error)
        if obstacle or not compiles:
            steps = list(enumerate(zip(*(t.unbind() for t in tensors_of(x)), strict=True)))
            for step, tensors in steps[len(outputs) :]:
                is_valid = None if valid is None else valid[step]
                resets = reset[step] if reset is not None and any_reset[step] else None
                inputs = filled(x, tensors), is_valid, resets
                y, state = self._step(state, *inputs, check if step < 2 else None)
                outputs.append(y)
            output = map_tensors(lambda *steps: torch.stack(steps), *outputs)
        if obstacle:
            message = f"This cell ran as a Python loop, because {obstacle}."
            warnings.warn(message, SlowPathWarning, stacklevel=2)
        if valid is not None and hx is None:
            state = where_rows(valid[0], state, None)
        return output, state

    def _step(
        self, state: Any, x: Any, valid: Tensor | None, reset: Tensor | None, check: _Check = None
    ) -> tuple[Any, Any]:
        call = self._call if check is None else functools.partial(call_checked, self._call, check)
        if reset is None or state is None:
            y, new = call(x, state)
        else:
            started = call(x, None)
            # A zero cotangent times a state that has overflowed would not be zero.
            safe = where_rows(reset, map_tensors(Tensor.detach, started[1]), state)
            y, new = where_rows(reset, started, call(x, safe))
        if valid is None:
            return y, new
        return where_rows(valid, y, None), new if state is None else where_rows(valid, new, state)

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


def _without_padding(x: Tensor, valid: Tensor) -> Tensor:
    """Put real steps in place of the padding: even zeros can make a cell's gradient NaN."""
    if not valid.shape[1]:
        return x
    valid = valid.reshape(*valid.shape, *[1] * (x.ndim - 2))
    first = torch.where(valid[0], x[0].detach(), x.new_full((), x.is_floating_point()))
    borrowed = first.index_select(0, valid[0].flatten().int().argmax(0, keepdim=True))
    return torch.where(valid, x, torch.where(valid[0], first, borrowed))
