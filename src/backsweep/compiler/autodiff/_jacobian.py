"""The Jacobian of a traced function in its state: which entries it has, and their values.

Columns that share no row get one colour, and one directional derivative gives them all (Curtis,
Powell and Reid, On the estimation of sparse Jacobian matrices, IMA Journal of Applied Mathematics
13, 1974). The colours go through the graph as a batch.
"""

import functools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from backsweep.compiler._threads import outside_modes
from backsweep.compiler.autodiff._bound_function import BoundFunction, Evaluation, jvp
from backsweep.compiler.autodiff._sparse import take
from backsweep.compiler.autodiff._tables import KernelTable
from backsweep.compiler.ir._builder import KernelBuilder, known
from backsweep.compiler.ir._elimination import Pattern, plan_elimination
from backsweep.compiler.ir._graph import RowGraph
from backsweep.compiler.ir._program import Elementwise, Load, MatVec, Slots
from backsweep.compiler.ir._symbolic_tensor import slots_of

_Layout = tuple[tuple[int, ...], torch.dtype]


def jacobian_pattern(
    graph: RowGraph,
    inputs: Sequence[Tensor],
    arguments: Sequence[Tensor],
    weights: Sequence[Tensor],
    constants: Sequence[Tensor | None],
    also: Tensor | None,
) -> Pattern:
    """Return where the first result may depend on the second input.

    Args:
        constants: each weight's values, if its zeros count, as those of a stencil's matrix do.
        also: [n, k], more columns for each row.

    Raises:
        Unsupported: if the pattern is too dense to factorise.
    """

    def layouts(tensors: Sequence[Tensor]) -> tuple[_Layout, ...]:
        return tuple((each.shape[1:], each.dtype) for each in tensors)

    masks = tuple(
        (weight.shape, None if x is None else np.packbits(x.numpy(force=True) != 0).tobytes())
        for weight, x in zip(weights, constants, strict=True)
    )
    more = b"" if also is None else also.numpy(force=True).tobytes()
    return _pattern(graph, layouts(inputs), layouts(arguments), masks, more)


@functools.lru_cache(64)
def _pattern(
    graph: RowGraph,
    inputs: Sequence[_Layout],
    arguments: Sequence[_Layout],
    weights: Sequence[tuple[torch.Size, bytes | None]],
    also: bytes,
) -> Pattern:
    mask = outside_modes(_dependencies, graph, inputs, arguments, weights)
    np.put_along_axis(mask, np.frombuffer(also, np.int64).reshape(len(mask), -1), True, 1)
    plan_elimination(pattern := Pattern.of(mask))
    return pattern


def _dependencies(
    graph: RowGraph,
    inputs: Sequence[_Layout],
    arguments: Sequence[_Layout],
    weights: Sequence[tuple[torch.Size, bytes | None]],
) -> npt.NDArray[np.bool_]:
    """Lower the graph, and follow each number of the state through its statements, as a bit."""
    builder = KernelBuilder()
    t, u, *rest = (builder.buffer(shape, dtype).load() for shape, dtype in inputs)
    captured = [
        KernelTable(builder.buffer(shape[1:], dtype))
        if shape[1:]
        else builder.buffer(shape, dtype).load()
        for shape, dtype in arguments
    ]
    matrices = [builder.matrix(shape, False) for shape, _ in weights]
    masks = {
        matrix.buffers[0]: np.unpackbits(
            np.frombuffer(bits, np.uint8), count=shape.numel()
        ).reshape(shape)
        for matrix, (shape, bits) in zip(matrices, weights, strict=True)
        if bits is not None
    }
    result = graph([t, u, *rest], captured, lambda x, node: matrices[node.position].multiply(x))[0]
    program, outputs, size = builder.program, slots_of(result), u.shape[1]  # type: ignore[arg-type]
    bits = np.zeros((len(program.dtypes), -(-size // 8)), np.uint8)
    bits[slots_of(u)] = np.packbits(np.eye(size, dtype=bool), 1)  # type: ignore[arg-type]
    for each in program.routines[0]:
        if isinstance(each, Load) or not program.dtypes[each.results[0]].is_floating_point:  # type: ignore[union-attr]
            continue
        if isinstance(each, Elementwise):
            bits[each.results] = np.bitwise_or.reduce([bits[x] for x in each.operands])
        elif isinstance(each, MatVec) and each.buffer in masks:
            for slot, used in zip(each.results, masks[each.buffer].T, strict=True):
                bits[slot] = np.bitwise_or.reduce(bits[each.operand[used > 0]])
        elif isinstance(each, MatVec):
            bits[each.results] = np.bitwise_or.reduce(bits[each.operand])
    return np.unpackbits(bits[outputs], 1, count=size) > 0


def _colours(pattern: Pattern) -> Slots:
    taken, colours = [0] * pattern.size, np.zeros(pattern.size, np.int64)  # as bits, by row
    for column in range(pattern.size):
        rows, used = pattern.rows[pattern.columns == column].tolist(), 0
        for row in rows:
            used |= taken[row]
        colours[column] = (free := ~used & (used + 1)).bit_length() - 1
        for row in rows:
            taken[row] |= free
    return colours


def jacobian_of(function: BoundFunction, pattern: Pattern) -> BoundFunction:
    """Return the function of the same inputs whose result is the derivative in the first of them,
    and then the pattern's entries."""
    colours, size = _colours(pattern), pattern.size
    seeds = np.arange(-1, colours.max() + 1)[:, None] == np.append(-1, colours)
    places = np.append(np.arange(size), (1 + colours[pattern.columns]) * size + pattern.rows)

    def entries(evaluate: Evaluation, *inputs: Tensor) -> list[Tensor]:
        t, u, *rest = (each.expand(len(seeds), *each.shape[1:]) for each in inputs)
        tangents = known(t, seeds[:, 0]), known(u, seeds[:, 1:])
        _, [changes] = jvp(lambda t, u: evaluate(t, u, *rest)[:1], (t, u), tangents)
        return [take(changes.reshape(1, -1), places)]

    return function.derived(entries)
