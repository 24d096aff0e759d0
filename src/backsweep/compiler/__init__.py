"""Private. Compiles small torch functions, and the loops around them, into kernels.

`trace` records one call of a user's function as the graph of one row of its batch, and
`trace_pure` also proves that it has no side effects. A kernel's body is a loop around such
functions, written in torch against a `KernelBuilder`. A `Launcher` lowers a `KernelSpec` to a
program on scalars, differentiates that in forward mode if it is asked to, has a back end compile
it, and runs it. The CPU has a back end, and so have NVIDIA's GPUs.

A cell needs no body. `trace_cell` gives the step of a `Scan`, `adjoint_of` and `tangent_of` derive
further scans from that, and `run_scan` runs any of them.
"""

from backsweep.compiler._launch import Launcher, backend_for, check_device
from backsweep.compiler._scan import run_scan
from backsweep.compiler._spec import Function, KernelSpec
from backsweep.compiler._threads import outside_modes
from backsweep.compiler.autodiff._bound_function import BoundFunction, Direction, leaf, vjp
from backsweep.compiler.autodiff._jacobian import jacobian_of, jacobian_pattern
from backsweep.compiler.autodiff._saving import SavingScan, saving
from backsweep.compiler.autodiff._sparse import SparseFactors, sparse_product, take
from backsweep.compiler.autodiff._sweeps import Factors, LinearScan, adjoint_of, reached, tangent_of
from backsweep.compiler.ir._builder import Buffer, KernelBuilder, masked_index
from backsweep.compiler.ir._elimination import Pattern
from backsweep.compiler.ir._graph import RowGraph, Unsupported
from backsweep.compiler.ir._scan import Scan, with_constant_state, with_masks
from backsweep.compiler.tracing._backward_watch import BackwardWatch
from backsweep.compiler.tracing._cell import TracedCell, dry_run, trace_cell
from backsweep.compiler.tracing._purity import TraceRequest, trace_pure
from backsweep.compiler.tracing._recorder import Uninitialised
from backsweep.compiler.tracing._recording import DROPOUT, Draw
from backsweep.compiler.tracing._trace import TracedFunction, trace
from backsweep.compiler.tracing.effects._snapshot import Change, Snapshot
