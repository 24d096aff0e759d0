"""How far the passes over a graph may differ by rounding, and how large their codes may be."""

from typing import NamedTuple

import torch

from backsweep._devices import is_cuda, multiplies_in_tf32
from backsweep._torch import outputs_of
from backsweep.per_sample._graph import LossGraph, kind_of

_LEVELS = 64  # powers of two, which leaves float32 room for cotangents up to 1e19
_TF32_EPS = 2.0**-10
_CUDNN = "Convolution", "CudnnRnn"
_DRIFT = 16  # roundings by which two runs of a deep backward pass may come apart


class Precision(NamedTuple):
    tolerance: float  # the relative error with which a token may match a code
    drift: float  # the relative difference between two runs of one pass
    levels: int  # the powers of two that codes may take
    headroom: float  # the largest factor for a small sample's loss

    @classmethod
    def of(cls, graph: LossGraph) -> "Precision":
        kinds = {(out.dtype, out.device) for node in graph.edges for out in outputs_of(node)}
        kinds = {(dtype.to_real(), device) for dtype, device in kinds}
        formats = [torch.finfo(dtype) for dtype, _ in kinds if dtype.is_floating_point]
        # Only the order of atomic additions on a GPU makes the passes round differently.
        tolerance = max((2 if each.bits < 32 else 64) * each.eps for each in formats)
        # Each later rounding to fewer digits may turn that difference into one of its own size.
        coarsest = [_coarsest(graph, *kind) for kind in kinds if is_cuda(kind[1])]
        drift = max([tolerance, *(_DRIFT * eps for eps in coarsest)])
        if (largest := min(each.max for each in formats)) <= 2.0**127:
            return cls(tolerance, drift, 1, 1)
        return cls(tolerance, drift, _LEVELS, largest**0.625)


def convolves_in_tf32(device: torch.device) -> bool:
    """Whether convolutions round float32 operands to TF32, as cuDNN's do by default."""
    return is_cuda(device) and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def _coarsest(graph: LossGraph, dtype: torch.dtype, device: torch.device) -> float:
    """Return the precision to which a GPU may round cotangents of `dtype`."""
    if dtype == torch.float32 and (
        multiplies_in_tf32()
        or (convolves_in_tf32(device) and any(kind_of(n) in _CUDNN for n in graph.edges))
    ):
        return _TF32_EPS
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0
