"""A step function, run over time as one kernel and one autograd node."""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._warnings import SlowPathWarning
from backsweep.compiler._launch import launch, precompile
from backsweep.compiler._spec import KernelSpec
from backsweep.compiler.autodiff._activity import Demand
from backsweep.compiler.autodiff._bound_function import BoundFunction
from backsweep.compiler.ir._builder import Buffer, KernelBuilder
from backsweep.compiler.ir._graph import RowGraph
from backsweep.compiler.tracing._trace import TracedFunction


def scan(step: TracedFunction, xs: Sequence[Tensor], state: Sequence[Tensor]) -> list[Tensor]:
    """Run `step(*x_t, *state) -> (*y_t, *state)` on `xs` [T, B, ...] from `state` [B, ...].

    Returns:
        Each `y`, [T, B, n], and each part of the last state, [B, n].
    """
    flat = [x.reshape(*x.shape[:2], -1) for x in xs] + [s.reshape(len(s), -1) for s in state]
    tensors = *flat, *step.tensors
    keeps = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return list(_Scan.apply(step, len(xs), len(state), keeps, *tensors))


def _numbered(name: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{name}{place}": each for place, each in enumerate(tensors)}


def _listed(name: str, buffers: Mapping[str, Buffer]) -> list[Buffer]:
    return [table for key, table in buffers.items() if key.rstrip("0123456789") == name]


def _over_time(**groups: Sequence[Tensor]) -> dict[str, Tensor]:
    named = (_numbered(name, tensors) for name, tensors in groups.items())
    return {name: tensor.transpose(0, 1) for group in named for name, tensor in group.items()}


def _forward(
    builder: KernelBuilder,
    _: None,
    buffers: Mapping[str, Buffer],
    functions: Sequence[BoundFunction],
) -> None:
    steps, ys = buffers["steps"].load(), _listed("y", buffers)
    time = builder.variable(torch.zeros_like(steps))
    state = builder.variable([table.load() for table in _listed("first", buffers)])

    def advance() -> None:
        t, before = time.get(), state.get()
        results = functions[0](*(table.load(t) for table in _listed("x", buffers)), *before)
        written = zip((*_listed("state", buffers), *ys), (*before, *results), strict=False)
        for table, value in written:
            table.store(value.detach(), t)
        state.set(list(results[len(ys) :]))
        time.set(t + 1)

    builder.while_any(lambda: time.get() < steps, advance)
    for table, value in zip(_listed("last", buffers), state.get(), strict=True):
        table.store(value)


def _backward(
    builder: KernelBuilder,
    _: None,
    buffers: Mapping[str, Buffer],
    functions: Sequence[BoundFunction],
) -> None:
    time, of_xs = builder.variable(buffers["steps"].load()), _listed("of_x", buffers)
    of_state = builder.variable([table.load() for table in _listed("of_last", buffers)])
    has_results, n_y = buffers["present"].load().unbind(1), len(_listed("of_y", buffers))
    has_ys, has_state = has_results[:n_y], builder.variable(list(has_results[n_y:]))

    def retreat() -> None:
        t = time.get() - 1
        inputs = [table.load(t) for name in ("x", "state") for table in _listed(name, buffers)]
        of_ys = [table.load(t) for table in _listed("of_y", buffers)]
        present = [*has_ys, *has_state.get()]
        gradients = functions[0].vjp(inputs, [*of_ys, *of_state.get()], present)
        has_state.set(functions[0].active_inputs(inputs, present)[len(of_xs) :])
        for table, gradient in zip(of_xs, gradients, strict=False):
            table.store(gradient, t)
        of_state.set(list(gradients[len(of_xs) :]))
        time.set(t)

    builder.while_any(lambda: time.get() > 0, retreat)
    for table, value in zip(_listed("of_first", buffers), of_state.get(), strict=True):
        table.store(value)


@functools.lru_cache(256)
def _reach(
    graph: RowGraph, n_x: int, n_state: int, n_arguments: int, steps: int, used: frozenset[int]
) -> set[int]:
    """Return the places of the tensors that get a gradient from the `used` results of a scan."""
    offsets = {"input": 0, "argument": n_x + n_state, "weight": n_x + n_state + n_arguments}
    sources = [{offsets[kind] + place for kind, place in each} for each in graph.sources]
    n_y, parts = len(sources) - n_state, set(range(n_x, n_x + n_state))
    found, reached = set[int](), set[int]()
    for _ in range(steps):
        reached = set().union(*(sources[place] for place in used))
        found |= reached
        before = {place for place in used if place < n_y} | {n_y + x - n_x for x in reached & parts}
        if before == used:
            break
        used = frozenset(before)
    return (found - parts) | (reached & parts)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: TracedFunction, n_x: int, n_state: int, keeps: bool, *given: Tensor
    ) -> Any:
        xs, first = given[:n_x], given[n_x : n_x + n_state]
        step = step.with_tensors(given[n_x + n_state :])
        steps, batch = xs[0].shape[:2]
        outputs = step.graph.outputs[: len(step.graph.outputs) - n_state]
        ys = [xs[0].new_empty(steps, batch, math.prod(y.shape), dtype=y.dtype) for y in outputs]
        states = [each.new_empty(steps * keeps, *each.shape) for each in first]
        last = [each.new_empty(each.shape) for each in first]
        is_single = any(each.dtype == torch.float32 for each in (*ys, *last))
        rows = {"steps": xs[0].new_full((1,), steps, dtype=torch.int64)}
        spec = KernelSpec(
            "a cell", _forward, None, batch, torch.float32 if is_single else torch.float64,
            rows | _numbered("first", first) | _numbered("last", last),
            _over_time(x=xs, state=states, y=ys), [step],
        )  # fmt: skip
        ctx.counts, ctx.graph, ctx.arguments = (n_x, n_state), step.graph, len(step.arguments)
        ctx.spec = spec._replace(per_row=rows, indexed={}, functions=[])
        ctx.layouts = [(each.shape, each.dtype) for each in (*ys, *last)]
        if keeps:  # What cannot be differentiated must be refused while the caller can fall back.
            precompile(_backward_spec(ctx, given, states, [*ys, *last], xs, first))
        launch(spec)
        ctx.save_for_backward(*given, *states)
        ctx.set_materialize_grads(False)
        ctx.reach = functools.partial(_reach, step.graph, n_x, n_state, ctx.arguments, steps)
        needed = {place for place, need in enumerate(ctx.needs_input_grad[4:]) if need}
        results = enumerate((*ys, *last))
        ctx.mark_non_differentiable(
            *(each for at, each in results if needed.isdisjoint(ctx.reach(frozenset([at]))))
        )
        return *ys, *last

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        count, saved = len(ctx.needs_input_grad) - 4, ctx.saved_tensors
        given, states = saved[:count], saved[count:]
        is_plain = all(each is None or _torch.is_plain(each) for each in cotangents)
        if torch.is_grad_enabled() or _torch.is_intercepted() or not is_plain:
            return None, None, None, None, *_through_torch(ctx, given, cotangents)
        return None, None, None, None, *_in_kernel(ctx, given, states, cotangents)


