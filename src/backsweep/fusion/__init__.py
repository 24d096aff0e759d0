"""Private. Small torch functions, and the loops around them, as kernels.

`trace` records one call of a user's function, and finds the graph of one row of its batch.
`trace_pure` also proves that it has no side effects. A driver is a loop around such functions,
written in torch against a `Machine`. `launch` lowers it to a program on scalars, compiles that
for the CPU, and runs it. Other devices have no kernels.
"""

from backsweep.fusion._bound import Bound, Tangents, leaf, pull_back
from backsweep.fusion._function import Function, check_device, trace
from backsweep.fusion._graph import Graph, Unsupported
from backsweep.fusion._job import Job
from backsweep.fusion._launch import launch, prepare
from backsweep.fusion._machine import Machine, Table, only
from backsweep.fusion._purity import Call, trace_pure
from backsweep.fusion._recorder import Uninitialised
from backsweep.fusion._scan import scan

__all__ = [
    "Bound",
    "Call",
    "Function",
    "Graph",
    "Job",
    "Machine",
    "Table",
    "Tangents",
    "Uninitialised",
    "Unsupported",
    "check_device",
    "launch",
    "leaf",
    "only",
    "prepare",
    "pull_back",
    "scan",
    "trace",
    "trace_pure",
]
