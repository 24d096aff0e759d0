"""A user's cell over padded input: in kernels where they are asked for and can be had."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from backsweep._torch import tree_leaves
from backsweep._warnings import warn_slow_path
from backsweep.compiler import Unsupported
from backsweep.nn._batch_statistics import RowCheck
from backsweep.nn._dispatch._checkpoint import run_checkpointed
from backsweep.nn._dispatch._compiled_cell import CompiledCell, Steps
from backsweep.nn._inputs._checks import is_traced
from backsweep.nn._inputs._nested import filled, map_tensors, tensors_of, where_rows
from backsweep.nn._inputs._padded import PaddedInput, steps_with_any
from backsweep.recurrence import checked_if_compiled


class CellLoop:
    """One call of a `Recurrence`.

    Args:
        call: `call(x_t, state) -> (y_t, state)`.
        fresh: the state that a reset puts rows back to, if that is not None.
    """

    def __init__(
        self, layer: Any, call: Callable[[Any, Any], Any], padded: PaddedInput, fresh: Any
    ) -> None:
        self._layer, self._call, self._padded, self._fresh = layer, call, padded, fresh
        x, (valid, reset) = padded.x, padded.masks_on(padded.device)
        if valid is not None:
            x = map_tensors(lambda tensor: _without_padding(tensor, valid), x)
        self._any_reset = steps_with_any(padded.reset, padded.steps)
        self._steps = Steps(x, valid, reset if any(self._any_reset) else None)

    def run(self, hx: Any) -> tuple[Any, Any]:
        """Return the output, [T, B, ...], and the last state."""
        runs_twice = self._steps.reset is not None and self._fresh is None
        self._check = None
        if runs_twice or self._steps.valid is not None:
            extra_rows = functools.partial(self._padded.has_extra_rows, hx is not None, runs_twice)
            self._check = RowCheck(self._layer.cell, self._padded.steps, extra_rows)
        if self._layer.compiles and self._padded.steps > 1 and not is_traced():
            output, state = self._compiled(hx)
        else:
            output, state = checked_if_compiled(self._in_python(0, hx))
        if self._steps.valid is not None and hx is None:
            state = where_rows(self._steps.valid[0], state, None)
        return output, state

    def _compiled(self, hx: Any) -> tuple[Any, Any]:
        cell, steps = CompiledCell(self._layer, self._call), self._steps
        with_reset = functools.partial(self._step, self._call, valid=None)
        with contextlib.suppress(Unsupported):
            if hx is None:
                return cell.from_none(steps)
            return cell.from_state(steps, hx, with_reset, self._fresh)
        # The first step goes apart. It may be unlike the others, or build what they use.
        first, state = self._segment(0, 1, map_tensors(lambda x: x[:1], steps.x), hx)
        rest = map_tensors(lambda tensor: tensor[1:], steps)
        rest, obstacle = rest if any(self._any_reset[1:]) else rest._replace(reset=None), None
        try:
            output, state = cell.from_state(rest, state, with_reset, self._fresh)
        except Unsupported as error:
            obstacle = str(error)
        if obstacle:
            output, state = self._in_python(1, state)
            message = f"This cell ran as a Python loop, because {obstacle}."
            warn_slow_path(message)
        return map_tensors(lambda *pieces: torch.cat(pieces), first, output), state

    def _in_python(self, first: int, state: Any) -> tuple[Any, Any]:
        """Run from step `first` to the end."""
        x, steps, every = self._steps.x, self._padded.steps, self._layer.checkpoint
        x = map_tensors(lambda tensor: tensor[first:], x) if first else x
        if not every or every >= steps - first:
            return self._segment(first, steps, x, state)
        chunks = list(zip(*(each.split(every) for each in tensors_of(x)), strict=True))

        def segment(start: int, stop: int, state: Any) -> tuple[Any, Any]:
            own = filled(x, chunks[start // every])
            return self._segment(first + start, first + stop, own, state)

        cell = self._layer.cell
        return run_checkpointed(segment, steps - first, every, state, tensors_of(x), cell)

    def _segment(self, start: int, stop: int, x: Any, state: Any) -> tuple[Any, Any]:
        (_, valid, reset), outputs = self._steps, []
        may_alias = valid is None and not is_traced()  # A mask copies the output anyway.
        inputs = zip(*(tensor.unbind() for tensor in tensors_of(x)), strict=True)
        for step, tensors in zip(range(start, stop), inputs, strict=True):
            call = self._call
            if self._check is not None:
                call = self._check.around(call, step, torch.compiler.is_compiling())
            resets = reset[step] if reset is not None and self._any_reset[step] else None
            is_valid = None if valid is None else valid[step]
            before = _leaf_tensors(state) if may_alias else []
            y, state = self._step(call, state, filled(x, tensors), resets, is_valid)
            # A state that is updated in place may be the output too, which must keep its value.
            after = _leaf_tensors(state) if before else []
            is_reused = any(new is old for old in before for new in after)
            outputs.append(
                map_tensors(Tensor.clone, y) if is_reused or (may_alias and not step) else y
            )
        return map_tensors(lambda *steps: torch.stack(steps), *outputs), state

    def _step(
        self, call: Any, state: Any, x: Any, reset: Tensor | None, valid: Tensor | None
    ) -> tuple[Any, Any]:
        if reset is None or state is None:
            # A cell may update its state in place, and rows that have ended need the old one.
            y, new = call(x, state if valid is None else map_tensors(Tensor.clone, state))
        elif self._fresh is not None:
            y, new = call(x, where_rows(reset, self._fresh, state))
        else:
            started = call(x, None)
            # A zero cotangent times a state that has overflowed would not be zero.
            safe = where_rows(reset, map_tensors(Tensor.detach, started[1]), state)
            y, new = where_rows(reset, started, call(x, safe))
        if valid is None:
            return y, new
        return where_rows(valid, y, None), new if state is None else where_rows(valid, new, state)


def _leaf_tensors(state: Any) -> list[Tensor]:
    """Unlike `tensors_of`, this lets the state hold any object, as it may without masks."""
    return [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor)]


def _without_padding(x: Tensor, valid: Tensor) -> Tensor:
    """Put real steps in place of the padding: even zeros can make a cell's gradient NaN."""
    if not valid.shape[1]:
        return x
    valid = valid.reshape(*valid.shape, *[1] * (x.ndim - 2))
    first = torch.where(valid[0], x[0].detach(), x.new_full((), x.is_floating_point()))
    borrowed = first.index_select(0, valid[0].flatten().int().argmax(0, keepdim=True))
    return torch.where(valid, x, torch.where(valid[0], first, borrowed))