def _in_kernel(
    ctx: Any, given: Sequence[Tensor], states: Sequence[Tensor], cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """What the loss does not reach gets None: a zero would be NaN after an infinite slope."""
    (n_x, n_state), needs = ctx.counts, ctx.needs_input_grad[4:]
    reached = ctx.reach(frozenset(at for at, each in enumerate(cotangents) if each is not None))
    xs, first = given[:n_x], given[n_x : n_x + n_state]
    of_xs = [x.new_empty(len(x) * n, *x.shape[1:]) for x, n in zip(xs, needs, strict=False)]
    of_first = [each.new_empty(each.shape) for each in first]
    captured = iter(launch(_backward_spec(ctx, given, states, cotangents, of_xs, of_first)))
    found = *of_xs, *of_first, *(n and next(captured) for n in needs[n_x + n_state :])
    return [each if needs[at] and at in reached else None for at, each in enumerate(found)]


def _step_of(ctx: Any, given: Sequence[Tensor]) -> TracedFunction:
    captured = given[sum(ctx.counts) :]
    return TracedFunction(ctx.graph, captured[: ctx.arguments], captured[ctx.arguments :])


def _backward_spec(
    ctx: Any,
    given: Sequence[Tensor],
    states: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    of_xs: Sequence[Tensor],
    of_first: Sequence[Tensor],
) -> KernelSpec:
    (n_x, n_state), spec = ctx.counts, ctx.spec
    n_y = len(cotangents) - n_state
    filled = [
        given[0].new_zeros((), dtype=dtype).expand(shape) if each is None else each
        for each, (shape, dtype) in zip(cotangents, ctx.layouts, strict=True)
    ]
    of_ys, of_last = filled[:n_y], filled[n_y:]
    present = [each is not None for each in cotangents]
    rows = {"present": given[0].new_tensor([present], dtype=torch.bool)}
    return spec._replace(  # type: ignore[no-any-return]
        title="a cell's gradient",
        body=_backward,
        per_row=spec.per_row
        | rows
        | _numbered("of_last", of_last)
        | _numbered("of_first", of_first),
        indexed=_over_time(x=given[:n_x], state=states, of_y=of_ys, of_x=of_xs),
        functions=[_step_of(ctx, given)],
        wanted=[ctx.needs_input_grad[4 + n_x + n_state :]],
    )


def _through_torch(
    ctx: Any, given: Sequence[Tensor], cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Repeat the loop under autograd, for the modes that the kernel lacks."""
    warnings.warn(
        "A compiled cell's backward pass runs as a Python loop for create_graph=True and for "
        "batched cotangents.",
        SlowPathWarning,
        stacklevel=1,
    )
    (n_x, n_state), needs, keeps = ctx.counts, ctx.needs_input_grad[4:], torch.is_grad_enabled()
    with torch.enable_grad():
        # One input may be computed from another. Only its direct use counts here.
        given = [each.view_as(each) for each in given]
        step, state, steps = _step_of(ctx, given), given[n_x : n_x + n_state], []
        # Autograd sees to the unused results, but not to a restart at a step that has none.
        present = [given[0].new_ones(given[0].shape[1], dtype=torch.bool)] * len(cotangents)
        for x in zip(*(each.unbind() for each in given[:n_x]), strict=True):
            results = step(*x, *state, gates=Demand(step.graph, present, [*x, *state]))
            steps.append(results[: len(results) - n_state])
            state = results[len(results) - n_state :]
        outputs = [*map(torch.stack, zip(*steps, strict=True)), *state]
    pairs = zip(outputs, cotangents, strict=True)
    used = [(output, each) for output, each in pairs if output.requires_grad and each is not None]
    if not used:
        return [None] * len(needs)
    found = iter(
        torch.autograd.grad(
            [output for output, _ in used],
            [each for each, need in zip(given, needs, strict=True) if need],
            [cotangent for _, cotangent in used],
            create_graph=keeps,
            allow_unused=True,
        )
    )
    return [next(found) if need else None for need in needs]
