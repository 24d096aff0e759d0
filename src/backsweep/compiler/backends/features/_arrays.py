"""From statements on slots to operations on arrays, each of whose operands lies in one array."""

import enum
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import numpy.typing as npt
import torch

from backsweep.compiler.ir._dead_code import live_part
from backsweep.compiler.ir._program import Elementwise, Slots
from backsweep.compiler.ir._straight_line import Product, Reduce, StraightLine, TableRows

SHORTEST_RUN = 4  # that is worth a vector of its own
_MOST_PIECES = 12  # into which a statement on a concatenation is split


@dataclass(eq=False)
class Array:
    size: int
    dtype: torch.dtype
    tensor: int | None = None  # its place among the scan's inputs and then results, if it is one
    constants: list[float] | None = None


class Access(NamedTuple):
    array: Array
    places: Slots


class Kind(enum.Enum):
    POINTWISE = enum.auto()
    ALONG = enum.auto()  # reduces lines [n, terms], each of which is contiguous
    ACROSS = enum.auto()  # reduces lines whose terms are a fixed distance from the next line's
    PRODUCT = enum.auto()  # of contiguous lines [n, k], evenly spaced
    LOOKUP = enum.auto()


class Window(NamedTuple):
    """The part of a weight, or of its transpose, that a product multiplies by."""

    weight: int
    block: int
    is_transposed: bool
    top: int
    depth: int
    left: int
    width: int


@dataclass(eq=False)
class Operation:
    kind: Kind
    name: str
    reads: list[Access]
    write: Access
    window: Window | None = None


def run_length(index: Slots, step: int) -> int:
    """Return the longest length of equal runs that `index` splits into, each going by `step`."""
    return int(np.gcd.reduce(np.flatnonzero(np.diff(index) != step) + 1, initial=len(index)))


def _runs(labels: npt.NDArray[np.generic]) -> list[slice]:
    """Split the last axis wherever a label changes."""
    changes = (labels[..., 1:] != labels[..., :-1]).any(tuple(range(labels.ndim - 1)))
    bounds = [0, *(np.flatnonzero(changes) + 1).tolist(), labels.shape[-1]]
    return [slice(*pair) for pair in itertools.pairwise(bounds)]


