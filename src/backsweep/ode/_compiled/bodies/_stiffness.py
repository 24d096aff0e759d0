"""The test of how many derivatives in time a stiff field leaves right, along a kernel's tape."""

from collections.abc import Mapping, Sequence

import torch

from backsweep.compiler import BoundFunction, Buffer, KernelBuilder, masked_index
from backsweep.ode._compiled.bodies._problem import from_buffers
from backsweep.ode._compiled.bodies._taped_step import ReplaySettings, TapedStep
from backsweep.ode._problem._stiffness import Stiffness


def stiffness_kernel(
    builder: KernelBuilder,
    settings: ReplaySettings,
    buffers: Mapping[str, Buffer],
    functions: Sequence[BoundFunction],
) -> None:
    """It reads the steps that `_moving_times.py` does."""
    problem = from_buffers(builder, settings.solve, buffers, functions)
    count = buffers["taped"].load()
    reads_stops, reads_saves = buffers["reads"].load().unbind(1)
    done, last = builder.variable(0 * count), builder.variable(0.0 * count.double())
    rates = builder.variable(buffers["rates"].load())

    def step_on() -> None:
        step = TapedStep(problem, settings, buffers, masked_index(done.get() < count, done.get()))
        entry, h = step.entry, step.entry.t_step - step.entry.t
        is_read = (entry.rate != 0) | (reads_stops & (entry.to_stop != 0))
        is_read = is_read | (reads_saves & (entry.saved_after > entry.saved))
        is_read = step.is_active & (is_read | (not problem.method.is_explicit))
        error = torch.where(h > 0, entry.error, last.get())

        def observe() -> None:
            field, u, size = step.problem.slope, step.state, error.maximum(last.get()) * is_read
            found = Stiffness(problem.tolerance).observe(
                field, entry.t_first, u, field(entry.t_first, u), h, size
            )
            rates.set(torch.maximum(rates.get(), found.T))

        builder.if_any(is_read, observe)
        last.set(error)
        done.set(done.get() + 1)

    builder.while_any(lambda: done.get() < count, step_on)
    buffers["rates"].store(rates.get())
