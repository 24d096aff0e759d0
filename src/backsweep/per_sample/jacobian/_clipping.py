"""The sum of gradients that are each clipped, as in DP-SGD (Abadi et al., 2016).

The bound must hold for what is added, rounding included. So wherever a gradient's norm and its part
in the sum could round apart, both come from the same dense numbers.
"""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from backsweep.kernels import send
from backsweep.per_sample._readback import Array, speculative, unlikely
from backsweep.per_sample.jacobian import _blocks
from backsweep.per_sample.jacobian._blocks import DenseBlock, JacobianBlock
from backsweep.per_sample.jacobian._jacobian import MAX_DENSE_BYTES, Jacobian, norms_need_float64
from backsweep.per_sample.jacobian._real_view import as_real

MaxNorm: TypeAlias = float | Tensor | Mapping[str, float] | Sequence[float]
Bounds: TypeAlias = float | list[float]  # for the whole gradient, or for each parameter

_SMALLEST_BOUND = 2.0**-30  # Below this, a norm that float32 loses to underflow may exceed it.


def read_bounds(max_norm: Any, model: nn.Module, names: Sequence[str]) -> Bounds:
    """Return `max_norm` as a number, or as one for each of `names`."""
    if hasattr(max_norm, "tolist"):  # a tensor or an array
        max_norm = max_norm.item() if max_norm.reshape(-1).shape == (1,) else max_norm.tolist()
    if isinstance(max_norm, Mapping):
        known = dict(model.named_parameters())
        if unknown := [name for name in max_norm if name not in known]:
            raise ValueError(
                f"max_norm has the key {unknown[0]!r}, which names no parameter. "
                f"Use the names in model.named_parameters(), such as {names[0]!r}."
            )
        if missing := [name for name in names if name not in max_norm]:
            raise ValueError(
                f"max_norm has no bound for {missing[0]!r}. "
                "Give one for each parameter that requires grad."
            )
        return [_read_bound(max_norm[name], f"max_norm[{name!r}]") for name in names]
    if isinstance(max_norm, Sequence) and not isinstance(max_norm, str):
        if len(max_norm) != len(names):
            raise ValueError(
                f"max_norm has {len(max_norm)} bounds, but {len(names)} parameters require grad. "
                "Give one for each, in the order of model.parameters(), or a dict by name."
            )
        return [_read_bound(bound, f"max_norm[{i}]") for i, bound in enumerate(max_norm)]
    return _read_bound(max_norm, "max_norm")


def _read_bound(bound: Any, name: str) -> float:
    if isinstance(bound, Tensor) and bound.numel() == 1:
        bound = bound.item()
    if not (isinstance(bound, numbers.Real) and float(bound) > 0):
        raise ValueError(f"{name} must be a number above zero, but it is {bound!r}.")
    return float(bound)


@speculative
def clip(jacobian: Jacobian, bounds: Bounds) -> tuple[list[Tensor], Tensor]:
    """Return each parameter's clipped sum, and the norms before clipping, [bounds, count]."""
    limits = bounds if isinstance(bounds, list) else [bounds]
    dtype = jacobian.first_dtype if min(limits) >= _SMALLEST_BOUND else torch.float64
    totals, norms = _clip_in(dtype, jacobian, limits)
    if norms_need_float64(norms):
        totals, norms = _clip_in(torch.float64, jacobian, limits)
    parameters, found, checks = jacobian.parameters, dict[int, Tensor](), []
    for indices, total in totals:
        if len(dtypes := {parameters[index].dtype.to_real() for index in indices}) == 1:
            total = total.to(dtypes.pop())
        found |= {
            i: _laid_out(part, parameters[i]) for i, part in jacobian.unpacked(indices, total)
        }
        is_cast = any(parameters[index].dtype.to_real() != total.dtype for index in indices)
        results = [as_real(found[index]) for index in indices] if is_cast else [total]
        checks += [each.sum(dtype=jacobian.dtype) for each in results]
    if unlikely(_is_not_finite, norms, *checks):
        rows = (~norms.isfinite()).any(0).nonzero().flatten().tolist()
        refuse_infinite(f"The gradient of losses[{rows[0]}]" if rows else "A gradient")
    sums = [found[i] if i in found else torch.zeros_like(p) for i, p in enumerate(parameters)]
    return sums, norms.to(jacobian.dtype)


