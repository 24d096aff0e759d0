"""Private. Small torch functions, and the loops around them, as kernels.

`trace` records one call of a user's function, and finds the graph of one row of its batch.
`trace_pure` also proves that it has no side effects. A driver is a loop around such functions,
written in torch against a `Machine`. `launch` lowers it to a program on scalars, compiles that
for the CPU, and runs it. Other devices have no kernels.
"""

from backsweep.compiler._launch import launch, prepare
from backsweep.compiler._scan import scan
from backsweep.compiler._spec import Job
from backsweep.compiler.autodiff._bound_function import Bound, Tangents, leaf, pull_back
from backsweep.compiler.ir._builder import Machine, Table, only
from backsweep.compiler.ir._graph import Graph, Unsupported
from backsweep.compiler.tracing._purity import Call, trace_pure
from backsweep.compiler.tracing._recorder import Uninitialised
from backsweep.compiler.tracing._trace import Function, check_device, trace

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
