"""Calls of a layer in which some rows start again."""

import itertools
from typing import Any

import torch
from torch import Tensor

from backsweep.nn._inputs._padded import Timeline, steps_with_any, swap_axes
from backsweep.nn._inputs._transfer import is_readable, to_device
from backsweep.nn._nested import map_tensors, where_rows
from backsweep.nn._state._layout import batch_axis


def run_from_nothing(layer: Any, timeline: Timeline, state: Any, rows: Tensor) -> tuple[Any, Any]:
    """Run a `Recurrence`, whose cell is to see None as the state of `rows`, booleans [B]."""
    device = _where_read(timeline)
    live, given = timeline.masks_on(device)
    first = torch.arange(timeline.steps, device=device).unsqueeze(1) == 0
    reset = to_device(rows, device) & (first if live is None else first | ~live)
    reset = reset if given is None else reset | given
    output, state = _run(layer, timeline.x, state, live, reset)
    return timeline.write(output), state


def run_in_pieces(layer: Any, timeline: Timeline, state: Any, start: Any) -> tuple[Any, Any]:
    """Run from one reset to the next, putting rows back to `start`, which layers cannot do."""
    live, reset = timeline.masks_on(_where_read(timeline))
    assert reset is not None
    reset = reset if live is None else reset & live
    marks = steps_with_any(reset, timeline.steps)
    cuts, outputs = [step for step, marked in enumerate(marks) if marked or not step], []
    for first, last in itertools.pairwise([*cuts, timeline.steps]):
        state = where_rows(reset[first], start, state, batch_axis(layer))
        x, mask = _between(first, last, (timeline.x, live))
        output, state = _run(layer, x, state, mask, None)
        outputs.append(output)
    return timeline.write(map_tensors(lambda *pieces: torch.cat(pieces), *outputs)), state


def _where_read(timeline: Timeline) -> torch.device:
    """Return the device for masks that will be read, so that they are fetched only once."""
    return torch.device("cpu") if is_readable(timeline.device) else timeline.device


def _between(first: int, last: int, structure: Any) -> Any:
    return map_tensors(lambda tensor: tensor[first:last], structure)


def _run(layer: Any, x: Any, state: Any, live: Tensor | None, reset: Tensor | None) -> Any:
    """Call `layer` on time-first tensors."""
    options = {} if live is None else {"lengths": live.sum(0)}
    options |= {} if reset is None else {"reset": swap_axes(reset, layer.batch_first)}
    output, state = layer(swap_axes(x, layer.batch_first), state, **options)
    return swap_axes(output, layer.batch_first), state