def _is_not_finite(*arrays: Array) -> bool:
    return not all(np.isfinite(each).all() for each in arrays)


def _laid_out(total: Tensor, parameter: Tensor) -> Tensor:
    is_alike = total.dtype == parameter.dtype and total.stride() == parameter.stride()
    return total if is_alike else torch.empty_like(parameter).copy_(total)


def refuse_infinite(subject: str) -> NoReturn:
    raise ValueError(
        f"{subject} is not finite, so it cannot be clipped. Look for NaN or infinity in the data "
        "and its padding, for a root or a logarithm of zero, and for overflow in float16."
    ) from None


def _clip_in(
    dtype: torch.dtype, jacobian: Jacobian, limits: Sequence[float]
) -> tuple[list[tuple[list[int], Tensor]], Tensor]:
    """Return the sums of the parameters that are used, as `packed`, and the norms, in `dtype`."""
    count, device, is_flat = jacobian.count, jacobian.device, len(limits) == 1
    bounds = send(torch.tensor(limits, dtype=dtype, device="cpu"), device).unsqueeze(1)

    def norms_of(parts: Mapping[int, Tensor], count: int) -> Tensor:
        if is_flat and parts:
            return jacobian.whole_norms([*parts.values()]).unsqueeze(0)
        zeros = torch.zeros(count, dtype=dtype, device=device)
        return torch.stack([parts.get(row, zeros).to(device) for row in range(len(limits))])

    def weights_of(norms: Tensor) -> Sequence[Tensor]:
        rows = (bounds / norms).clamp_(max=1).unbind()
        return rows * len(jacobian.parameters) if is_flat else rows

    blocks = {index: block.for_two_passes(dtype) for index, block in jacobian.blocks.items()}
    alone = [([index], block) for index, block in blocks.items()]
    groups = jacobian.packed(blocks, dtype, read_twice=True) if is_flat else alone
    own = {indices[0]: block.norms(dtype) for indices, block in groups}
    del blocks, alone

    # The pullbacks take the same samples together, so that each gradient is formed once.
    pullback_sums: dict[int, Tensor] = {}
    pieces = []
    size = sum(jacobian.parameters[i].nbytes for p in jacobian.pullbacks for i in p.indices)
    for samples in _blocks.spans(count, MAX_DENSE_BYTES // size) if size else ():
        dense_blocks: dict[int, DenseBlock] = {}
        for pullback in jacobian.pullbacks:
            dense_blocks |= pullback.blocks(pullback.indices, samples)
        parts = {index: part[samples] for index, part in own.items()}
        parts |= {index: dense.norms(dtype) for index, dense in dense_blocks.items()}
        pieces.append(norms_of(parts, samples.stop - samples.start))
        weights = weights_of(pieces[-1])
        for index, dense in dense_blocks.items():
            total = dense.weighted(weights[index].to(dense.device))
            if index in pullback_sums:
                total = pullback_sums[index].add_(total)
            pullback_sums[index] = total
        del dense_blocks, dense  # before the next are formed

    norms = _blocks.joined(pieces, 1) if pieces else norms_of(own, count)
    weights = weights_of(norms)
    totals = [([index], total) for index, total in pullback_sums.items()]
    for indices, block in groups:
        first = indices[0]
        totals.append((indices, _weighted(block, weights[first].to(block.device), own[first])))
    return totals, norms


def _weighted(block: JacobianBlock, weights: Tensor, norms: Tensor) -> Tensor:
    """`block.weighted`, with the gradients whose parts cancel made dense first."""
    uncancelled = block.uncancelled_norms(weights.dtype)
    if uncancelled is None or (cancels := _blocks.cancelling(norms, uncancelled)) is None:
        return block.weighted(weights)
    total = block.weighted(weights * ~cancels).reshape(-1)
    for samples, tile in block.by_samples(weights.dtype, cancels):
        total.addmv_(tile.T, (weights * cancels)[samples])
    return total
