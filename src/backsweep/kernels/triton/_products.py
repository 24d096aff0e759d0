"""A program's rows times a weight matrix, which is held on the chip or read again in tiles."""

from typing import NamedTuple

import triton.language as tl

from backsweep.kernels.triton._runtime import device_function


class Matrix(NamedTuple):
    """A right operand, each of whose blocks is padded with zeros to whole tiles."""

    corner: tl.tensor  # [TILE, TILE] pointers to the first tile
    height: tl.tensor  # in tiles
    block_width: tl.tensor  # in tiles
    row_stride: tl.tensor
    held: tl.tuple  # every tile, by rows; empty unless it is resident


@device_function
def open_matrix(
    data: tl.tensor,
    weight_set: tl.tensor,
    block_height: tl.tensor,
    block_width: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    TILE: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> Matrix:
    """Return a matrix of `DOWN` by `ACROSS` blocks. A resident one has one tile to a block."""
    height, within = DOWN * block_height, tl.arange(0, TILE).to(tl.int64)
    row_stride = tl.cast(ACROSS * block_width, tl.int64) * TILE
    corner = data + (weight_set * height * TILE + within[:, None]) * row_stride + within[None, :]
    held: tl.tuple = ()
    if RESIDENT:
        for down in tl.static_range(DOWN):
            for across in tl.static_range(ACROSS):
                held += (tl.load(corner + (down * row_stride + across) * TILE),)
    return Matrix(corner, height, block_width, row_stride, held)


@device_function
def multiply(
    left: tl.tensor, matrix: Matrix, tile: tl.tensor, ACROSS: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tuple:
    """Return one tile of each block of a product.

    `left` is [ROWS, TILE] pointers to the first tile of the left operand; the others follow it.
    """
    TILE: tl.constexpr = left.shape[1]
    sums = (tl.full(left.shape, 0, left.dtype.element_ty),) * ACROSS
    if len(matrix.held) > 0:
        for down in tl.static_range(len(matrix.held) // ACROSS):
            right: tl.tuple = ()
            for block in tl.static_range(ACROSS):
                right += (matrix.held[down * ACROSS + block],)
            sums = _accumulate(tl.load(left + down * left.numel), right, sums, PRECISION)
    else:
        for down in range(matrix.height):
            right = ()
            for block in tl.static_range(ACROSS):
                offset = down * matrix.row_stride + block * matrix.block_width + tile
                right += (tl.load(matrix.corner + offset * TILE),)
            sums = _accumulate(tl.load(left + down * left.numel), right, sums, PRECISION)
    return sums


@device_function
def _accumulate(
    left: tl.tensor, right: tl.tuple, sums: tl.tuple, PRECISION: tl.constexpr
) -> tl.tuple:
    rounded = left.to(right[0].dtype)
    result: tl.tuple = ()
    for block in tl.static_range(len(sums)):
        result += (tl.dot(rounded, right[block], sums[block], PRECISION, out_dtype=left.dtype),)
    return result
