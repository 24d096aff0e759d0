"""Private. The three sweeps as native code, for float32 and float64.

`_steps` describes a step as a short list of instructions, and `_time_loop` runs the list over time
on PyTorch's threads. An instruction is a matrix product (`_matmul`) or a pointwise function
(`_pointwise`). All sizes are run-time values, so none causes a compilation.
"""

from backsweep.kernels._cells import Cell
from backsweep.kernels._interface import InputTangents, Primals, Schedule, SweepInputs, Trajectory
from backsweep.kernels._threads import thread_count
from backsweep.kernels.cpu import _outer_products, _steps
from backsweep.kernels.cpu._launch import launch
from backsweep.kernels.cpu._matmul import sum_tile
from backsweep.kernels.cpu._native import TORCH_CPU, run_on_threads
from backsweep.kernels.cpu._outer_products import (
    OUTER_TOKENS,
    outer_norms,
    outer_products,
    outer_squares,
)
from backsweep.kernels.cpu._partition import waits_for_weights
from backsweep.kernels.cpu._streaming import streaming_step
from backsweep.kernels.cpu._target import describe_cpu, host_target
from backsweep.kernels.cpu._vector import INDEX, Vector, VectorUnit

__all__ = [
    "INDEX",
    "TORCH_CPU",
    "Vector",
    "VectorUnit",
    "adjoint",
    "describe_cpu",
    "forward",
    "host_target",
    "outer_norms",
    "outer_products",
    "outer_squares",
    "run_on_threads",
    "serves_outer",
    "streaming_step",
    "sum_tile",
    "tangent",
]


def forward(
    cell: Cell, reverse: bool, schedule: Schedule, inputs: SweepInputs, out: Trajectory
) -> None:
    assert out.h_n is not None
    x, weight_ih, weight_hh = inputs[:3]
    rows = out.h_n.shape[:-1].numel()
    if waits_for_weights(rows, weight_ih.nbytes + weight_hh.nbytes, thread_count()):
        # One product for all the steps reads weight_ih once.
        inputs = inputs._replace(x=x @ weight_ih.mT, weight_ih=None)  # type: ignore[arg-type]
    launch(_steps.forward, cell, reverse, out.h_n, schedule, inputs, out)


def tangent(
    cell: Cell,
    reverse: bool,
    schedule: Schedule,
    primals: Primals,
    tangents: InputTangents,
    out: Trajectory,
) -> None:
    launch(_steps.tangent, cell, reverse, out.h_n, schedule, primals, tangents, out)


def adjoint(
    cell: Cell,
    reverse: bool,
    schedule: Schedule,
    primals: Primals,
    cotangent: Trajectory,
    out: InputTangents,
) -> None:
    launch(_steps.adjoint, cell, not reverse, out.h_0, schedule, primals, cotangent, out)


def serves_outer(itemsize: int, tokens: int) -> bool:
    """Whether the outer products take samples of so many tokens. If so, compile them now."""
    return (
        itemsize >= 4
        and tokens in OUTER_TOKENS
        and _outer_products._routine(host_target(), itemsize) > 0
    )
