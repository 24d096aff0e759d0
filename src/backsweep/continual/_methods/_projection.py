"""Project `.grad` onto the cone of directions that oppose none of some reference gradients.

With the references as the rows of `R`, the projection of `g` is `g + v @ R`, where `v >= 0`
minimises `v R Rᵀ v / 2 + v R g`. That is the quadratic program of `descent`'s `DualProj`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from backsweep.descent._quadratic._host import minimise_nonnegative
from backsweep.descent._weighting import NormalisedGramian
from backsweep.kernels import send
from backsweep.per_sample.jacobian._blocks import widened
from backsweep.per_sample.jacobian._real_view import as_real, from_real


@torch.no_grad()
def project(pairs: Sequence[tuple[Tensor, Tensor]]) -> bool:
    """Return whether `.grad` changed, given each parameter with its K references, [K, ...]."""
    pairs = [(p, as_real(r).reshape(len(r), -1)) for p, r in pairs if p.numel()]
    if not pairs:
        return False
    device = pairs[0][1].device
    largest = torch.stack([r.abs().amax(1, keepdim=True).to(device) for _, r in pairs]).amax(0)
    scales = largest.masked_fill(largest == 0, 1)
    pairs = [(p, r / scales.to(r.device)) for p, r in pairs]  # Their squares must not underflow.
    # One wait for the device serves all the products.
    products = torch.stack([_products(p, r).to(device) for p, r in pairs]).sum(0).cpu().double()
    gramian, agreement = products[:, :-1], products[:, -1]
    if not gramian.isfinite().all():
        raise ValueError("The memory's gradient is not finite. Skip this step.")
    # An overflow stays as it is, for a GradScaler to see.
    if not (agreement.isfinite().all() and (agreement < 0).any()):
        return False
    weights = _weights(gramian, agreement).unsqueeze(1)
    for parameter, references in pairs:
        change = (send(weights, references.device, references.dtype) * references).sum(0)
        change = from_real(change, parameter.shape, parameter.dtype)
        change = change.to(parameter.grad_dtype or parameter.dtype)
        if parameter.grad is None:
            parameter.grad = torch.empty_like(parameter, dtype=change.dtype).copy_(change)
        else:
            parameter.grad += change.to_sparse(1) if parameter.grad.is_sparse else change
    return True


def _products(parameter: Tensor, references: Tensor) -> Tensor:
    """Return the references' inner products, [K, K + 1]: with each other, and then with `.grad`."""
    if parameter.grad is None:
        gradient = torch.zeros_like(references[:1])
    else:
        gradient = widened(as_real(parameter.grad.to_dense())).reshape(1, -1)
    rows = torch.cat([references, gradient])
    if len(references) == 1:
        return (references * rows).sum(1).unsqueeze(0)
    rows = rows.double()  # References may be nearly dependent.
    return rows[:-1] @ rows.T


def _weights(gramian: Tensor, agreement: Tensor) -> Tensor:
    if len(gramian) == 1:
        return -agreement / gramian[0]
    references = NormalisedGramian(gramian, gramian.device)
    lengths = gramian.diagonal().sqrt().masked_fill(references.is_zero, 1)
    linear = (agreement / lengths).unsqueeze(0)
    return minimise_nonnegative(references.definite.matrix, linear)[0] / lengths
