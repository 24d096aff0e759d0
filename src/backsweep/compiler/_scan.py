"""A cell's step, scanned over time as one kernel and one autograd node.

The forward kernel saves each step's state, from which the backward kernel recomputes the step.
Higher derivatives and batched cotangents repeat the loop in Python.
"""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._warnings import SlowPathWarning
from backsweep.compiler._launch import launch, precompile
from backsweep.compiler._spec import KernelSpec
from backsweep.compiler.autodiff._activity import Activity
from backsweep.compiler.autodiff._bound_function import BoundFunction, optional_vjp
from backsweep.compiler.ir._builder import Buffer, KernelBuilder
from backsweep.compiler.ir._graph import RowGraph
from backsweep.compiler.tracing._trace import TracedFunction

_Buffers: TypeAlias = Mapping[str, Buffer]
_Tensors: TypeAlias = Sequence[Tensor]
_Optionals: TypeAlias = Sequence[Tensor | None]


def scan(step: TracedFunction, xs: _Tensors, state: _Tensors) -> list[Tensor]:
    """Run `step(*x_t, *state) -> (*y_t, *state)` on `xs` [T, B, ...] from `state` [B, ...].

    Returns:
        Each `y`, [T, B, n], and each part of the last state, [B, n].
    """
    flat = [x.reshape(*x.shape[:2], -1) for x in xs] + [s.reshape(len(s), -1) for s in state]
    tensors = *flat, *step.tensors
    saves = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    signature = _ScanSignature(step.graph, len(xs), len(state), len(step.arguments))
    return list(_CellScan.apply(signature, saves, *tensors))


class _ScanSignature(NamedTuple):
    """A scan's tensors are its inputs, its first state, and the step's arguments and weights."""

    graph: RowGraph
    n_x: int
    n_state: int
    n_arguments: int

    def split(self, tensors: _Tensors) -> tuple[_Tensors, _Tensors, TracedFunction]:
        start, end = self.n_x + self.n_state, self.n_x + self.n_state + self.n_arguments
        step = TracedFunction(self.graph, tensors[start:end], tensors[end:])
        return tensors[: self.n_x], tensors[self.n_x : start], step


def _named(**groups: _Tensors) -> dict[str, Tensor]:
    return {f"{name} {i}": each for name, group in groups.items() for i, each in enumerate(group)}


def _over_time(**groups: _Tensors) -> dict[str, Tensor]:
    return {name: each.transpose(0, 1) for name, each in _named(**groups).items()}


def _group(name: str, buffers: _Buffers) -> list[Buffer]:
    return [buffer for key, buffer in buffers.items() if key.split()[0] == name]


def _forward(
    builder: KernelBuilder, _: None, buffers: _Buffers, cell: Sequence[BoundFunction]
) -> None:
    steps, ys = buffers["steps"].load(), _group("y", buffers)
    time = builder.variable(torch.zeros_like(steps))
    state = builder.variable([buffer.load() for buffer in _group("first", buffers)])

    def step() -> None:
        t, before = time.get(), state.get()
        results = cell[0](*(buffer.load(t) for buffer in _group("x", buffers)), *before)
        written = zip((*_group("state", buffers), *ys), (*before, *results), strict=False)
        for buffer, value in written:
            buffer.store(value.detach(), t)
        state.set(list(results[len(ys) :]))
        time.set(t + 1)

    builder.while_any(lambda: time.get() < steps, step)
    for buffer, value in zip(_group("last", buffers), state.get(), strict=True):
        buffer.store(value)


def _backward(
    builder: KernelBuilder, _: None, buffers: _Buffers, cell: Sequence[BoundFunction]
) -> None:
    time, grad_xs = builder.variable(buffers["steps"].load()), _group("grad_x", buffers)
    grad_state = builder.variable([buffer.load() for buffer in _group("grad_last", buffers)])
    has_results, n_y = buffers["active"].load().unbind(1), len(_group("grad_y", buffers))
    has_ys, has_state = has_results[:n_y], builder.variable(list(has_results[n_y:]))

    def step() -> None:
        t = time.get() - 1
        inputs = [buffer.load(t) for name in ("x", "state") for buffer in _group(name, buffers)]
        grad_ys = [buffer.load(t) for buffer in _group("grad_y", buffers)]
        active = [*has_ys, *has_state.get()]
        gradients = cell[0].vjp(inputs, [*grad_ys, *grad_state.get()], active)
        has_state.set(Activity(cell[0].graph, active, inputs).of_inputs()[len(grad_xs) :])
        for buffer, gradient in zip(grad_xs, gradients, strict=False):
            buffer.store(gradient, t)
        grad_state.set(list(gradients[len(grad_xs) :]))
        time.set(t)

    builder.while_any(lambda: time.get() > 0, step)
    for buffer, value in zip(_group("grad_first", buffers), grad_state.get(), strict=True):
        buffer.store(value)


@functools.lru_cache(256)
def _active_tensors(signature: _ScanSignature, steps: int, used: frozenset[int]) -> set[int]:
    """Return the positions of the tensors that get a gradient from the `used` results."""
    graph, n_x, n_state, n_arguments = signature
    offsets = {"input": 0, "argument": n_x + n_state, "weight": n_x + n_state + n_arguments}
    sources = [{offsets[kind] + i for kind, i in each} for each in graph.sources]
    n_y, parts = len(sources) - n_state, set(range(n_x, n_x + n_state))
    found, reached = set[int](), set[int]()
    for _ in range(steps):
        reached = set().union(*(sources[i] for i in used))
        found |= reached
        before = {i for i in used if i < n_y} | {n_y + i - n_x for i in reached & parts}
        if before == used:
            break
        used = frozenset(before)
    return (found - parts) | (reached & parts)


