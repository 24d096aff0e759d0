"""A stack of layers as an exporter or a tracer records it: in operators that need no backsweep.

Each layer becomes an ONNX node, torch's own operator, or a scan. That operator takes no lengths,
and `torch.export` unrolls it to find its shapes, which fixes the number of steps.
"""

import contextlib
import functools
import warnings

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._devices import is_cuda
from backsweep.nn._dispatch._stack import Stack, Tensors, cast, result_dtype
from backsweep.nn._dispatch._step import cell_step
from backsweep.nn._dispatch._vendor import call_native
from backsweep.nn._export._onnx import onnx_layer
from backsweep.nn._inputs._checks import check_not_packed, is_dynamic
from backsweep.nn._inputs._operands import Weights
from backsweep.nn._inputs._tokens import TokenInput
from backsweep.recurrence import without_autocast


def check_exportable(input: object, lengths: object, reset: object, proj_size: int) -> None:
    check_not_packed(input)
    if reset is not None:
        raise RuntimeError(
            "reset= cannot be exported or traced, as the standard recurrent operators have no such "
            "input. Leave it out, and zero those rows of hx between calls of the program."
        )
    by_jit = not _torch.is_exporting()
    if by_jit and isinstance(lengths, Tensor):
        raise RuntimeError(
            "lengths= cannot be traced, as torch's recurrent operators have no such input. "
            "Use torch.export.export, or torch.onnx.export without dynamo=False."
        )
    to_onnx = torch.onnx.is_in_onnx_export() if by_jit else _torch.is_exporting_to_onnx()
    if to_onnx and proj_size:
        raise RuntimeError(
            "An LSTM with proj_size cannot be exported to ONNX, whose LSTM has no projection. "
            "Use torch.export.export, or proj_size=0 with a Linear after the layer."
        )


def checking_shapes() -> contextlib.AbstractContextManager[None]:
    """Stop `torch.jit.trace` from warning of comparisons that only check the arguments."""
    if not torch.jit.is_tracing():  # type: ignore[attr-defined]
        return contextlib.nullcontext()
    return warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning)  # type: ignore[attr-defined, call-overload, no-any-return]


def export_stack(layout: TokenInput, stack: Stack) -> list[Tensor]:
    """Return the output [T, B, directions * P], then the final `h`, and `c` for an LSTM."""
    x, results_in = layout.tokens, result_dtype(layout.tokens)
    valid = None if layout.schedule.live is None else layout.schedule.live.unsqueeze(2)
    dtype = torch.promote_types(results_in, torch.float32) if x.is_cpu else results_in
    weights = [Weights(*[cast(weight, dtype) for weight in each]) for each in stack.weights]
    x, initial = cast(x, dtype), stack.state_in(dtype, layout.batch)
    stack = Stack(stack.mode, weights, initial, stack.directions, stack.dropout)
    with without_autocast(x.device):
        if _torch.is_exporting_to_onnx():
            y, *final = stack.by_layer(functools.partial(onnx_layer, layout.lengths), x)
        elif valid is not None or (_torch.is_exporting() and is_dynamic(layout.steps)):
            y, *final = stack.by_direction(functools.partial(_scan, stack, valid), x)
        else:
            y, *final = stack.by_layer(functools.partial(call_native, train=is_cuda(x.device)), x)
        y = y if valid is None else torch.where(valid, y, 0)
        return [cast(result, results_in) for result in (y, *final)]


def _scan(stack: Stack, valid: Tensor | None, x: Tensor, index: int, initial: Tensors) -> Tensors:
    mode, weights, reverse = stack.mode, stack.weights[index], index % stack.directions

    def step(state: list[Tensor], now: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        new = cell_step(mode, weights, now[0], state)
        if len(now) == 2:
            new = [torch.where(now[1], *pair) for pair in zip(new, state, strict=True)]
        return new, new[0].clone()

    steps = [t.flip(0) if reverse else t for t in (x, valid) if t is not None]
    # Given a view, the scan's own compilation guards on its base, and fails at the next layer.
    start, steps = (
        [t.clone(memory_format=torch.contiguous_format) for t in each] for each in (initial, steps)
    )
    final, y = _torch.scan(step, start, steps)
    return [y.flip(0) if reverse else y, *final]
