"""The interpolating adjoint as a kernel: each row solves `λ' = -λ ∂f/∂u` with steps of its own.

Each forward step is taken again for its dense output, and no backward step leaves it. A rejected
step must add to no gradient, so the stages are differentiated twice: for `λ` and for the error of
`∫ λ ∂f/∂p` along one direction, and then for that integral itself.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.compiler import BoundFunction, Buffer, KernelBuilder, leaf, masked_index, vjp
from backsweep.ode._adjoints._continuous import MORE_STEPS, REGROWTH
from backsweep.ode._adjoints._continuous_step import adjoint_tolerances, error_ratio
from backsweep.ode._adjoints._replay import Replayed
from backsweep.ode._autodiff._implicit_function import straight_through
from backsweep.ode._compiled.bodies._backward import BackwardSweep, Cotangents
from backsweep.ode._compiled.bodies._problem import direction_in, field_inputs
from backsweep.ode._compiled.bodies._taped_step import Reached, ReplaySettings, TapedStep
from backsweep.ode._indexing import select
from backsweep.ode._problem._time_span import FOREVER
from backsweep.ode._problem._tolerance import smallest_step
from backsweep.ode._solvers._dense_output import DenseOutput
from backsweep.ode._solvers._interface import AdjointMethod, Interval
from backsweep.ode._solvers._jacobians import Jacobian
from backsweep.ode._stepping._step_size_control import next_step


def interpolating_kernel(
    builder: KernelBuilder,
    settings: ReplaySettings,
    buffers: Mapping[str, Buffer],
    functions: Sequence[BoundFunction],
) -> None:
    (sweep := _InterpolatingSweep(builder, settings, buffers, functions)).run()
    buffers["failed_at"].store(sweep.control.get().failed_at)


class _Control(NamedTuple):
    h: Tensor
    reach: Tensor  # the step that the cheap method could take
    integral: Tensor  # of the integrand's size
    tries: Tensor
    failed_at: Tensor  # NaN, unless the row has given up


class _InterpolatingSweep(BackwardSweep):
    def run(self) -> None:
        zero = self.builder.full(0, torch.float64)
        longest = zero + FOREVER
        self.control = self.builder.variable(
            _Control(longest, longest, zero, zero, zero + torch.nan)
        )
        self.pull_back = self.functions[0].make_vjp(direction_in(self.buffers, 0))
        super().run()

    def through_step(
        self, step: TapedStep, t: Tensor, u: Tensor, stop: Tensor, after: Cotangents
    ) -> Sequence[Tensor]:
        entry, method = step.entry, self.problem.method
        dense = step.frozen_dense()

        def event(own: Reached, values: Mapping[int, Tensor]) -> Replayed:
            """The path is frozen, but for a shift by `own.dense.u`."""
            shifted, delay = dense._replace(u=own.dense.u), own.start - entry.t
            return step.event(
                own, values, lambda x: (own.start + x, shifted.at_one(method, x + delay))
            )

        source = torch.where(entry.to_stop != 0, stop, torch.where(entry.t_step == entry.t, t, 0))
        t_to, shifted = straight_through(entry.t_step, source), dense._replace(u=u)
        reached = Reached(t, t_to, shifted.at_one(method, t_to - entry.t), shifted)
        found = self.through_event(step, reached, event, after)
        pairs = zip((*reached[:3], u), (*found[:3], found.dense.u), strict=True)
        of_t, adjoint, of_stop = vjp(pairs, [t, u, stop])
        adjoint = self._along(step, dense, adjoint)
        return of_t - (adjoint.double() * dense.slopes[:, 0].double()).sum(1), adjoint, of_stop

    def _along(self, step: TapedStep, dense: DenseOutput, adjoint: Tensor) -> Tensor:
        """Go back from the step's end to its start, stopping at each save."""
        builder, buffers, entry = self.builder, self.buffers, step.entry
        point, saved = (
            builder.variable((entry.t_end, adjoint)),
            builder.variable(entry.saved_after.long()),
        )
        methods = self.problem.method.adjoint_methods()

        def goes_on() -> Tensor:
            has_more = (point.get()[0] > entry.t) | (saved.get() > entry.saved)
            return step.is_active & has_more & self.control.get().failed_at.isnan()

        def go_back() -> None:
            rows, (t, adjoint) = goes_on(), point.get()
            slot = masked_index(rows & (saved.get() > entry.saved), saved.get() - 1)
            time = leaf(buffers["saves"].load(slot))
            target = torch.where(slot >= 0, torch.detach(time).maximum(entry.t).minimum(t), entry.t)
            # A row without a cotangent, such as one that failed, has nothing to integrate.
            moves = rows & (t > target) & (adjoint != 0).any(1)
            point.set((torch.where(moves, t, target), adjoint))

            def attempt(method: AdjointMethod) -> None:
                equation = _AdjointEquation(self, step, dense, method)
                point.set(equation.attempt(*point.get(), target, moves, method is not methods[0]))

            def with_either() -> None:
                control = self.control.get()
                is_far = moves & (t - target > torch.minimum(control.reach, control.h))
                builder.if_any(is_far, lambda: attempt(methods[0]), lambda: attempt(methods[-1]))

            builder.if_any(moves, with_either if methods[1:] else lambda: attempt(methods[0]))
            t, adjoint = point.get()
            cotangent = buffers["of_ys"].load(slot := masked_index(t <= target, slot))
            [of_time] = vjp([(step.save(dense, slot, time), cotangent)], [time])
            buffers["of_saves"].store(of_time, slot)
            point.set((t, adjoint + cotangent))
            saved.add(-(slot >= 0).long())

        builder.while_any(goes_on, go_back)
        return point.get()[1]