class _CellScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, signature: _ScanSignature, saves: bool, *tensors: Tensor) -> Any:
        xs, first, step = signature.split(tensors)
        steps, batch = xs[0].shape[:2]
        outputs = step.graph.outputs[: len(step.graph.outputs) - len(first)]
        ys = [xs[0].new_empty(steps, batch, math.prod(y.shape), dtype=y.dtype) for y in outputs]
        states = [each.new_empty(steps * saves, *each.shape) for each in first]
        results = *ys, *(last := [each.new_empty(each.shape) for each in first])
        dtype = torch.float32 if any(x.dtype == torch.float32 for x in results) else torch.float64
        per_row = {"steps": xs[0].new_full((1,), steps, dtype=torch.int64)}
        ctx.spec = KernelSpec("a cell", _forward, None, batch, dtype, per_row, {}, [])
        ctx.signature, ctx.layouts = signature, [(each.shape, each.dtype) for each in results]
        if saves:  # What cannot be differentiated must be refused while the caller can fall back.
            precompile(_backward_spec(ctx, tensors, states, results, xs, first))
        buffers = _named(first=first, last=last), _over_time(x=xs, state=states, y=ys)
        launch(ctx.spec.with_buffers(*buffers)._replace(functions=[step]))
        ctx.save_for_backward(*tensors, *states)
        ctx.set_materialize_grads(False)
        ctx.active = functools.partial(_active_tensors, signature, steps)
        needed = {i for i, need in enumerate(ctx.needs_input_grad[2:]) if need}
        ctx.mark_non_differentiable(
            *(x for i, x in enumerate(results) if needed.isdisjoint(ctx.active(frozenset([i]))))
        )
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        needs, saved = ctx.needs_input_grad[2:], ctx.saved_tensors
        tensors, states = saved[: len(needs)], saved[len(needs) :]
        is_plain = all(each is None or _torch.is_plain(each) for each in cotangents)
        if torch.is_grad_enabled() or _torch.is_intercepted() or not is_plain:
            return None, None, *_eager_backward(ctx.signature, tensors, cotangents)
        xs, first, _ = ctx.signature.split(tensors)
        grad_xs = [x.new_empty(len(x) * n, *x.shape[1:]) for x, n in zip(xs, needs, strict=False)]
        grad_first = [each.new_empty(each.shape) for each in first]
        rest = iter(launch(_backward_spec(ctx, tensors, states, cotangents, grad_xs, grad_first)))
        found = *grad_xs, *grad_first, *(n and next(rest) for n in needs[len(xs) + len(first) :])
        # What the loss does not reach gets None: a zero would be NaN after an infinite slope.
        active = ctx.active(frozenset(i for i, each in enumerate(cotangents) if each is not None))
        return None, None, *(x if needs[i] and i in active else None for i, x in enumerate(found))


def _backward_spec(
    ctx: Any,
    tensors: _Tensors,
    states: _Tensors,
    cotangents: _Optionals,
    grad_xs: _Tensors,
    grad_first: _Tensors,
) -> KernelSpec:
    (xs, first, step), n_y = ctx.signature.split(tensors), len(cotangents) - len(states)
    filled = [
        xs[0].new_zeros((), dtype=dtype).expand(shape) if each is None else each
        for each, (shape, dtype) in zip(cotangents, ctx.layouts, strict=True)
    ]
    active = xs[0].new_tensor([[each is not None for each in cotangents]], dtype=torch.bool)
    spec: KernelSpec = ctx.spec.with_buffers(
        {"active": active} | _named(grad_last=filled[n_y:], grad_first=grad_first),
        _over_time(x=xs, state=states, grad_y=filled[:n_y], grad_x=grad_xs),
    )
    wanted = [ctx.needs_input_grad[2 + len(xs) + len(first) :]]
    return spec._replace(title="a cell's gradient", body=_backward, functions=[step], wanted=wanted)


def _eager_backward(signature: _ScanSignature, tensors: _Tensors, grads: _Optionals) -> _Optionals:
    """Repeat the loop under autograd, for the modes that the kernel lacks."""
    warnings.warn(
        "A compiled cell's backward pass runs as a Python loop for create_graph=True and for "
        "batched cotangents.",
        SlowPathWarning,
        stacklevel=1,
    )
    with torch.enable_grad():
        # One input may be computed from another. Only its direct use counts here.
        tensors = [each.view_as(each) for each in tensors]
        (xs, state, step), ys, n_y = signature.split(tensors), [], len(grads) - signature.n_state
        # Autograd sees to the unused results, but not to a restart at a step that has none.
        active = [xs[0].new_ones(xs[0].shape[1], dtype=torch.bool)] * len(grads)
        for x in zip(*(each.unbind() for each in xs), strict=True):
            results = Activity(step.graph, active, [*x, *state]).run(step.arguments, step.weights)
            ys.append(results[:n_y])
            state = results[n_y:]
        outputs = [*map(torch.stack, zip(*ys, strict=True)), *state]
    return optional_vjp(zip(outputs, grads, strict=True), tensors, torch.is_grad_enabled())
