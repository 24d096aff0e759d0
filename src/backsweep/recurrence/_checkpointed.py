"""Forward sweeps that keep one state every so many steps, and repeat the rest when differentiated.

All the segments are one autograd node. Torch's checkpoint would cost each segment a graph of its
own, which takes as long as a few hundred steps of a small layer.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.kernels import CELLS, Schedule, SweepInputs, Trajectory
from backsweep.kernels._interface import Kernels, SweepSpec
from backsweep.recurrence._autocast import without_autocast
from backsweep.recurrence._linearization import forward_gradients, primals_of, sum_present
from backsweep.recurrence._operators import FORWARD, SweepConfig, Tensors, check_batch_sizes
from backsweep.recurrence._rules import AdjointSweep, ForwardSweep
from backsweep.recurrence._shared_rules import swept_together, wanted_gradients

_WEIGHTS, _OPERANDS = 5, 7  # of a layer: its weights, and then `h_0` and `c_0`


class _Segment(NamedTuple):
    """A stretch of time, as a sweep of its own. Packed rows that have ended are no part of it."""

    config: SweepConfig
    schedule: Schedule
    first: int  # token
    tokens: int

    def of_tokens(self, tokens: Any) -> Any:
        return None if tokens is None else tokens.narrow(0, self.first, self.tokens)

    def of_rows(self, state: Tensors) -> list[Tensor | None]:
        rows = self.config.batch
        return [t if t is None or t.shape[0] == rows else t.narrow(0, 0, rows) for t in state]

    def updated(self, state: Tensors, new: Tensors, batch: int) -> Tensors:
        """Return `state`, where None is zeros, with `new` in the segment's rows."""
        if (rows := self.config.batch) == batch:
            return new

        def join(own: Tensor, old: Tensor | None) -> Tensor:
            if old is None:
                return torch.nn.functional.pad(own, (0, 0, 0, batch - rows))
            return torch.cat([own, old.narrow(0, rows, batch - rows)])

        return [None if own is None else join(own, o) for own, o in zip(new, state, strict=True)]


def _segments(config: SweepConfig, schedule: Schedule, tokens: int, every: int) -> list[_Segment]:
    """Return them in the order of the forward sweep."""
    live, reset, batch_sizes = schedule
    if batch_sizes is None:
        starts: Sequence[int] = range(0, tokens + 1, config.batch)
    else:
        starts = [0, *itertools.accumulate(batch_sizes.tolist())]
    segments, steps = [], len(starts) - 1
    for step in range(0, steps, every):
        first, last = starts[step], starts[min(step + every, steps)]
        if rows := starts[step + 1] - first:
            masks = (mask if mask is None else mask[first:last] for mask in (live, reset))
            sizes = None if batch_sizes is None else batch_sizes[step : step + every]
            own = config if rows == config.batch else dataclasses.replace(config, batch=rows)
            segments.append(_Segment(own, Schedule._make([*masks, sizes]), first, last - first))
    return segments[::-1] if config.reverse else segments


def _chunks(values: Sequence[Any], size: int) -> list[Any]:
    return [values[start : start + size] for start in range(0, len(values), size)]


class _CheckpointedSweeps(torch.autograd.Function):
    """Takes a config, `every`, a schedule, `x` and each layer's operands."""

    @staticmethod
    def forward(ctx: Any, config: SweepConfig, every: int, *tensors: Any) -> Tensors:
        schedule, x, layers = Schedule(*tensors[:3]), tensors[3], _chunks(tensors[4:], _OPERANDS)
        states, kept = [layer[_WEIGHTS:] for layer in layers], []
        output = x.new_empty(len(x), layers[-1][1].shape[1])
        kernels = config.kernels(x.device) if _torch.are_bare(tensors) else None
        for index, segment in enumerate(_segments(config, schedule, len(x), every)):
            y, place = segment.of_tokens(x), segment.of_tokens(output)
            for depth, layer in enumerate(layers):
                state = segment.of_rows(states[depth])
                if index:  # A view would hold on to all the rows.
                    is_whole = segment.config is config
                    kept += state if is_whole else [t if t is None else t.clone() for t in state]
                inputs = SweepInputs._make([y, *layer[:_WEIGHTS], *state])
                y = y.new_empty(place.shape) if depth + 1 < len(layers) else place
                state = _sweep_into(y, segment, inputs, kernels)
                states[depth] = segment.updated(states[depth], state, config.batch)
        ctx.config, ctx.every, ctx.count = config, every, len(tensors)
        ctx.present = [position for position, t in enumerate(tensors) if t is not None]
        ctx.save_for_backward(*tensors, *kept)
        ctx.set_materialize_grads(False)
        return output, *itertools.chain(*states)

    @staticmethod
    def backward(ctx: Any, of_output: Tensor | None, *of_states: Tensor | None) -> Any:
        saved, config = ctx.saved_tensors, ctx.config
        schedule, x, operands = Schedule(*saved[:3]), saved[3], saved[4 : ctx.count]
        layers = _chunks(operands, _OPERANDS)
        starts = [[layer[_WEIGHTS:] for layer in layers]]
        starts += _chunks(_chunks(saved[ctx.count :], 2), len(layers))
        wants_x, *wants = wanted_gradients(ctx, ctx.count)[3:]
        wanted = [
            SweepInputs._make([wants_x or depth > 0, *own[:_WEIGHTS], False, False])
            for depth, own in enumerate(_chunks(wants, _OPERANDS))
        ]
        # The kept states have no graph, so a pass that builds one starts from the first.
        every = max(len(x), ctx.every) if torch.is_grad_enabled() else ctx.every
        segments, cell = _segments(config, schedule, len(x), every), CELLS[config.cell]
        of_x, of_state = [], _chunks(of_states, 2)
        of_weights: list[Tensors] = [[None] * _WEIGHTS for _ in layers]
        with without_autocast(x.device):
            for members, segment in reversed(_spans(segments, schedule)):
                sweeps = _sweep_again(segment, x, layers, starts[members.start : members.stop])
                of_y = segment.of_tokens(of_output)
                for depth in reversed(range(len(layers))):
                    inputs, result = sweeps.pop()
                    own = segment.config.recording(bool(wanted[depth].weight_hr))
                    given = of_y, *segment.of_rows(of_state[depth]), None, None, None
                    primals = primals_of(inputs, result)
                    adjoint = AdjointSweep.run(own, segment.schedule, primals, given)
                    parts = inputs, result, adjoint, wanted[depth]
                    of_y, *new = forward_gradients(cell, *parts, config.backend)
                    of_weights[depth] = list(map(sum_present, of_weights[depth], new))
                    of_state[depth] = segment.updated(of_state[depth], adjoint[3:], config.batch)
                of_x.append(of_y)
        in_time: list[Any] = of_x if config.reverse else of_x[::-1]
        gradients = itertools.chain(*itertools.chain(*zip(of_weights, of_state, strict=True)))
        rest = (each if want else None for each, want in zip(gradients, wants, strict=True))
        return *[None] * 5, torch.cat(in_time) if wants_x else None, *rest


