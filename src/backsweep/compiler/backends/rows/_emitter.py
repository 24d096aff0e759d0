"""A scalar program as LLVM IR, with a row of the batch in each lane.

This is the SPMD-on-SIMD model of ispc (Pharr and Mark, InPar 2012). A branch is taken if any lane
takes it, so a group of rows is as slow as its slowest.
"""

import abc

from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.backends.rows._frame import Frame
from backsweep.compiler.backends.rows._in_place import emit_in_place
from backsweep.compiler.backends.rows._loops import emit_loop
from backsweep.compiler.backends.rows._planning import FusedLoop, Item
from backsweep.compiler.backends.rows._pointwise import compute
from backsweep.compiler.backends.rows._products import emit_own_product, emit_product
from backsweep.compiler.ir import _program

ENTRY = "run_tasks"


class Emitter(Frame, abc.ABC):
    """A back end adds calls of routines, and the statements that reach a buffer or another row."""

    @abc.abstractmethod
    def any(self, flags: ir.Value) -> ir.Value:
        """Return whether the flag of any of the group's rows is set."""

    def goes_on(self, flags: ir.Value) -> ir.Value:
        """Return whether a loop does."""
        return self.any(flags)

    def block(self, block: _program.Block) -> None:
        for item in self.plan.items(block):
            self.item(item)

    def item(self, item: Item) -> None:
        builder = self.builder
        match item:
            case _program.Elementwise(operation, results, operands):
                dtypes = self.dtype(operands[-1]), self.dtype(results)
                for slot, *read in zip(*(x.tolist() for x in (results, *operands)), strict=True):
                    self.write(slot, compute(builder, operation, [*map(self.read, read)], *dtypes))
            case FusedLoop():
                emit_loop(self, item)
            case _program.InPlace():
                emit_in_place(self, item)
            case _program.MatVec(None):
                emit_own_product(self, item)
            case _program.MatVec():
                emit_product(self, item)
            case _program.If():
                with builder.if_else(self.any(self.read(item.rows))) as branches:
                    for branch, block in zip(branches, (item.body, item.otherwise), strict=True):
                        with branch:
                            self.block(block)
            case _program.While():
                test = builder.append_basic_block()
                builder.branch(test)
                builder.position_at_end(test)
                self.block(item.test)
                with builder.if_then(self.goes_on(self.read(item.rows))):
                    self.block(item.body)
                    builder.branch(test)
            case _program.Halt():
                with builder.if_then(self.any(self.read(item.rows))):
                    builder.ret(cgutils.true_bit)
            case _:
                raise TypeError(f"No code for {type(item).__name__}")