class ArrayProgram:
    """`operations` computes all that the step's results need, and stores those.

    Args:
        panel: from an itemsize to the multiple to which each line of a product is padded.
    """

    def __init__(self, step: StraightLine, panel: Callable[[int], int] = lambda _: 1) -> None:
        self._panel = panel
        self.scan = scan = step.scan
        self.operations: list[Operation] = []
        self.arrays: list[Array] = []
        self._dtypes, self._joined, self._stored = step.dtypes, dict[bytes, Access](), set[int]()
        self._owners, self._places = np.zeros((2, len(step.dtypes)), np.int64)
        self._outputs, self._ys = (
            step.outputs,
            {step.outputs[i].tobytes(): i for i in range(scan.n_y)},
        )
        self._targets = [
            Array(len(slots), self._dtype(slots), len(scan.ranks) + i)
            for i, slots in enumerate(step.outputs)
        ]
        for position, slots in step.inputs.items():
            self._define(slots, _whole(Array(len(slots), self._dtype(slots), position)))
        by_dtype = defaultdict[torch.dtype, dict[int, float]](dict)
        for slot, value in step.constants.items():
            by_dtype[step.dtypes[slot]][slot] = value
        for dtype, values in by_dtype.items():
            array = Array(len(values), dtype, constants=list(values.values()))
            self._define(np.array(list(values)), _whole(array))

        self._live = step.needed_by(step.outputs)
        self._feeds_state = step.needed_by(scan.results(step.outputs).state)
        self._from_state = np.zeros(len(step.dtypes), bool)
        for position in range(scan.n_x, scan.n_x + scan.n_state):
            self._from_state[step.inputs.get(position, [])] = True
        for statement in step.statements:
            if self._live[statement.results].any():
                self._add(statement)
        for position in range(len(step.outputs)):
            self._store(position)

    def _add(self, statement: Elementwise | Reduce | Product | TableRows) -> None:
        follows = self._from_state
        match statement:
            case Elementwise():
                name, results, operands = cast(Elementwise, live_part(statement, self._live))
                follows[results] = follows[np.stack(operands)].any(0)
                for piece, reads in self._pieces(operands):
                    self._define(results[piece], self._pointwise(name, reads, self._dtype(results)))
            case Reduce(name, results, lines):
                results, lines = results[self._live[results]], lines[self._live[results]]
                follows[results] = follows[lines].any(1)
                self._define(results, self._reduce(name, lines))
            case Product(results=results, lines=lines):
                follows[results] = follows[lines].any()
                self._multiply(statement)
            case TableRows(weight, results, index):
                follows[results] = follows[index].any()
                table = Array(0, self._dtype(results), self.scan.offsets["weight"] + weight)
                write = _whole(Array(results.size, table.dtype), results.shape)
                reads = [self._joined_access(index), Access(table, np.zeros(1, np.int64))]
                self.operations.append(Operation(Kind.LOOKUP, "", reads, write))
                self._define(results, write)

    def _dtype(self, slots: Slots) -> torch.dtype:
        return self._dtypes[int(slots.flat[0])]

    def _define(self, slots: Slots, access: Access) -> None:
        self._owners[slots], self._places[slots] = len(self.arrays), access.places
        self.arrays.append(access.array)

    def _access(self, slots: Slots) -> Access | None:
        """Return None if `slots` are in several arrays."""
        owners = self._owners[slots]
        if (owners != owners.flat[0]).any():
            return None
        return Access(self.arrays[owners.flat[0]], self._places[slots])

    def _joined_access(self, slots: Slots) -> Access:
        """Copy the arrays of `slots` into one, if they are several."""
        if (access := self._access(slots) or self._joined.get(slots.tobytes())) is not None:
            return access._replace(places=access.places.reshape(slots.shape))
        owners, index, joined = (
            self._owners[slots],
            self._places[slots],
            Array(0, self._dtype(slots)),
        )
        for owner in np.unique(owners):
            used = index[mine := owners == owner]
            span = np.arange(used.min(), used.max() + 1)
            self._copy(
                Access(self.arrays[owner], span), Access(joined, span - span[0] + joined.size)
            )
            index[mine] += joined.size - span[0]
            joined.size += len(span)
        self._joined[slots.tobytes()] = Access(joined, index)
        return Access(joined, index)

    def _pieces(self, operands: list[Slots]) -> list[tuple[slice, list[Access]]]:
        """Split a statement where an operand changes arrays, so that each piece can be fused."""
        pieces = _runs(self._owners[np.stack(operands)])
        pieces = pieces if len(pieces) <= _MOST_PIECES else [slice(None)]
        return [(piece, [self._joined_access(x[piece]) for x in operands]) for piece in pieces]

    def _pointwise(self, name: str, reads: list[Access], dtype: torch.dtype) -> Access:
        write = _whole(Array(reads[0].places.size, dtype))
        flat = [each._replace(places=each.places.ravel()) for each in reads]
        self.operations.append(Operation(Kind.POINTWISE, name, flat, write))
        return write

    def _copy(self, source: Access, target: Access) -> None:
        self.operations.append(Operation(Kind.POINTWISE, "copy", [source], target))

    def _contiguous(self, slots: Slots) -> Access:
        """Return `slots` as a whole array. If they are a result, that is where they are read."""
        if (position := self._ys.get(slots.tobytes())) is not None:
            self._store(position)
            return _whole(self._targets[position], slots.shape)
        target = _whole(Array(slots.size, self._dtype(slots)))
        for piece, [read] in self._pieces([slots.ravel()]):
            self._copy(read, target._replace(places=target.places[piece]))
        return _whole(target.array, slots.shape)

    def _store(self, position: int) -> None:
        if position in self._stored:
            return
        self._stored.add(position)
        target = _whole(self._targets[position])
        for piece, [read] in self._pieces([self._outputs[position]]):
            write = target._replace(places=target.places[piece])
            if position < self.scan.n_y + self.scan.n_state:
                self._copy(read, write)
            else:
                self.operations.append(Operation(Kind.POINTWISE, "add", [write, read], write))

    def _reduce(self, name: str, lines: Slots) -> Access:
        access, kind = self._access(lines), Kind.ACROSS
        if access and (np.diff(access.places) == 1).all():
            kind = Kind.ALONG
        elif not (access and _is_across(access.places)):
            if len(lines) < lines.shape[1]:
                access, kind = self._contiguous(lines), Kind.ALONG
            else:
                access = self._contiguous(np.ascontiguousarray(lines.T))
                access = access._replace(places=access.places.T)
        write = _whole(Array(len(lines), access.array.dtype))
        self.operations.append(Operation(kind, name, [access], write))
        return write

    def _multiply(self, product: Product) -> None:
        """Split `product` where only a part is in the recurrence, as for `cat([x, h]) @ W`."""
        results, lines, dtype = product.results, product.lines, self._dtype(product.results)
        needs = self._live[results].any(0).astype(int) + self._feeds_state[results].any(0)
        bands, depths = _few_runs(needs), _few_runs(self._from_state[lines].any(0))
        is_stored = lines.tobytes() in self._ys and len(depths) == 1
        operands = []
        for depth in depths:
            access = self._access(lines[:, depth])
            is_ready = access and _is_matrix(access.places) and not is_stored
            operands.append(access if access and is_ready else self._contiguous(lines[:, depth]))
        panel = self._panel(dtype.itemsize)
        for band in (each for each in bands if needs[each].any()):
            width, terms = band.stop - band.start, []
            padded = -(-width // panel) * panel
            for depth, operand in zip(depths, operands, strict=True):
                write = _whole(Array(len(lines) * padded, dtype), (len(lines), padded))
                window = Window(
                    *product[:3], depth.start, depth.stop - depth.start, band.start, width
                )
                terms.append(write := write._replace(places=write.places[:, :width]))
                self.operations.append(Operation(Kind.PRODUCT, "", [operand], write, window))
            total = terms[0]
            for term in terms[1:]:
                total = self._pointwise("add", [total, term], dtype)
            self._define(results[:, band], total._replace(places=total.places.reshape(-1, width)))


def _whole(array: Array, shape: tuple[int, ...] = (-1,)) -> Access:
    return Access(array, np.arange(array.size).reshape(shape))


def _few_runs(labels: Any) -> list[slice]:
    return runs if len(runs := _runs(labels)) <= 3 else [slice(0, len(labels))]


def _is_matrix(index: Slots) -> bool:
    apart = np.diff(index[:, 0])
    return bool((np.diff(index) == 1).all() and (apart == apart[:1]).all() and (apart >= 0).all())


def _is_across(index: Slots) -> bool:
    is_regular = (index - index[:, :1] == index[0] - index[0, 0]).all()
    return bool(is_regular) and run_length(index[:, 0], 1) >= min(SHORTEST_RUN, len(index))
