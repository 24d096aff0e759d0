"""Gaussian elimination for a sparse matrix, planned once from its pattern.

Rows of a batch cannot branch apart, so the pivoting is pairwise: of the pivot row and the row to be
eliminated, each lane takes the one with the larger entry. Both get the union of their patterns.
Columns are taken greedily by the least work, as in a minimum-degree ordering.

References:
    Sorensen, Analysis of pairwise pivoting in Gaussian elimination, IEEE Transactions on Computers
    C-34, 1985.
    George and Ng, Symbolic factorization for sparse Gaussian elimination with partial pivoting,
    SIAM Journal on Scientific and Statistical Computing 8, 1987.
"""

import functools
import hashlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.ir._program import Slots

MOST_UPDATES = 1_000_000  # in a factorisation. A dense matrix of 143 rows has fewer.


@dataclass(frozen=True, eq=False, repr=False)
class Pattern:
    """The places in a square matrix that may be other than zero, row by row, with the diagonal."""

    size: int
    rows: Slots
    columns: Slots

    @classmethod
    def of(cls, mask: npt.NDArray[np.bool_]) -> "Pattern":
        return cls(len(mask), *np.nonzero(mask | np.eye(len(mask), dtype=bool)))

    def __repr__(self) -> str:
        return self._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._digest == other._digest

    @functools.cached_property
    def _digest(self) -> str:
        return hashlib.sha256(self.rows.tobytes() + self.columns.tobytes()).hexdigest()

    def places(self, rows: Slots, columns: Slots) -> Slots:
        return np.searchsorted(self.rows * self.size + self.columns, rows * self.size + columns)


class Elimination(NamedTuple):
    """Tables of places in the factors, which begin with the pattern's own.

    Attributes:
        steps: [n, 4]. Two places in one column, that of their pair's multiplier, and the pair. The
            first step of a pair chooses the pivot, and leaves the multiplier in its second place.
        pairs: [n, 4]. The two rows, the place of the multiplier, and the pair's number.
        pivot_rows, diagonal: for each column, its pivot's row and place.
        upper: [n, 3], in the order of back substitution. The column of an entry's pivot, its own
            column, and its place.
    """

    size: int
    steps: Slots
    pairs: Slots
    pivot_rows: Slots
    diagonal: Slots
    upper: Slots


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (lowest := mask & -mask).bit_length() - 1
        mask ^= lowest


@functools.lru_cache(32)
def plan_elimination(pattern: Pattern) -> Elimination:
    size, entries = pattern.size, zip(pattern.rows.tolist(), pattern.columns.tolist(), strict=True)
    places = {entry: place for place, entry in enumerate(entries)}
    of_row, of_column = [0] * size, [set[int]() for _ in range(size)]
    for row, column in places:
        of_row[row] |= 1 << column
        of_column[column].add(row)

    def place(row: int, column: int) -> int:
        return places.setdefault((row, column), len(places))

    def work(column: int) -> int:
        union = functools.reduce(operator.or_, (of_row[row] for row in of_column[column]))
        return (len(of_column[column]) - 1) * union.bit_count()

    steps, pairs, upper = (list[tuple[int, ...]]() for _ in range(3))
    pivots, costs = np.zeros((2, size), np.int64), {n: work(n) for n in range(size)}
    while costs:
        column = min(costs, key=costs.__getitem__)
        if len(steps) + costs.pop(column) > MOST_UPDATES or len(places) > MOST_UPDATES // 8:
            raise Unsupported(
                f"its Jacobian is too dense: factorising it takes over {MOST_UPDATES:,} operations"
            )
        top, *others = sorted(of_column[column], key=lambda row: (of_row[row].bit_count(), row))
        union = of_row[top] ^ 1 << column
        for row in others:
            of_row[row] = union = union | of_row[row] ^ 1 << column
            pair = place(row, column), len(pairs)
            pairs.append((top, row, *pair))
            for each in (column, *_bits(union)):
                steps.append((place(top, each), place(row, each), *pair))
                of_column[each].add(row)
        pivots[:, column] = top, place(top, column)
        for each in _bits(union):
            upper.append((column, each, place(top, each)))
            of_column[each].discard(top)
            costs[each] = work(each)

    def table(rows: list[tuple[int, ...]], width: int) -> Slots:
        return np.array(rows, np.int64).reshape(-1, width)

    pivot_rows, diagonal = pivots
    return Elimination(
        len(places), table(steps, 4), table(pairs, 4), pivot_rows, diagonal, table(upper[::-1], 3)
    )
