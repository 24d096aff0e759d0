"""Derivative and batching rules for the three sweeps.

The set is closed: each rule is another sweep plus terms in plain torch, which gives every order.

    sweep       jvp         backward
    forward     tangent     adjoint
    tangent     tangent     adjoint
    adjoint     adjoint     tangent

A sweep records what its rules need only when they are likely to run. A rule that finds the record
missing runs the sweep again, so a wrong guess costs time and never a value.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.kernels import CELLS, Schedule
from backsweep.recurrence import _linearization as terms
from backsweep.recurrence import _operators
from backsweep.recurrence._linearization import primals_of
from backsweep.recurrence._operators import SweepConfig, Tensors
from backsweep.recurrence._shared_rules import fold_into_groups, saved_for_rule, wanted_gradients

_NO_GRADIENTS = (None,) * (1 + len(Schedule._fields))  # for the config and the schedule


class _SweepFunction(torch.autograd.Function):
    """What the sweeps share. Their arguments are a config and then the operator's tensors."""

    operator: ClassVar[_operators.Operator]
    saved_results: ClassVar[tuple[str, ...]]

    @classmethod
    def run(cls, config: SweepConfig, *parts: Tensors) -> Any:
        """Return the sweep's result, given the parts of its input."""
        tensors = list(itertools.chain(*parts))
        sweep = functools.partial(cls._enter, config)
        fold = functools.partial(fold_into_groups, cls.operator.ranks)
        return cls.operator.result._make(_torch.without_legacy_vmap(sweep, tensors, fold))

    @classmethod
    def _enter(cls, config: SweepConfig, tensors: Tensors) -> Tensors:
        dual, transformed = _torch.in_dual_level(), _torch.in_func_transform()
        needs_grad = (t is not None and t.requires_grad for t in tensors)
        builds_graph = torch.is_grad_enabled() and any(needs_grad)
        if not (dual or transformed or builds_graph):
            return cls.operator(config, tensors)
        # torch.func builds a graph of every backward pass, and seldom uses it.
        if dual or (builds_graph and not (transformed and cls.operator is _operators.ADJOINT)):
            config = config.recording()
        if transformed:
            return cls.apply(config, *tensors)  # type: ignore[no-any-return]
        return _torch.apply_untransformed(cls, config, *tensors)  # type: ignore[no-any-return]

    @classmethod
    def forward(cls, *arguments: Any) -> Tensors:
        return cls.operator(arguments[0], arguments[1:])

    @classmethod
    def setup_context(cls, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        config, *tensors = inputs
        ctx.config, ctx.cell = config.recording(False), CELLS[config.cell]
        ctx.present = [position for position, t in enumerate(tensors) if t is not None]
        ctx.shapes = [None if result is None else result.shape for result in output]
        results = zip(cls.operator.result._fields, output, strict=True)
        tensors += (result if name in cls.saved_results else None for name, result in results)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @classmethod
    def vmap(
        cls, info: Any, dims: Sequence[int | None], config: SweepConfig, *tensors: Tensor
    ) -> Any:
        sweep = functools.partial(cls.run, config)
        results = tuple(
            fold_into_groups(cls.operator.ranks, sweep, tensors, dims[1:], info.batch_size)
        )
        return results, tuple(None if result is None else 0 for result in results)

    @classmethod
    @contextlib.contextmanager
    def _saved(cls, ctx: Any, for_jvp: bool = False) -> Iterator[list[Any]]:
        """Yield the parts of the call and its recorded result, in the state that a rule needs."""
        with saved_for_rule(ctx, for_jvp) as tensors:
            *parts, result = cls.operator.split(tensors)
            if getattr(result, cls.saved_results[0]) is None:
                result = cls.run(ctx.config.recording(), *parts)
            yield [*parts, result]

    @classmethod
    def _wanted(cls, ctx: Any) -> list[Any]:
        """Return the parts after the schedule, holding whether each gradient will be used."""
        return cls.operator.split(wanted_gradients(ctx, len(cls.operator.ranks)))[1:]


def _like_results(ctx: Any, tangents: Tensors) -> Tensors:
    return tuple(
        None if shape is None or tangent is None else tangent.expand(shape)
        for tangent, shape in zip(tangents, ctx.shapes, strict=True)
    )


def _only(wanted: Sequence[bool], gradients: Tensors) -> Tensors:
    return [gradient if want else None for want, gradient in zip(wanted, gradients, strict=True)]


class ForwardSweep(_SweepFunction):
    operator = _operators.FORWARD
    saved_results = ("z", "h", "c")  # not `y`, which the caller may change in place

    @classmethod
    def backward(cls, ctx: Any, *cotangents: Tensor | None) -> Any:
        (wanted,) = cls._wanted(ctx)
        if stand_in := getattr(ctx, "stand_in", None):  # see SweepNode
            return *_NO_GRADIENTS, *stand_in(cotangents, wanted)
        with cls._saved(ctx) as (schedule, inputs, result):
            config = ctx.config.recording(bool(wanted.weight_hr))
            adjoint = AdjointSweep.run(config, schedule, primals_of(inputs, result), cotangents)
            parts = inputs, result, adjoint, wanted
            gradients = terms.forward_gradients(ctx.cell, *parts, config.backend)
        return *_NO_GRADIENTS, *gradients

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Tensor | None) -> Any:
        _, d_given = cls.operator.split(tangents[1:])
        with cls._saved(ctx, for_jvp=True) as (schedule, inputs, result):
            given = terms.forward_jvp_inputs(ctx.cell, inputs, result, d_given)
            primals = primals_of(inputs, result)
            return _like_results(ctx, TangentSweep.run(ctx.config, schedule, primals, given))


