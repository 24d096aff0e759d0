"""What the generated kernels call. Each works on one token, and reads its sizes from `words`."""

import triton.language as tl

from backsweep.kernels.triton._runtime import device_function

WARPS = 8
TILE = tl.constexpr(32 * WARPS)  # an element for each thread
REGION_WORDS = tl.constexpr(5)  # the address, and the strides in bytes of a tile, group, row, step
_DEPTH, _WIDTH = tl.constexpr(16), tl.constexpr(64)


@device_function
def row_address(region: tl.tensor, tile: tl.tensor, group: tl.tensor, row: tl.tensor) -> tl.tensor:
    start = tl.load(region) + tile * tl.load(region + 1)
    return start + group * tl.load(region + 2) + row * tl.load(region + 3)


@device_function
def reduce(
    source: tl.tensor,
    target: tl.tensor,
    words: tl.tensor,
    OPERATION: tl.constexpr,
    LINES: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """`words` has the numbers of lines and of terms, each line's offset, and each term's."""
    lines, terms = tl.load(words), tl.load(words + 1)
    identity: tl.constexpr = 0.0 if OPERATION == "add" else float("-inf")
    sign: tl.constexpr = -1 if OPERATION == "minimum" else 1
    for top in range(0, lines, LINES):
        line = top + tl.arange(0, LINES)
        starts = source + tl.load(words + 2 + line, line < lines, 0)
        total = tl.full((LINES, TERMS), identity, source.dtype.element_ty)
        for left in range(0, terms, TERMS):
            term = left + tl.arange(0, TERMS)
            offsets = tl.load(words + 2 + lines + term, term < terms, 0)
            value = tl.load(starts[:, None] + offsets[None, :]) * sign
            value = tl.where((term < terms)[None, :], value, identity)
            if OPERATION == "add":
                total += value
            else:
                total = tl.where((value > total) | (value != value), value, total)
        if OPERATION == "add":
            result = tl.sum(total, 1)
        else:  # `tl.max` passes over NaN.
            nan = tl.sum(tl.where(total != total, total, 0), 1)
            result = tl.where(nan != nan, nan, tl.max(total, 1) * sign)
        tl.store(target + line, result, line < lines)


@device_function
def multiply(source: tl.tensor, weight: tl.tensor, target: tl.tensor, words: tl.tensor) -> None:
    """`words` has the packed weight's depth and width, the number of lines, and their offsets."""
    depth, width, lines = tl.load(words), tl.load(words + 1), tl.load(words + 2)
    for line in range(lines):
        factors = source + tl.load(words + 3 + line)
        for left in range(0, width, _WIDTH):
            across = left + tl.arange(0, _WIDTH)
            total = tl.full((_DEPTH, _WIDTH), 0, target.dtype.element_ty)
            for top in range(0, depth, _DEPTH):
                down = top + tl.arange(0, _DEPTH)
                inside = (down < depth)[:, None] & (across < width)[None, :]
                entries = weight + down[:, None].to(tl.int64) * width + across[None, :]
                x = tl.load(factors + down, down < depth, 0)
                total += x[:, None] * tl.load(entries, inside, 0)
            tl.store(target + line * width + across, tl.sum(total, 0), across < width)


@device_function
def look_up(indices: tl.tensor, table: tl.tensor, target: tl.tensor, words: tl.tensor) -> None:
    """`words` has the number of indices, the table's width, and their offsets. All are in range."""
    count, width = tl.load(words), tl.load(words + 1)
    for first in range(0, count * width, TILE):
        place = first + tl.arange(0, TILE)
        inside = place < count * width
        index = tl.load(indices + tl.load(words + 2 + place // width, inside, 0), inside, 0)
        tl.store(target + place, tl.load(table + index * width + place % width, inside), inside)
