"""Private. Small torch functions, and the loops around them, as kernels.

`trace` records one call of a user's function, and finds the graph of one row of its batch.
`trace_pure` also proves that it has no side effects. A driver is a loop around such functions,
written in torch against a `Machine`. `launch` lowers it to a program on scalars, compiles that
for the CPU, and runs it. Other devices have no kernels.
"""

from backsweep.compiler._bound import Bound, Tangents, leaf, pull_back
from backsweep.compiler._function import Function, check_device, trace
from backsweep.compiler._graph import Graph, Unsupported
from backsweep.compiler._job import Job
from backsweep.compiler._launch import launch, prepare
from backsweep.compiler._machine import Machine, Table, only
from backsweep.compiler._purity import Call, trace_pure
from backsweep.compiler._recorder import Uninitialised
from backsweep.compiler._scan import scan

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