class TangentSweep(_SweepFunction):
    operator = _operators.TANGENT
    saved_results = ("z", "h", "c")

    @classmethod
    def backward(cls, ctx: Any, *cotangents: Tensor | None) -> Any:
        of_primals, of_tangents = cls._wanted(ctx)
        with cls._saved(ctx) as (schedule, primals, _, tangent):
            adjoint = AdjointSweep.run(ctx.config.recording(), schedule, primals, cotangents)
            gradients = terms.primal_gradients(ctx.cell, primals, tangent, adjoint, of_primals)
        return *_NO_GRADIENTS, *gradients, *_only(of_tangents, adjoint)

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Tensor | None) -> Any:
        _, d_primals, d_given = cls.operator.split(tangents[1:])
        with cls._saved(ctx, for_jvp=True) as (schedule, primals, _, tangent):
            given = terms.tangent_jvp_inputs(ctx.cell, primals, tangent, d_primals, d_given)
            return _like_results(ctx, TangentSweep.run(ctx.config, schedule, primals, given))


class AdjointSweep(_SweepFunction):
    operator = _operators.ADJOINT
    saved_results = ("y", "z", "c_out")

    @classmethod
    def backward(cls, ctx: Any, *tangents: Tensor | None) -> Any:
        of_primals, of_cotangents = cls._wanted(ctx)
        with cls._saved(ctx) as (schedule, primals, _, adjoint):
            tangent = TangentSweep.run(ctx.config, schedule, primals, tangents)
            gradients = terms.primal_gradients(ctx.cell, primals, tangent, adjoint, of_primals)
        return *_NO_GRADIENTS, *gradients, *_only(of_cotangents, tangent)

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Tensor | None) -> Any:
        _, d_primals, d_given = cls.operator.split(tangents[1:])
        with cls._saved(ctx, for_jvp=True) as (schedule, primals, _, adjoint):
            given = terms.adjoint_jvp_inputs(ctx.cell, primals, adjoint, d_primals, d_given)
            return _like_results(ctx, cls.run(ctx.config.recording(), schedule, primals, given))
