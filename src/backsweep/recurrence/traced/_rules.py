"""Derivative and batching rules for a scan.

A scan's adjoint and tangent are scans again, so this one autograd node has every order, in any mix
of forward and reverse. As a built-in sweep does, it saves what its rules need only when they are
likely to run, and a rule that finds that missing runs it again.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from backsweep import _torch, compiler
from backsweep.compiler import BackwardWatch, LinearScan, Scan
from backsweep.kernels import send
from backsweep.recurrence._linearization import sum_present
from backsweep.recurrence._operators import Tensors
from backsweep.recurrence._shared_rules import fold_into_groups, saved_for_rule, wanted_gradients
from backsweep.recurrence.traced._weights import gradient_terms

_T = TypeVar("_T")


@dataclass(frozen=True)
class ScanConfig:
    scan: Scan
    is_derivative: bool = False  # so that it is too late to fall back to the cell's own loop
    saves: bool = False
    watch: BackwardWatch | None = None

    @property
    def as_run(self) -> Scan:
        return compiler.saving(self.scan).scan if self.saves else self.scan

    @property
    def saved(self) -> range:
        """The places of what is saved, among the results of a scan that saves."""
        return compiler.saving(self.scan).saved

    def check(self, cotangents: Tensors) -> None:
        """Raise if a custom function's gradient would not be the loop's."""
        if self.watch:  # Only a derivative reads what is saved, so only a second one reaches it.
            self.watch.check(self.saves and any(cotangents[i] is not None for i in self.saved))

    def with_gaps(self, results: Sequence[_T]) -> list[_T | None]:
        """Lay out `results`, or their cotangents, as those of a scan that saves."""
        gap = [None] * (0 if self.saves else len(self.saved))
        return [*results[: self.scan.n_y], *gap, *results[self.scan.n_y :]]


def sweep_scan(
    scan: Scan,
    tensors: Sequence[Tensor],
    is_derivative: bool = False,
    watch: BackwardWatch | None = None,
) -> list[Tensor]:
    """Return the results of `scan`, differentiable in every way.

    Raises:
        compiler.Unsupported: if it has no kernel, unless `is_derivative`.
    """
    saves = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    # torch.func builds a graph of every backward pass, and seldom uses it.
    saves = _torch.in_dual_level() or (saves and not (is_derivative and _torch.in_func_transform()))
    results = _run(config := ScanConfig(scan, is_derivative, saves, watch), tensors)
    return [*results[: scan.n_y], *results[config.as_run.n_y :]]


def with_saved(config: ScanConfig, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run a scan again for a derivative, and return its results with what it saves."""
    return _run(replace(config, is_derivative=True, saves=True), inputs)


