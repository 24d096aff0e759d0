"""The order of a step's operations: what is hoisted out of the recurrence, and what is fused.

Time goes in blocks of steps. Products that do not depend on the state run first, once for all the
block's tokens, and those that the state does not depend on run last. Only the rest goes a step at
a time, which for a linear recurrence is no product at all. On a CPU, pointwise work stays in the
recurrence unless a product needs it, since it would otherwise have to be stored. A GPU has threads
to spare for whatever can be hoisted.
"""

import enum
import math
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from backsweep.compiler.backends.features._arrays import (
    SHORTEST_RUN,
    Access,
    Array,
    ArrayProgram,
    Kind,
    Operation,
    run_length,
)

_LONGEST_BODY = 96

Computed: TypeAlias = tuple[str, tuple[int, ...], torch.dtype]  # an operation, operands and a dtype


class Stage(enum.IntEnum):
    BEFORE, RECURRENCE, AFTER = range(3)


class Loop(NamedTuple):
    """Pointwise operations of one length, which is walked in runs of `run` elements."""

    operations: list[Operation]
    run: int

    @property
    def size(self) -> int:
        return self.operations[0].write.places.size

    def split(self, length: int) -> Iterator["Loop"]:
        """Yield it in consecutive pieces."""

        def piece(access: Access) -> Access:
            return access._replace(places=access.places[first : first + length])

        for first in range(0, self.size, length):  # noqa: B007
            own = [
                replace(x, reads=[*map(piece, x.reads)], write=piece(x.write))
                for x in self.operations
            ]
            yield Loop(own, math.gcd(self.run, length))

    def numbered(
        self, in_memory: Container[Array]
    ) -> tuple[list[Access], list[Computed], list[tuple[Access, int]]]:
        """Return what it loads, computes and stores. Values are numbered in that order."""

        def key(access: Access) -> tuple[Array, bytes]:
            return access.array, access.places.tobytes()

        loads, computed = dict[tuple[Array, bytes], Access](), set[tuple[Array, bytes]]()
        for operation in self.operations:
            loads |= {key(each): each for each in operation.reads if key(each) not in computed}
            computed.add(key(operation.write))
        numbers, body = {name: number for number, name in enumerate(loads)}, []
        for number, operation in enumerate(self.operations, len(loads)):
            read = tuple(numbers[key(each)] for each in operation.reads)
            body.append((operation.name, read, operation.write.array.dtype))
            numbers[key(operation.write)] = number
        stores = (each.write for each in self.operations if each.write.array in in_memory)
        return [*loads.values()], body, [(each, numbers[key(each)]) for each in stores]


Item: TypeAlias = Loop | Operation


def operations_in(item: Item) -> list[Operation]:
    return item.operations if isinstance(item, Loop) else [item]


def is_product(item: Item) -> bool:
    return isinstance(item, Operation) and item.kind is Kind.PRODUCT


def schedule(program: ArrayProgram, hoists_all: bool = False) -> list[list[Item]]:
    """Return the items of each `Stage`, in order."""
    scan, operations = program.scan, program.operations
    state = range(scan.n_x, scan.n_x + scan.n_state)
    next_state = range(len(scan.ranks) + scan.n_y, len(scan.ranks) + scan.n_y + scan.n_state)
    needs = _dependencies(operations)
    from_state = _downstream(needs, [x for x in operations if _reads_any(x, state)])
    to_state = [x for x in operations if x.write.array.tensor in next_state]
    feeds_state = _upstream(needs, to_state)
    hoisted = [
        x for x in operations if x.kind is Kind.PRODUCT or (hoists_all and x not in to_state)
    ]
    before = _upstream(needs, [each for each in hoisted if each not in from_state])
    after = _downstream(needs, [x for x in hoisted if x not in before and x not in feeds_state])
    stages = [
        [x for x in operations if x in before],
        [x for x in operations if x not in before and x not in after],
        [x for x in operations if x in after],
    ]
    for copy in _copies_of_state(stages[Stage.AFTER], state):
        stages[Stage.RECURRENCE].append(copy)
        needs[copy] = {}
    return [list(_fuse(stage, needs)) for stage in stages]


_Needs: TypeAlias = dict[Operation, dict[Operation, bool]]


def _dependencies(operations: list[Operation]) -> _Needs:
    """Map each operation to those that it reads from, and whether it does so element by element."""
    writers, needs = defaultdict[Array, list[Operation]](list), _Needs()
    for operation in operations:
        found = needs[operation] = dict[Operation, bool]()
        for array, index in operation.reads:
            low, high = index.min(), index.max()
            for writer in writers[array]:
                if (written := writer.write.places).flat[0] <= high and low <= written.flat[-1]:
                    found[writer] = found.get(writer, True) and np.array_equal(index, written)
        writers[operation.write.array].append(operation)
    return needs


def _reads_any(operation: Operation, tensors: range) -> bool:
    return any(each.array.tensor in tensors for each in operation.reads)


def _downstream(needs: _Needs, roots: list[Operation]) -> set[Operation]:
    found = set(roots)
    for operation, needed in needs.items():
        if not found.isdisjoint(needed):
            found.add(operation)
    return found


def _upstream(needs: _Needs, roots: list[Operation]) -> set[Operation]:
    found = set(roots)
    for operation, needed in reversed(needs.items()):
        if operation in found:
            found.update(needed)
    return found


def _copies_of_state(late: list[Operation], state: range) -> list[Operation]:
    """Make the `late` operations read copies of the state, which has moved on by then."""
    copies: dict[Array, Operation] = {}
    for operation in late:
        for position, (array, index) in enumerate(operation.reads):
            if array.tensor in state:
                if array not in copies:
                    whole = np.arange(array.size)
                    target = Access(Array(array.size, array.dtype), whole)
                    copies[array] = Operation(
                        Kind.POINTWISE, "copy", [Access(array, whole)], target
                    )
                operation.reads[position] = Access(copies[array].write.array, index)
    return list(copies.values())


def _natural_run(operation: Operation) -> int:
    """Return the longest run over which most operands are contiguous, or the same throughout."""
    run = size = operation.write.places.size
    lengths = (max(run_length(x.places, 1), run_length(x.places, 0)) for x in operation.reads)
    for length in sorted(lengths, reverse=True):
        if math.gcd(run, length) >= min(SHORTEST_RUN, size):  # Otherwise it is gathered.
            run = math.gcd(run, length)
    return run


def _fuse(operations: list[Operation], needs: _Needs) -> Iterator[Item]:
    """List scheduling. Products go as early as they can, and the longest loops as late, so that
    those find the most to take in."""
    pending = dict.fromkeys(operations)
    runs = {x: _natural_run(x) for x in operations if x.kind is Kind.POINTWISE}
    urgent = _upstream(needs, [each for each in operations if each.kind is Kind.PRODUCT])
    while pending:
        ready = [each for each in pending if pending.keys().isdisjoint(needs[each])]
        first = min(ready, key=lambda x: (x not in urgent, x in runs, x.write.places.size))
        if first not in runs:
            del pending[first]
            yield first
            continue
        members, run = dict[Operation, None](), runs[first]
        for each in pending:
            if each not in runs or each.write.places.size != first.write.places.size:
                continue
            is_ready = all(
                needed not in pending or (needed in members and is_aligned)
                for needed, is_aligned in needs[each].items()
            )
            if (
                is_ready
                and len(members) < _LONGEST_BODY
                and max(run, runs[each]) % min(run, runs[each]) == 0
            ):
                members[each], run = None, min(run, runs[each])
        for each in members:
            del pending[each]
        yield Loop(list(members), run)
