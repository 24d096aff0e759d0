"""The discrete adjoint's loop as a kernel: each row goes back over its own tape of steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from backsweep._torch import tree_leaves, tree_map, tree_unflatten
from backsweep.compiler import BoundFunction, Buffer, KernelBuilder, leaf, masked_index, vjp
from backsweep.ode._adjoints._replay import Replayed
from backsweep.ode._compiled.bodies._problem import from_buffers
from backsweep.ode._compiled.bodies._taped_step import Reached, ReplaySettings, TapedStep
from backsweep.ode._indexing import select
from backsweep.ode._solvers._dense_output import DenseOutput

Cotangents: TypeAlias = tuple[Tensor, Tensor]  # of a time and a state
_Event: TypeAlias = Callable[[Reached, Mapping[int, Tensor]], Replayed]


def backward_kernel(
    builder: KernelBuilder,
    settings: ReplaySettings,
    buffers: Mapping[str, Buffer],
    functions: Sequence[BoundFunction],
) -> None:
    BackwardSweep(builder, settings, buffers, functions).run()


class BackwardSweep:
    def __init__(
        self,
        builder: KernelBuilder,
        settings: ReplaySettings,
        buffers: Mapping[str, Buffer],
        functions: Sequence[BoundFunction],
    ) -> None:
        self.builder, self.buffers, self.functions = builder, buffers, functions
        self.settings = settings
        self.problem = from_buffers(builder, settings.solve, buffers, functions)

    def run(self) -> None:
        builder, buffers = self.builder, self.buffers
        count = buffers["taped"].load()
        left = builder.variable(count)
        cotangents = builder.variable((buffers["of_t"].load(), buffers["of_u"].load()))

        def step_back() -> None:
            step, after = self._step(index := left.get() - 1), cotangents.get()
            t, u, stop = map(leaf, (buffers["starts"].load(index), step.state, step.stop_time))
            of_t, of_u, of_stop = self.through_step(step, t, u, stop, after)
            if self.settings.has_times:
                buffers["of_at"].store(of_stop, step.stop_slot, add=True)
            is_active = step.is_active
            cotangents.set((select(is_active, of_t, after[0]), select(is_active, of_u, after[1])))
            left.set(index)

        builder.while_any(lambda: left.get() > 0, step_back)
        of_t, of_u = cotangents.get()
        if self.problem.has_constraints:
            first = self._step(masked_index((count > 0) & buffers["is_first"].load(), 0 * count))
            t0, u0 = leaf(self.problem.clock.start[:, 0]), leaf(buffers["u0"].load())
            more, of_u = vjp([(first.consistent_start(t0, u0), of_u)], [t0, u0])
            of_t = of_t + more
        if self.settings.has_times:  # Otherwise all that leads to it is dead code.
            buffers["of_start"].store(of_t)
        buffers["of_u0"].store(of_u)

    def _step(self, index: Tensor) -> TapedStep:
        for function in self.functions:
            function.mask.set(index >= 0)
        return TapedStep(self.problem, self.settings, self.buffers, index)

    def through_step(
        self, step: TapedStep, t: Tensor, u: Tensor, stop: Tensor, after: Cotangents
    ) -> Sequence[Tensor]:
        """Return the cotangents of the leaves `t`, `u` and `stop`."""
        # The event and the saves are differentiated apart, since a step may have none, or many.
        of_reached = self.through_event(step, reached := step.take(t, u, stop), step.event, after)
        of_reached = of_reached._replace(
            dense=self._through_saves(step, reached.dense, of_reached.dense)
        )
        return vjp(zip(tree_leaves(reached), tree_leaves(of_reached), strict=True), [t, u, stop])

    def through_event(
        self, step: TapedStep, reached: Reached, event: _Event, after: Cotangents
    ) -> Reached:
        """Return the cotangents of `reached`, from those of the time and state after any event."""
        buffers, zeros = self.buffers, tree_map(torch.zeros_like, reached)
        of_reached = self.builder.variable(zeros._replace(t=after[0], u=after[1]))

        def pull_back() -> None:
            leaves, values = tree_leaves(own := tree_map(leaf, reached)), step.values()
            logged = [buffers[f"of_{name}"].load(slot) for name, slot in step.log_slots.items()]
            found = vjp(event(own, values).pairs(*after, logged), [*leaves, *values.values()])
            for each, gradient in zip(values, found[len(leaves) :], strict=True):
                if gradient.is_floating_point():
                    rows = step.is_active & (step.entry.priority == each)
                    slot = masked_index(rows, step.entry.slot.long())
                    buffers[f"of_values{each}"].store(gradient, slot, add=True)
            of_reached.set(tree_unflatten(reached, found[: len(leaves)]))

        if step.callbacks:
            self.builder.if_any(step.has_event, pull_back)
        return of_reached.get()  # type: ignore[no-any-return]

    def _through_saves(
        self, step: TapedStep, dense: DenseOutput, of_dense: DenseOutput
    ) -> DenseOutput:
        """Return `of_dense`, plus what the step's saves add to it."""
        builder, buffers, stop = self.builder, self.buffers, step.entry.saved_after
        next_slot, total = builder.variable(step.entry.saved.long()), builder.variable(of_dense)

        def save() -> None:
            slot = masked_index(next_slot.get() < stop, next_slot.get())
            own, time = DenseOutput(*map(leaf, dense)), leaf(buffers["saves"].load(slot))
            pair = step.save(own, slot, time), buffers["of_ys"].load(slot)
            *more, of_time = vjp([pair], [*own, time])
            total.add(DenseOutput(*(select(slot >= 0, each, 0.0) for each in more)))
            if self.settings.has_times:
                buffers["of_saves"].store(of_time, slot)
            next_slot.set(next_slot.get() + 1)

        builder.while_any(lambda: next_slot.get() < stop, save)
        return total.get()
