"""UPGrad and DualProj: projections onto the cone of updates that conflict with no gradient.

Quinton and Rey, "Jacobian Descent for Multi-Objective Optimization", 2024. DualProj is after
Lopez-Paz and Ranzato, "Gradient Episodic Memory for Continual Learning", 2017.

The projection of `u @ J` is `v @ J`, where `v` minimises `v G v` subject to `v >= u`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from backsweep.descent._quadratic._gpu import minimise_with
from backsweep.descent._weighting import CosineWeighting, Gradients


class _Preferring(CosineWeighting):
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

    def check_count(self, count: int) -> None:
        super().check_count(count)
        if self.pref_vector is not None and len(self.pref_vector) != count:
            raise ValueError(
                f"pref_vector has {len(self.pref_vector)} entries, but there are {count} "
                "objectives. Give one for each, or leave it out for equal ones."
            )

    def _preferences(self, gradients: Gradients) -> Tensor:
        if self.pref_vector is None:
            return gradients.mean()
        return self.pref_vector.to(gradients.norms)


class UPGrad(_Preferring):
    """Project each gradient so that it conflicts with none, and take the mean of the projections.

    The update conflicts with no objective, and scales linearly with each gradient.

    Args:
        pref_vector: [m], the weights of the projections; by default 1 / m each.
    """

    _MOST_OBJECTIVES = 2048  # It solves a program for each: twice as many take ten times as long.

    def _weights(self, gradients: Gradients) -> Tensor:
        preferences, norms = self._preferences(gradients), gradients.norms
        corrections = minimise_with(gradients.device, gradients.definite.matrix, gradients.cosines)
        return preferences + (preferences * norms) @ corrections / norms


class DualProj(_Preferring):
    """Take the mean gradient, and project it so that it conflicts with no gradient.

    Args:
        pref_vector: [m], the weights of the mean; by default 1 / m each.
    """

    def _weights(self, gradients: Gradients) -> Tensor:
        preferences, norms = self._preferences(gradients), gradients.norms
        agreement = ((preferences * norms) @ gradients.cosines).unsqueeze(0)
        correction = minimise_with(gradients.device, gradients.definite.matrix, agreement)[0]
        return preferences + correction / norms