def _sweep_into(
    y: Tensor, segment: _Segment, inputs: SweepInputs, kernels: Kernels | None
) -> list[Tensor | None]:
    """Fill `y`, and return the last state. `kernels` spare each segment the operator's checks."""
    config, cell = segment.config, CELLS[segment.config.cell]
    if kernels is None:
        result: Any = FORWARD(config, (*segment.schedule, *inputs))
        y.copy_(result[0])
        return [result[1], result[2]]
    gates, outputs = inputs.weight_hh.shape
    h = y.new_empty((config.batch, outputs))
    c = y.new_empty((config.batch, gates // cell.gates)) if cell.carries else None
    out = Trajectory(y, h, c, None, None, None)
    kernels.forward(SweepSpec(cell, config.reverse, segment.schedule), inputs, out)
    return [h, c]


def _spans(segments: list[_Segment], schedule: Schedule) -> list[tuple[range, _Segment]]:
    """Return the segments that are swept again together, and the stretch that they make up."""
    together = swept_together(len(segments), segments[0].config.batch)
    if len(together) == len(segments) or schedule.batch_sizes is not None:
        return [(range(index, index + 1), each) for index, each in enumerate(segments)]
    spans = []
    for start, stop in together:
        first = min(segments[start].first, segments[stop - 1].first)
        tokens = segments[start].tokens * (stop - start)
        masks = (mask if mask is None else mask[first : first + tokens] for mask in schedule)
        span = _Segment(segments[0].config, Schedule._make(masks), first, tokens)
        spans.append((range(start, stop), span))
    return spans


def _sweep_again(
    span: _Segment, x: Tensor, layers: Sequence[Tensors], starts: Sequence[Sequence[Tensors]]
) -> list[tuple[SweepInputs, Trajectory]]:
    """`starts` holds each layer's state, for each segment of `span` in the order of the sweep."""
    config, y, sweeps, count = span.config.recording(), span.of_tokens(x), [], len(starts)
    for depth, layer in enumerate(layers):
        inputs = SweepInputs._make([y, *layer[:_WEIGHTS], *span.of_rows(starts[0][depth])])
        if count == 1:
            result = ForwardSweep.run(config, span.schedule, inputs)
        else:
            states = [each[depth] for each in (starts[::-1] if config.reverse else starts)]
            parts: Iterable[Any] = zip(*states, strict=True)
            h, c = (None if part[0] is None else torch.stack(part) for part in parts)
            masks = [mask if mask is None else mask.reshape(count, -1) for mask in span.schedule]
            grouped = inputs._replace(x=y.unflatten(0, (count, -1)), h_0=h, c_0=c)
            groups = ForwardSweep.run(config, masks, grouped)
            result = Trajectory._make(t if t is None else t.flatten(0, 1) for t in groups)
        sweeps.append((inputs, result))
        y = result.y
    return sweeps


def run_checkpointed_sweeps(
    config: SweepConfig, schedule: Schedule, x: Tensor, layers: Sequence[Tensors], every: int
) -> tuple[Tensor, list[Tensors]]:
    """Return the last layer's `y`, and each layer's `h_n` and `c_n`.

    Args:
        x: at least one token. No transform or tangent may apply to it or to the rest, and
            autocast must be off.
        layers: each reads the `y` of the one before, and is a `SweepInputs` less its `x`.
    """
    if schedule.batch_sizes is not None:
        check_batch_sizes(schedule.batch_sizes, config.batch, len(x))
    arguments = config, every, *schedule, x, *itertools.chain(*layers)
    with _torch.outside_func_transforms():
        y, *states = _torch.apply_untransformed(_CheckpointedSweeps, *arguments)
    return y, _chunks(states, 2)
