"""What a vector unit adds to a kernel's plan."""

import functools

import numpy as np
import torch

from backsweep.compiler.backends.rows._planning import KernelPlan
from backsweep.compiler.ir._program import Elementwise, InPlace, MatVec, ScalarProgram

_UNROLLED, _UNROLLED_IF_RARE, _UNROLLED_IF_COSTLY = 15, 5, 4
_MOST_BOOLEANS = 1000


def _longest_unrolled(program: ScalarProgram) -> int:
    """Unrolling only takes time to compile where loops do most of the work anyway, and where
    there are many booleans, as with a vector of conditions."""
    results = [x.results for block in program.blocks() for x in block if isinstance(x, Elementwise)]
    lengths = np.array([*map(len, results)])
    in_loops = lengths[lengths > _UNROLLED].sum()
    optional = (x for x in results if _UNROLLED_IF_RARE < len(x) <= _UNROLLED)
    booleans = sum(len(x) for x in optional if program.dtypes[x[0]] == torch.bool)
    is_wasted = in_loops > 0.75 * lengths.sum() or booleans > _MOST_BOOLEANS
    return _UNROLLED_IF_RARE if is_wasted else _UNROLLED


class VectorPlan(KernelPlan):
    def __init__(self, program: ScalarProgram, lanes: int) -> None:
        super().__init__(program, lanes, _longest_unrolled(program), _UNROLLED_IF_COSTLY)
        self.countdown = self.reserve(8)  # of the work until the next poll for signals
        self.places = self.reserve(8 * lanes), self.reserve(8 * lanes)

    @functools.cached_property
    def work(self) -> int:
        """Roughly how many vector operations it takes to run each statement once."""
        statements = [each for block in self.program.blocks() for each in block]
        return (
            len(self.program.dtypes)
            + sum(len(x.results) * len(x.operand) for x in statements if isinstance(x, MatVec))
            + sum(x.table.size for x in statements if isinstance(x, InPlace))
        )