def _run(config: ScanConfig, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    def enter(tensors: Sequence[Tensor]) -> Any:
        if _torch.in_func_transform():
            return ScanSweep.apply(config, *tensors)
        builds_graph = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if builds_graph or _torch.in_dual_level():
            return _torch.apply_untransformed(ScanSweep, config, *tensors)
        return ScanSweep.forward(config, *map(_torch.untransformed, tensors))

    fold = functools.partial(fold_into_groups, config.scan.ranks)
    return _torch.without_legacy_vmap(enter, tensors, fold)


def _sweep_linear(linear: LinearScan, pool: Tensors) -> list[Tensor]:
    """Run an adjoint or a tangent. A part of its state that `pool` lacks starts as zero."""
    scan, tensors = linear.scan, [pool[place] for place in linear.inputs]
    state = slice(scan.n_x, scan.n_x + scan.n_state - linear.has_flags)
    device = tensors[0].device  # type: ignore[union-attr]
    flags = [part is not None for part in tensors[state]]
    tensors[state] = [
        torch.zeros(1, like.elements.size, dtype=like.dtype, device=device)
        if part is None
        else part
        for part, like in zip(tensors[state], scan.graph.outputs[scan.n_y :], strict=False)
    ]
    if linear.has_flags:
        tensors.insert(state.stop, send(np.array([flags]), device))
    return sweep_scan(scan, tensors, is_derivative=True)  # type: ignore[arg-type]


class Adjoint(NamedTuple):
    """An adjoint sweep that has run.

    Attributes:
        pool: what `linear` was given, and then its results.
        active: the inputs of the primal that it has gradients for.
    """

    linear: LinearScan
    pool: Tensors
    active: frozenset[int]

    @classmethod
    def of(
        cls, scan: Scan, primals: Tensors, cotangents: Tensors, wanted: Collection[int]
    ) -> "Adjoint | None":
        """`primals` are the inputs and the results of the scan that saves."""
        saving, given = compiler.saving(scan), _places_in(cotangents)
        steps = primals[0].shape[-3]  # type: ignore[union-attr]
        # What the loss does not reach gets None: a zero would be NaN after an infinite slope.
        if not (active := compiler.reached(saving.scan, steps, given).intersection(wanted)):
            return None
        linear, pool = compiler.adjoint_of(saving, given, active), [*primals, *cotangents]
        return cls(linear, [*pool, *_sweep_linear(linear, pool)], active)

    def result(self, position: int) -> Tensor | None:
        """Return the gradient of an input other than a weight. An argument has one for each row."""
        place, first = self.linear.results.get(position), -len(self.linear.scan.graph.outputs)
        return None if place is None or position not in self.active else self.pool[first + place]

    def gradients(self, wanted: Sequence[bool]) -> list[Tensor | None]:
        found: list[Tensor | None] = []
        for position, want in enumerate(wanted):
            gradient = self.result(position) if want else None
            # Equal gradients are one result, but two `.grad` tensors must not share memory.
            is_repeat = gradient is not None and any(gradient is each for each in found)
            found.append(gradient.clone() if is_repeat else gradient)  # type: ignore[union-attr]
        terms = [each for each in self.linear.factors if wanted[each.weight]]
        for weight, term in gradient_terms(terms, self.pool):
            found[weight] = sum_present(found[weight], term)
        return found


def _places_in(tensors: Tensors) -> frozenset[int]:
    return frozenset(place for place, each in enumerate(tensors) if each is not None)


def mark_constant_results(ctx: Any, scan: Scan, steps: int, results: Sequence[Tensor]) -> None:
    """A result requires a gradient only if it would in the cell's own loop."""
    needs = ctx.needs_input_grad[1:]
    varied = frozenset(i for i, need in enumerate(needs) if need or _torch.in_dual_level())
    ctx.constant = _constant_results(scan, steps, varied)
    ctx.mark_non_differentiable(*(results[i] for i in ctx.constant))


@functools.lru_cache(1024)
def _constant_results(scan: Scan, steps: int, varied: frozenset[int]) -> list[int]:
    sources = (compiler.reached(scan, steps, frozenset([i])) for i in range(len(scan.sources)))
    return [i for i, each in enumerate(sources) if varied.isdisjoint(each)]


def primals_in(config: ScanConfig, saved: Tensors) -> list[Tensor | None]:
    """Return the inputs and results for a derivative, given what a node has saved."""
    inputs: Any = saved[: len(config.scan.ranks)]
    if config.saved and not config.saves:
        return [*inputs, *with_saved(config, inputs)]
    results = [None] * len(config.scan.graph.outputs)
    return [
        *inputs,
        *results[: config.scan.n_y],
        *saved[len(inputs) :],
        *results[config.scan.n_y :],
    ]


class ScanSweep(torch.autograd.Function):
    @staticmethod
    def forward(config: ScanConfig, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(compiler.run_scan(config.as_run, tensors, config.is_derivative))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        config, *tensors = inputs
        ctx.config, ctx.present = config, range(len(tensors))
        ctx.layouts = [(result.shape, result.dtype) for result in output]
        mark_constant_results(ctx, config.as_run, tensors[0].shape[-3], output)
        tensors += output[config.scan.n_y : config.as_run.n_y]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        config, wanted = ctx.config, wanted_gradients(ctx, len(ctx.present))
        if stand_in := getattr(ctx, "stand_in", None):  # see ScanNode
            return None, *stand_in(cotangents, wanted)
        config.check(cotangents)
        with saved_for_rule(ctx) as saved:
            places = [position for position, want in enumerate(wanted) if want]
            primals, given = primals_in(config, saved), config.with_gaps(cotangents)
            adjoint = Adjoint.of(config.scan, primals, given, places)
            return None, *(adjoint.gradients(wanted) if adjoint else [None] * len(wanted))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        config = ctx.config
        with saved_for_rule(ctx, for_jvp=True) as saved:
            linear = compiler.tangent_of(compiler.saving(config.scan), _places_in(tangents))
            results = _sweep_linear(linear, [*primals_in(config, saved), *tangents])
            places = config.with_gaps(range(len(ctx.layouts)))
            found = {places[i]: results[place] for i, place in linear.results.items()}

            def tangent(i: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
                is_found = i in found
                return (
                    found[i].expand(shape)
                    if is_found
                    else torch.zeros(shape, dtype=dtype, device=results[0].device)
                )

            return tuple(
                None if i in ctx.constant else tangent(i, *layout)
                for i, layout in enumerate(ctx.layouts)
            )

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], config: ScanConfig, *tensors: Tensor) -> Any:
        sweep = functools.partial(_run, config)
        results = tuple(
            fold_into_groups(config.scan.ranks, sweep, tensors, dims[1:], info.batch_size)
        )
        return results, (0,) * len(results)
