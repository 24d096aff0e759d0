"""Resets to a state other than zeros, which a layer's own `reset=` cannot do."""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from backsweep.kernels import is_readable, to_device
from backsweep.nn._cells import STANDARD_CELLS
from backsweep.nn._inputs._episodes import are_readable
from backsweep.nn._inputs._nested import map_tensors, tensors_of, where_rows
from backsweep.nn._inputs._padded import PaddedInput, steps_with_any, swap_axes
from backsweep.nn._inputs._tokens import Restart
from backsweep.nn._layers import GRU, LSTM
from backsweep.nn._recurrence import Recurrence, _is_unchanged
from backsweep.nn._state._layout import batch_axis


def run_with_pending(layer: Any, padded: PaddedInput, state: Any, rows: Tensor) -> tuple[Any, Any]:
    """Run a `Recurrence`, whose cell is to see None as the state of `rows`, booleans [B]."""
    device = _where_read(padded)
    valid, given = padded.masks_on(device)
    first = torch.arange(padded.steps, device=device).unsqueeze(1) == 0
    reset = to_device(rows, device) & (first if valid is None else first | ~valid)
    reset = reset if given is None else reset | given
    output, state = _run(layer, padded.x, state, valid, reset)
    return padded.write(output), state


def as_restart(layer: Any, lengths: Any, reset: Any, start: Any) -> Restart | None:
    """Return the `reset=` with which `layer` puts rows back to `start` in one sweep, if it can."""
    forward = getattr(layer.forward, "__func__", None)  # A user's own may look into `reset`.
    if forward is Recurrence.forward:
        is_built_in = isinstance(layer.cell, STANDARD_CELLS) and _is_unchanged(layer.cell)
        if layer.compiles and not is_built_in:
            return Restart(reset, tensors_of(start))
    else:
        is_built_in = forward in (LSTM.forward, GRU.forward)
    flags = reset.data if isinstance(reset, PackedSequence) else reset
    masks, parts = [m for m in (flags, lengths) if isinstance(m, Tensor)], tensors_of(start)
    if not (is_built_in and are_readable(masks, parts[0].device)):
        return None
    return Restart(reset, parts if batch_axis(layer) else [part.unsqueeze(0) for part in parts])


def run_segments(layer: Any, padded: PaddedInput, state: Any, start: Any) -> tuple[Any, Any]:
    """Run from one reset to the next, putting rows back to `start`."""
    valid, reset = padded.masks_on(_where_read(padded))
    assert reset is not None
    reset = reset if valid is None else reset & valid
    marks = steps_with_any(reset, padded.steps)
    cuts, outputs = [step for step, marked in enumerate(marks) if marked or not step], []
    for first, last in itertools.pairwise([*cuts, padded.steps]):
        state = where_rows(reset[first], start, state, batch_axis(layer))
        x, mask = map_tensors(operator.itemgetter(slice(first, last)), (padded.x, valid))
        output, state = _run(layer, x, state, mask, None)
        outputs.append(output)
    return padded.write(map_tensors(lambda *pieces: torch.cat(pieces), *outputs)), state


def _where_read(padded: PaddedInput) -> torch.device:
    """Return the device for masks that will be read, so that they are fetched only once."""
    return torch.device("cpu") if is_readable(padded.device) else padded.device


def _run(layer: Any, x: Any, state: Any, valid: Tensor | None, reset: Tensor | None) -> Any:
    """Call `layer` on time-first tensors."""
    options = {} if valid is None else {"lengths": valid.sum(0)}
    options |= {} if reset is None else {"reset": swap_axes(reset, layer.batch_first)}
    output, state = layer(swap_axes(x, layer.batch_first), state, **options)
    return swap_axes(output, layer.batch_first), state
