"""The tangent's direction: a hash, and no random stream, that eager and compiled solves share.

Its entries are scaled, so that no parameter's sensitivity hides another's. In `a * cos(5 t) - k *
u` with `u` near 1000, `k` moves the field a thousand times as much as `a` does, and steps that suit
the sum pass over the cosine. CVODES asks its user for such scales, as `pbar`. Here they are
measured, at a few points of a first solve without a tangent.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep._dynamo import force_eager
from backsweep.ode._autodiff._perturbation import Perturbation, is_differentiated
from backsweep.ode._autodiff._row_derivatives import Substitution, row_gradients
from backsweep.ode._host_sync import joined, largest
from backsweep.ode._indexing import RowFunction

POINTS = 4
_FEW = 8  # numbers, which have a scale each. Among more, only large influences are evened out.
_LEAST = 1e-2  # A smaller influence may be one that the points have missed.

Scales: TypeAlias = dict[int, tuple[Tensor, Tensor]]  # by id: a tensor, and its scale


class FieldPoint(NamedTuple):
    field: RowFunction
    t: Tensor
    u: Tensor


def direction(shape: Sequence[int], seed: int, like: Tensor) -> Tensor:
    """Return entries of either sign and of size 1/2 to 1, in the dtype and device of `like`."""
    places = torch.arange(math.prod(shape), dtype=torch.float64, device=like.device)
    draws = (places.mul(math.pi**2).add(1 + seed * math.e**4).sin() * 10_007).frac()
    scale = 0.3 + 0.4j if like.is_complex() else 0.5
    return ((draws + draws.sign()) * scale).to(like.dtype).view(tuple(shape))


def factors(outputs: int, inputs: int, seed: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return a matrix's direction, of rank one. It moves a product about as much as a bias does."""
    first = -2 * seed
    return direction([outputs], first, like), direction([inputs], first + 1, like) / inputs**0.5


def may_hide(uses_time: bool, trained: Sequence[Tensor]) -> bool:
    """Whether a parameter may act on a time scale that the state does not show."""
    trained = [each for each in trained if each.layout == torch.strided]
    if sum(each.numel() for each in trained) < 2:
        return False
    with torch.no_grad():
        return uses_time or not largest(joined(trained, trained[0].device).all(1))[0]


def scale_for(influence: Tensor, u: Tensor, count: int) -> Tensor:
    """Return the scale of `count` numbers that move the field by `influence` near states `u`."""
    influence = influence.nan_to_num(0, 0, 0)
    rounding = torch.finfo(u.dtype).eps * u.abs().nan_to_num(0, 0, 0).amax().to(influence)
    least = torch.maximum(1e4 * rounding, influence.amax() * (count > _FEW)).clamp(_LEAST, 1)
    size = torch.maximum(influence, least)
    # One near 1 is left alone, so that most eager and compiled solves take the same steps.
    return torch.where((influence > 0) & ((size < 0.25) | (size > 2)), 1 / size, 1)


def measure_scales(points: Sequence[FieldPoint]) -> Scales:
    """Return the scales of the differentiated tensors that the points' fields capture."""
    found: Scales = {}
    with force_eager():
        for seed, point in enumerate(points):
            for tensor, size in _influences(point, seed):
                _, earlier = found.get(id(tensor), (tensor, size))
                found[id(tensor)] = tensor, torch.maximum(size, earlier)
    states = torch.cat([point.u for point in points])
    return {key: (x, scale_for(size, states, x.numel())) for key, (x, size) in found.items()}


def _influences(point: FieldPoint, seed: int) -> Iterable[tuple[Tensor, Tensor]]:
    field, t, u = point
    with Perturbation(lambda tensor, _: tensor, [t, u], is_differentiated) as mode:
        field(t, u)
    tensors = [each for each in mode.captured if each.numel()]

    def projected(*copies: Tensor) -> Tensor:
        swaps = dict(zip(map(id, tensors), copies, strict=True))
        with Substitution(lambda tensor: swaps.get(id(tensor), tensor)):
            slope = field(t, u)
        return slope * direction(u.shape, seed, u)

    gradients = row_gradients(projected, *tensors)[1:] if tensors else []
    for tensor, gradient in zip(tensors, gradients, strict=True):
        rows = 1 if tensor.shape[:1] == u.shape[:1] else len(u)  # that share it
        # Under `vmap(grad)`, torch 2.14 fails in `to_dense` of a dense tensor.
        dense = gradient if gradient.layout == torch.strided else gradient.to_dense()
        yield tensor, dense.abs().nan_to_num(0, 0, 0) / rows**0.5
