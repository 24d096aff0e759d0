"""Solves whose steps do not depend on the state: fixed ones, with callbacks at preset times.

The host works out every step beforehand, so a step launches little but its stages and never waits.
These are the steps that `_march` would take. A solve that turns out to fail is left to that loop.
"""

from backsweep.ode._fixed_steps._adjoint import Checkpoints, fixed_step_adjoint
from backsweep.ode._fixed_steps._loop import run_schedule, run_while_finite, summarise
from backsweep.ode._fixed_steps._schedule import Schedule, schedule_for

__all__ = [
    "Checkpoints",
    "Schedule",
    "fixed_step_adjoint",
    "run_schedule",
    "run_while_finite",
    "schedule_for",
    "summarise",
]
