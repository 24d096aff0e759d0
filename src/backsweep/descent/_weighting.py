"""What the weightings share: checks, and a Gramian split into norms and cosines.

Working on cosines makes every tolerance relative, so no result depends on the gradients' scale.

The Gramian comes to the host in one transfer. The weightings take many small steps that depend on
values, and on a GPU each would wait for the device. Only their largest parts go back to it.
"""

import abc
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from backsweep.kernels import send


class NormalisedGramian:
    """What a Gramian says of its gradients, in float64 on the host.

    Args:
        device: where the Gramian came from.
    """

    def __init__(self, gramian: Tensor, device: torch.device) -> None:
        self.device = device
        self.count, self._precision = len(gramian), torch.finfo(gramian.dtype).eps
        self._gramian, self._lengths = gramian, gramian.diagonal().double().clamp(min=0).sqrt()
        self.is_zero = self._lengths == 0
        # A zero gradient is orthogonal to all, and gets a norm that it is safe to divide by.
        self.norms = (self._lengths / self._lengths.max()).masked_fill_(self.is_zero, 1)

    @functools.cached_property
    def cosines(self) -> Tensor:
        inverse = self._lengths.reciprocal().masked_fill_(self.is_zero, 0)
        cosines = self._gramian.double() * inverse * inverse.unsqueeze(1)
        return ((cosines + cosines.T) / 2).fill_diagonal_(1)

    @functools.cached_property
    def definite(self) -> "RidgedCosines":
        """The cosines, with the least on the diagonal that outweighs their rounding errors."""
        identity = torch.eye(self.count, dtype=torch.float64, device=self.cosines.device)
        ridge = max(self._precision, 1e-11)
        while ridge < 1:
            if not torch.linalg.cholesky_ex(self.cosines + ridge / 2 * identity).info:
                return RidgedCosines(self.cosines + ridge * identity, ridge)
            ridge *= 4
        raise ValueError(
            "gramian is not positive semidefinite, so it is not the Gramian of any gradients. "
            "Pass J @ J.T for a Jacobian J, or what bs.descent.gramian returns."
        )

    def mean(self) -> Tensor:
        return torch.full_like(self.norms, 1 / self.count)


class RidgedCosines(NamedTuple):
    matrix: Tensor
    ridge: float


class Weighting(abc.ABC):
    """The base of the weightings here, for annotations. Yours can be any function of the Gramian.

    A weighting gives the weights `w` of the update `d = w @ J`, where row i of `J` is the gradient
    `g_i`. An update *conflicts* with `g_i` if `g_i @ d < 0`: a small step then raises that loss.

    Example:
        >>> weighting: bs.descent.Weighting = bs.descent.UPGrad()
        >>> weighting(torch.eye(2))
        tensor([0.5000, 0.5000])
    """

    _MOST_OBJECTIVES = 4096

    def __call__(self, gramian: Tensor) -> Tensor:
        """Return the weights, [m], in the Gramian's dtype and on its device.

        Args:
            gramian: `J @ J.T`, [m, m].

        Raises:
            ValueError: if it is not square and finite, or is too large or indefinite to solve with.
        """
        if not (isinstance(gramian, Tensor) and gramian.is_floating_point()):
            found = gramian.dtype if isinstance(gramian, Tensor) else type(gramian).__name__
            raise TypeError(f"gramian must be a floating-point tensor, but it is a {found}.")
        if gramian.ndim != 2 or not 0 < gramian.shape[0] == gramian.shape[1]:
            raise ValueError(
                f"gramian has shape {list(gramian.shape)}, but must be square and not empty. "
                "For a Jacobian J, pass J @ J.T."
            )
        self._check_count(len(gramian))
        if (weights := self._on_host(gramian.detach())) is None:
            raise ValueError("gramian is not finite. Form it in float64, or skip this batch.")
        return send(weights, gramian.device)

    def _check_count(self, count: int) -> None:
        """Raise unless this weighting can serve `count` objectives."""
        if count > self._MOST_OBJECTIVES:
            raise ValueError(
                f"There are {count} objectives, but {type(self).__name__} takes at most "
                f"{self._MOST_OBJECTIVES}. Use a smaller batch, or average the losses in groups."
            )

    @abc.abstractmethod
    def _on_host(self, gramian: Tensor) -> Tensor | None:
        """Return the weights on the CPU, or None if `gramian` is not finite."""

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"{type(self).__name__}({', '.join(options)})"


class CosineWeighting(Weighting):
    """A weighting that works on the gradients' norms and cosines."""

    def _on_host(self, gramian: Tensor) -> Tensor | None:
        fetched = gramian.cpu()
        if not fetched.isfinite().all():
            return None
        return self._weights(NormalisedGramian(fetched, gramian.device)).to(gramian.dtype)

    @abc.abstractmethod
    def _weights(self, gradients: NormalisedGramian) -> Tensor: ...


class Mean(Weighting):
    """The mean of the gradients, `w_i = 1 / m`: ordinary descent on the mean loss, as a baseline.

    Example:
        >>> J = torch.tensor([[-4.0, 1, 1], [6, 1, 1]])
        >>> bs.descent.Mean()(J @ J.T) @ J
        tensor([1., 1., 1.])
    """

    def _check_count(self, count: int) -> None:
        pass

    def _on_host(self, gramian: Tensor) -> Tensor | None:
        # The Gramian, which may be gigabytes, stays where it is.
        count = len(gramian)
        weights = torch.full([count], 1 / count, dtype=gramian.dtype, device="cpu")
        return weights if gramian.isfinite().all() else None
