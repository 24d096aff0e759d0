"""The steps of a `Recurrence` after its first, as one kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from backsweep import compiler
from backsweep._tape_context import is_recording
from backsweep.compiler import Unsupported
from backsweep.nn._inputs._nested import filled, map_tensors, tensors_of


def run_compiled(
    cell: object, step: Callable[..., tuple[Any, Any]], inputs: tuple[Any, ...], y: Any, state: Any
) -> tuple[Any, Any]:
    """Return the outputs of all steps and the last state, or raise `Unsupported`.

    Args:
        step: `step(state, *inputs at one time) -> (y, state)`.
        inputs: nested tensors [T, B, ...].
        y, state: the results of the first step.
    """
    compiler.check_device(tensors_of((inputs[0], y, state)))
    if is_recording.get() and torch.is_grad_enabled():
        raise Unsupported("bs.record needs its graph")
    ys, parts, signature = tensors_of(y), tensors_of(state), _signature((y, state))
    xs = [x[1:] for x in tensors_of(inputs)]
    if not all(each.numel() for each in (*xs, *ys, *parts)) or not (ys or parts):
        raise Unsupported("its input, output or state is empty")
    if any(each.shape[:1] != xs[0].shape[1:2] for each in (*ys, *parts)):
        raise Unsupported("its output or state holds a tensor without the batch as its first axis")

    def flat_step(*tensors: Tensor) -> list[Tensor]:
        result = step(filled(state, tensors[len(xs) :]), *filled(inputs, tensors))
        if _signature(result) != signature:
            raise Unsupported("its output or state changes in shape, dtype or a Python value")
        return tensors_of(result)

    [function] = compiler.trace_pure(
        [compiler.TraceRequest(flat_step, cell, [*(x[0] for x in xs), *parts])]
    )
    results = compiler.scan(function, xs, parts)
    outputs = [
        torch.cat([first.unsqueeze(0), rest.view(-1, *first.shape)])
        for first, rest in zip(ys, results, strict=False)
    ]
    last = [new.view(old.shape) for old, new in zip(parts, results[len(ys) :], strict=True)]
    return filled(y, outputs), filled(state, last)


def _signature(structure: Any) -> str:
    """It is text, since equal dicts may differ in order."""
    return repr(map_tensors(lambda tensor: (*tensor.shape, tensor.dtype), structure))
