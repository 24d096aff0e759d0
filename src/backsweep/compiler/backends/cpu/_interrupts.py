"""Ctrl-C in a running kernel.

Python runs a signal's handler only when the main thread runs Python. Task 0 is on the thread that
launched, so it calls back now and then. If a handler raises there, every task leaves its loops.
"""

import contextlib
import ctypes
import time
from array import array
from collections.abc import Generator

from llvmlite import ir

from backsweep.compiler.backends.cpu._planning import VectorPlan
from backsweep.compiler.backends.rows._frame import Frame, Header
from backsweep.kernels.cpu import INDEX

_WORK = 10_000_000  # vector operations between two calls, which take some milliseconds
_SPINS = 1_000_000
_POLL, _IS_CANCELLED = map(Header._fields.index, ("poll", "is_cancelled"))
_Poll = ctypes.CFUNCTYPE(None, ctypes.c_int64)


def _word(builder: ir.IRBuilder, context: ir.Value, name: str) -> ir.Value:
    words = builder.bitcast(context, INDEX.as_pointer())
    return builder.gep(words, [INDEX(Header._fields.index(name))])


def _is_zero(builder: ir.IRBuilder, context: ir.Value, name: str) -> ir.Value:
    value = builder.load_atomic(_word(builder, context, name), "monotonic", 8)
    return builder.icmp_signed("==", value, INDEX(0))


def _poll(builder: ir.IRBuilder, context: ir.Value, is_waiting: bool) -> None:
    kind = ir.FunctionType(ir.VoidType(), [INDEX]).as_pointer()
    function = builder.inttoptr(builder.load(_word(builder, context, "poll")), kind)
    builder.call(function, [INDEX(int(is_waiting))])


def _countdown(builder: ir.IRBuilder, frame: ir.Value, plan: VectorPlan) -> ir.Value:
    return builder.bitcast(builder.gep(frame, [INDEX(plan.countdown)]), INDEX.as_pointer())


def emit_start(builder: ir.IRBuilder, frame: ir.Value, plan: VectorPlan) -> None:
    builder.store(INDEX(_WORK), _countdown(builder, frame, plan))


def emit_check(frame: Frame, plan: VectorPlan) -> ir.Value:
    """Return whether to go on."""
    builder, context, task = frame.builder, frame.context, frame.task
    countdown = _countdown(builder, frame.base, plan)
    builder.store(left := builder.sub(builder.load(countdown), INDEX(plan.work)), countdown)
    is_due = builder.icmp_signed("<", left, INDEX(0))
    with builder.if_then(builder.and_(is_due, builder.icmp_signed("==", task, INDEX(0))), False):
        builder.store(INDEX(_WORK), countdown)
        _poll(builder, context, is_waiting=False)
    return _is_zero(builder, context, "is_cancelled")


def emit_finish(builder: ir.IRBuilder, context: ir.Value, begin: ir.Value, end: ir.Value) -> None:
    """End a thread's tasks. That of task 0 goes on polling until all have ended."""
    count = builder.sub(end, begin)
    builder.atomic_rmw("sub", _word(builder, context, "unfinished"), count, "monotonic")
    before, test, done = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("==", begin, INDEX(0)), test, done)
    builder.position_at_end(test)
    spins = builder.phi(INDEX)
    spins.add_incoming(INDEX(0), before)
    with builder.if_then(builder.icmp_signed(">", spins, INDEX(_SPINS)), False):
        _poll(builder, context, is_waiting=True)
    spins.add_incoming(builder.add(spins, INDEX(1)), builder.block)
    builder.cbranch(_is_zero(builder, context, "unfinished"), done, test)
    builder.position_at_end(done)


class _Listener:
    """What a kernel polls. It takes longer to make than a small kernel runs, so it is reused."""

    def __init__(self) -> None:
        self.words, self.raised = array("q"), list[BaseException]()
        next(listener := self._listen())
        self._poll = _Poll(listener.send)
        self.address = ctypes.cast(self._poll, ctypes.c_void_p).value or 0

    def __enter__(self) -> None:
        self.words[_POLL] = self.address

    def __exit__(self, *_: object) -> None:
        if self.raised:
            raise self.raised[0]
        _idle.append(self)

    def _listen(self) -> Generator[None, int, None]:
        # A generator resumes inside its `try`. A function could be interrupted before its own,
        # and ctypes would swallow that.
        while True:
            try:
                while True:
                    if (yield):
                        time.sleep(1e-5)
            except GeneratorExit:
                return
            except BaseException as error:
                self.words[_IS_CANCELLED] = 1
                self.raised.append(error)


_idle: list[_Listener] = []


def handling_signals(words: "array[int]") -> contextlib.AbstractContextManager[None]:
    """Fill in a header's `poll`, and afterwards raise what any handler raised."""
    try:
        listener = _idle.pop()
    except IndexError:
        listener = _Listener()
    listener.words = words
    return listener
