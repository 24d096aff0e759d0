"""A `Recurrence` as one scan, in kernels."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep import _torch, compiler
from backsweep._tape_context import as_one_call
from backsweep.compiler import Scan, Unsupported
from backsweep.nn._dispatch._checkpoint import can_checkpoint
from backsweep.nn._dispatch._rows import as_rows, drawn, from_rows
from backsweep.nn._inputs._nested import filled, map_tensors, tensors_of
from backsweep.recurrence import run_checkpointed_scan, sweep_scan

_Call: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]


class Steps(NamedTuple):
    """`x`, nested tensors [T, B, ...], with its masks, which are booleans [T, B] or None."""

    x: Any
    valid: Tensor | None
    reset: Tensor | None


class _Traced(NamedTuple):
    cell: compiler.TracedCell
    y: Any  # with stand-ins for its tensors, as the state has
    state: Any


# For each layer and kind of input: one row of zeros like the state that its cell returns, or None
# if its first step is unlike the others. It is a hint, which each call verifies.
_state_forms = weakref.WeakKeyDictionary[object, dict[Hashable, tuple[Any] | None]]()


class CompiledCell:
    """Each method returns the outputs of all steps and the last state, or raises `Unsupported`
    before it has had any effect.

    Args:
        layer: the `Recurrence`, whose `cell` is what `call(x_t, state) -> (y_t, state)` runs.
    """

    def __init__(self, layer: Any, call: _Call) -> None:
        self._layer, self._call = layer, call

    def from_none(self, steps: Steps) -> tuple[Any, Any]:
        """Run a cell whose first step is an ordinary one, from a state that the cell makes."""
        xs, resets = _first(steps.x), steps.reset is not None
        compiler.check_device(xs)
        forms = _state_forms.setdefault(self._layer, {})
        kind = _torch.is_autocasting(), resets, *((x.shape[1:], x.dtype, x.device) for x in xs)
        traced = None
        if (form := forms.get(kind)) is not None:
            state = map_tensors(lambda row: row.expand(len(xs[0]), *row.shape[1:]), form[0])
            with contextlib.suppress(Unsupported):
                traced = self._trace(self._call, steps.x, xs, state, True, resets)
        if not (traced and traced.cell.initial is not None) and forms.get(kind, True):
            state = self._first_state(steps.x, xs)
            traced = self._trace(self._call, steps.x, xs, state, True, resets)
            forms[kind] = None if traced.cell.initial is None else (map_tensors(_zero_row, state),)
        if not traced or (initial := traced.cell.initial) is None:
            raise Unsupported("its first step is unlike the others")
        return self._sweep(traced, steps, initial, initial)

    def from_state(
        self, steps: Steps, state: Any, with_reset: Callable[..., Any], fresh: Any
    ) -> tuple[Any, Any]:
        """Run from `state`.

        Args:
            with_reset: `with_reset(state, x_t, reset_t)` is a step in which some rows start again.
            fresh: the state that those go back to, if that is not None.
        """
        xs, parts = _first(steps.x), tensors_of(state)
        starts = steps.reset is not None and fresh is None
        traced = self._trace(self._call, steps.x, xs, state, starts, starts)
        if fresh is not None and _form_of(fresh) != _form_of(state):
            raise Unsupported("its initial state is unlike the one that it returns")
        if not starts or traced.cell.initial is not None:
            return self._sweep(traced, steps, parts, traced.cell.initial or tensors_of(fresh))
        # The cell then runs twice at each step, and `reset` is one more of its inputs.
        both = Steps((steps.x, steps.reset), steps.valid, None)
        traced = self._trace(lambda x, state: with_reset(state, *x), both.x, _first(both.x), state)
        return self._sweep(traced, both, parts, [])

    def _first_state(self, x: Any, xs: Sequence[Tensor]) -> Any:
        found = []

        def start(*tensors: Tensor) -> list[Tensor]:
            found.append(self._call(filled(x, tensors), None)[1])
            return []

        compiler.dry_run(start, self._layer.cell, xs)
        return map_tensors(Tensor.detach, found[0])

    def _trace(
        self,
        call: _Call,
        x: Any,
        xs: Sequence[Tensor],
        state: Any,
        starts: bool = False,
        starts_often: bool = False,
    ) -> _Traced:
        parts, form, latest = tensors_of(state), _form_of(state), list[Any]()
        compiler.check_device([*xs, *parts])
        _check_rows([*xs, *parts], len(xs[0]))

        def step(*tensors: Tensor) -> list[Tensor]:
            latest[:] = call(filled(x, tensors), filled(state, tensors[len(xs) :]))
            with _torch.without_function_modes():
                if _form_of(latest[1]) != form:
                    raise Unsupported(
                        "its state changes in shape, dtype or a Python value; count in a tensor"
                    )
                _check_rows(results := tensors_of(latest), len(xs[0]))
            return results

        def start(*tensors: Tensor) -> list[Tensor]:
            result = list(call(filled(x, tensors), None))
            with _torch.without_function_modes():
                return tensors_of(result) if _form_of(result) == _form_of(latest) else []

        site = self._layer.cell
        cell = compiler.trace_cell(step, site, xs, parts, start if starts else None, starts_often)
        return _Traced(cell, *latest)

    def _sweep(
        self, traced: _Traced, steps: Steps, state: Sequence[Tensor], fresh: Sequence[Tensor]
    ) -> tuple[Any, Any]:
        step, xs = traced.cell.step, [as_rows(x, 2) for x in tensors_of(steps.x)]
        masks = [mask.unsqueeze(2) for mask in steps[1:] if mask is not None]
        resets = steps.reset is not None
        scan, constant = _scan_of(step, len(xs), len(state)), tuple[int, ...]()
        if fresh is state or not resets:  # Otherwise a reset changes every part.
            scan, constant = compiler.with_constant_state(scan)
        carried = [i for i in range(len(state)) if i not in constant]
        scan = compiler.with_masks(scan, steps.valid is not None, resets) if masks else scan
        rows = [as_rows(state[i], 1) for i in carried]
        others = [*step.arguments, *(as_rows(state[i], 1) for i in constant)]
        others += [as_rows(fresh[i], 1) for i in carried] if resets else ()
        compiler.check_device([*xs, *masks, *others])
        tensors = [*xs, *masks, *rows, *others, *step.weights]
        every, watch = self._layer.checkpoint, traced.cell.watch
        results = as_one_call(_run_scan, scan, step.draws, tensors, every, watch)
        ys, last, _ = scan.results(results)
        parts, like = list(state), tensors_of(traced.state)
        for i, part in zip(carried, last, strict=True):
            parts[i] = from_rows(part, like[i])
        outputs = list(map(from_rows, ys, tensors_of(traced.y)))
        return filled(traced.y, outputs), filled(traced.state, parts)


def _scan_of(step: compiler.TracedFunction, n_x: int, n_state: int) -> Scan:
    counts = len(step.draws) + n_x, n_state, len(step.arguments)
    ranks, checks = tuple(weight.ndim for weight in step.weights), step.checks_indices
    return Scan(step.graph, *counts, ranks, n_sums=int(checks), checks_indices=checks)


def _run_scan(
    scan: Scan,
    draws: Sequence[compiler.Draw],
    tensors: Sequence[Tensor],
    every: int | None,
    watch: compiler.BackwardWatch | None,
) -> list[Tensor]:
    with drawn(draws, steps := len(tensors[0]), tensors[0].device) as noise:
        if every and every < steps and can_checkpoint():
            return run_checkpointed_scan(scan, [*noise, *tensors], every, watch)
        return sweep_scan(scan, [*noise, *tensors], watch=watch)


def _first(x: Any) -> list[Tensor]:
    return [each.detach()[0] for each in tensors_of(x)]


def _zero_row(part: Tensor) -> Tensor:
    with _torch.outside_func_transforms():
        return torch.zeros(1, *part.shape[1:], dtype=part.dtype, device=part.device)


def _check_rows(tensors: Sequence[Tensor], batch: int) -> None:
    shapes = [each.shape for each in tensors]
    if not shapes or any(0 in shape for shape in shapes):
        raise Unsupported("its input, output or state is empty")
    if any(shape[:1] != (batch,) for shape in shapes):
        raise Unsupported("its output or state holds a tensor without the batch as its first axis")


def _form_of(structure: Any) -> object:
    """Return all of `structure` but its tensors' values."""
    if isinstance(structure, Tensor):
        return structure.shape, structure.dtype
    if type(structure) in (tuple, list):
        return type(structure), *map(_form_of, structure)
    # As text, since equal dicts may differ in order.
    return repr(map_tensors(lambda tensor: (*tensor.shape, tensor.dtype), structure))
