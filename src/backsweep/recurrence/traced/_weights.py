"""A weight's gradient, from the two factors that an adjoint scan gives for each token.

This is plain torch, so autograd differentiates and batches it, except in an ordinary backward pass.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.compiler import Factors
from backsweep.kernels import CELLS, requested_backend, try_cpu
from backsweep.recurrence._linearization import weight_gradient


def gradient_terms(terms: Sequence[Factors], pool: Sequence[Any]) -> Iterator[tuple[int, Tensor]]:
    """Yield each term's weight, by its place in `pool`, and its part of that weight's gradient."""
    for right, same in itertools.groupby(terms, lambda each: (each.right, each.lines)):
        group = list(same)
        for pair in (group[start : start + 2] for start in range(0, len(group), 2)):
            gradients = _in_one_kernel(pair, pool) or (
                _in_torch(each, pool[each.left], pool[right[0]], pool[each.weight]) for each in pair
            )
            yield from zip((each.weight for each in pair), gradients, strict=False)


def _in_one_kernel(pair: Sequence[Factors], pool: Sequence[Any]) -> list[Tensor] | None:
    """One or two weights with one cotangent are those of a plain RNN, whose kernel beats BLAS."""
    factors = [pool[pair[0].right], *(pool[each.left] for each in pair)]
    if torch.is_grad_enabled() or len(pair[0].lines) > 1 or any(x.is_lookup for x in pair):
        return None
    if not _torch.are_bare(factors) or any(each.ndim > 3 for each in factors):
        return None
    z, x, *h = (_lines(each, pair[0].lines) for each in factors)
    operands = CELLS["RNN_TANH"], z, x, h[0] if h else x[:, :0]
    found = try_cpu(requested_backend(), lambda cpu: cpu.weight_gradients(*operands))
    return found and [each.t() for each in found[:2]]


def _in_torch(factors: Factors, left: Tensor, right: Tensor, weight: Tensor) -> Tensor:
    """`left` and `right` are [T, B, n], after any axis of groups."""
    if factors.is_lookup:
        return _rows_added(left, right, weight)
    left, right = (_lines(each, factors.lines) for each in (left, right))
    # A parameter's `.grad` is copied unless it has the parameter's layout.
    is_transposed = weight.stride(-2) == 1
    pair = (right, left) if is_transposed else (left, right)
    if len(factors.lines) == 1:
        gradient = weight_gradient(*pair, weight)
    else:
        gradient = pair[0].transpose(-2, -1) @ pair[1]
    return (gradient.transpose(-2, -1) if is_transposed else gradient).sum_to_size(weight.shape)


def _lines(factor: Tensor, lines: tuple[int, ...]) -> Tensor:
    """Return the lines of all tokens, [N, k] or [blocks, N, k], after any axis of groups."""
    *groups, steps, batch, size = factor.shape
    width, tokens = size // math.prod(lines), steps * batch
    if len(lines) == 2:
        factor = factor.reshape(*groups, tokens, *lines, width).transpose(-4, -3)
    return factor.reshape(*groups, *lines[:-1], tokens * lines[-1], width)


def _rows_added(index: Tensor, rows: Tensor, table: Tensor) -> Tensor:
    *groups, count, width = table.shape
    if groups:
        index = index + count * torch.arange(groups[0], device=index.device).view(-1, 1, 1, 1)
    index = index.expand(*rows.shape[:-1], index.shape[-1]).reshape(-1)
    total = torch.zeros(math.prod(groups) * count, width, dtype=rows.dtype, device=rows.device)
    return total.index_add(0, index, rows.reshape(index.shape[0], width)).view(table.shape)