class _AdjointEquation:
    h: Tensor

    def __init__(
        self, sweep: _InterpolatingSweep, step: TapedStep, dense: DenseOutput, method: AdjointMethod
    ) -> None:
        self._sweep, self._step, self._dense, self._method = sweep, step, dense, method
        self._cotangents, self._integrands = list[Tensor](), list[Tensor]()

    def vjp(self, stage: int, adjoint: Tensor) -> Tensor:
        problem = self._step.problem
        assert problem.clock.direction is not None
        cotangent = adjoint * self.h * problem.clock.direction.to(adjoint.dtype).unsqueeze(1)
        change, integrand = self._sweep.pull_back(
            cotangent, *field_inputs(problem, *self._points[stage])
        )
        self._cotangents.append(cotangent)
        self._integrands.append(integrand[:, 0].double())
        return change

    def jacobian(self, stage: int) -> Jacobian:
        return self._step.problem.vector_field().jacobian(*self._points[stage])

    def attempt(
        self, t: Tensor, adjoint: Tensor, target: Tensor, moves: Tensor, is_cheap: bool
    ) -> tuple[Tensor, Tensor]:
        """Try a step towards `target` in the rows that move. Return their new time and `λ`."""
        problem, entry, method = self._step.problem, self._step.entry, self._method
        control = self._sweep.control.get()
        t_to = torch.where(t - target < 1.01 * control.h, target, t - control.h)
        times = Interval(t_to - t, t, t_to).at(method.nodes)
        states = self._dense.along(problem.method, times.T - entry.t.unsqueeze(1))
        read = times.minimum(entry.t_last).maximum(entry.t_first)  # The field may jump at an end.
        self._points = list(zip(read, states, strict=True))
        self.h = (t - t_to).to(adjoint.dtype).unsqueeze(1)
        end, error, *_ = method.adjoint_step(self, adjoint)

        rtol, atol = adjoint_tolerances(
            *(each.amin(1, keepdim=True) for each in problem.tolerance[:2])
        )
        ratio, peak = error_ratio(adjoint, end, error, rtol, atol)
        growth, missed = (
            sum(x * weight for x, weight in zip(self._integrands, row, strict=True) if weight).abs()  # type: ignore[union-attr]
            for row in method.quadrature
        )
        allowed = rtol[:, 0] * (control.integral + growth) + (atol * peak)[:, 0]
        ratio = torch.maximum(ratio.double(), (missed / allowed).nan_to_num(0, 0))
        is_kept = moves & (ratio <= 1)
        for point, cotangent, weight in zip(
            self._points, self._cotangents, method.quadrature[0], strict=True
        ):
            if weight:
                share = select(is_kept, weight * cotangent, 0.0)
                self._sweep.functions[0].vjp(field_inputs(problem, *point), [share])

        h = next_step(method.order, ratio, t - t_to, control.reach if is_cheap else control.h)
        h, reach = (control.h, h) if is_cheap else (h, torch.minimum(REGROWTH * control.reach, h))
        most_tries = MORE_STEPS * (problem.max_steps + problem.saves.size)  # type: ignore[attr-defined]
        has_failed = (h < smallest_step(t)) | (control.tries > most_tries)
        integral = control.integral + torch.where(is_kept, growth, 0).nan_to_num(0, 0)
        new = _Control(h, reach, integral, control.tries + 1, torch.where(has_failed, t, torch.nan))
        self._sweep.control.set(
            _Control(*(torch.where(moves, *x) for x in zip(new, control, strict=True)))
        )
        return torch.where(is_kept, t_to, t), select(is_kept, end, adjoint)
