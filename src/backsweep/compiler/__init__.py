"""Private. Compiles small torch functions, and the loops around them, into kernels.

`trace` records one call of a user's function as the graph of one row of its batch, and
`trace_pure` also proves that it has no side effects. A kernel's body is a loop around such
functions, written in torch against a `KernelBuilder`. `launch` lowers a `KernelSpec` to a program
on scalars, has a back end compile that, and runs it. Only the CPU has a back end.
"""

from backsweep.compiler._launch import check_device, launch, precompile
from backsweep.compiler._scan import scan
from backsweep.compiler._spec import KernelSpec
from backsweep.compiler.autodiff._bound_function import BoundFunction, CaptureTangents, leaf, vjp
from backsweep.compiler.ir._builder import Buffer, KernelBuilder, masked_index
from backsweep.compiler.ir._graph import RowGraph, Unsupported
from backsweep.compiler.tracing._purity import TraceRequest, trace_pure
from backsweep.compiler.tracing._recorder import Uninitialised
from backsweep.compiler.tracing._trace import TracedFunction, trace
from backsweep.compiler.tracing.effects._snapshot import Snapshot
