"""UPGrad and DualProj: projections onto the cone of updates that conflict with no gradient.

The projection of `u @ J` is `v @ J`, where `v` minimises `v G v` subject to `v >= u`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from backsweep.descent._quadratic._gpu import minimise_with
from backsweep.descent._weighting import CosineWeighting, NormalisedGramian


class _DualConeWeighting(CosineWeighting):
    def __init__(self, pref_vector: Tensor | Sequence[float] | None = None) -> None:
        self.pref_vector = None
        if pref_vector is not None:
            vector = torch.as_tensor(pref_vector, dtype=torch.float64, device="cpu").detach()
            self.pref_vector = vector
            if vector.ndim != 1 or not ((vector >= 0) & vector.isfinite()).all():
                raise ValueError(
                    "pref_vector must hold one finite number for each objective, none below zero, "
                    f"but it is {vector.tolist()}."
                )

    def _check_count(self, count: int) -> None:
        super()._check_count(count)
        if self.pref_vector is not None and len(self.pref_vector) != count:
            raise ValueError(
                f"pref_vector has {len(self.pref_vector)} entries, but there are {count} "
                "objectives. Give one for each, or leave it out for equal ones."
            )

    def _preferences(self, gradients: NormalisedGramian) -> Tensor:
        if self.pref_vector is None:
            return gradients.mean()
        return self.pref_vector.to(gradients.norms)


class UPGrad(_DualConeWeighting):
    """Unconflicting projection of gradients: `d = sum_i pref_vector[i] * project(g_i)`.

    `project` gives the nearest vector that conflicts with no gradient. So neither does `d`, and it
    scales linearly with each gradient. Try this weighting first. It takes up to 2,048 losses.

    Example:
        >>> J = torch.tensor([[-4.0, 1, 1], [6, 1, 1]])
        >>> bs.descent.UPGrad()(J @ J.T) @ J
        tensor([0.2924, 1.9006, 1.9006])

    Args:
        pref_vector: [m], the weights of the projections; by default 1 / m each.

    References:
        Quinton and Rey, "Jacobian Descent for Multi-Objective Optimization", arXiv, 2024.
    """

    _MOST_OBJECTIVES = 2048  # It solves a program for each: twice as many take ten times as long.

    def _weights(self, gradients: NormalisedGramian) -> Tensor:
        preferences, norms = self._preferences(gradients), gradients.norms
        corrections = minimise_with(gradients.device, gradients.definite.matrix, gradients.cosines)
        return preferences + (preferences * norms) @ corrections / norms


class DualProj(_DualConeWeighting):
    """The vector nearest to the mean gradient, `pref_vector @ J`, that conflicts with no gradient.

    It solves one quadratic program where `UPGrad` solves m, so it suits many losses.

    Example:
        >>> J = torch.tensor([[-4.0, 1, 1], [6, 1, 1]])
        >>> bs.descent.DualProj()(J @ J.T) @ J
        tensor([0.5556, 1.1111, 1.1111])

    Args:
        pref_vector: [m], the weights of the mean; by default 1 / m each.

    References:
        Lopez-Paz and Ranzato, "Gradient Episodic Memory for Continual Learning", NeurIPS, 2017.
    """

    def _weights(self, gradients: NormalisedGramian) -> Tensor:
        preferences, norms = self._preferences(gradients), gradients.norms
        agreement = ((preferences * norms) @ gradients.cosines).unsqueeze(0)
        correction = minimise_with(gradients.device, gradients.definite.matrix, agreement)[0]
        return preferences + correction / norms
