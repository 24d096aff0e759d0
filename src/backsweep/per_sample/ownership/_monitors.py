"""Monitors of a node's cotangents, which sketch each token as a few random projections."""

import contextlib
import functools
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from backsweep import _torch
from backsweep.kernels import send
from backsweep.per_sample.jacobian._blocks import widened

Cotangents: TypeAlias = Sequence[Tensor | None]

_SKETCH = 4  # numbers that stand for a token
_FLAT = 2**14  # the most numbers in a token with several axes that one product sketches


class NodeMonitor:
    """A node whose cotangents are measured. By default it has one, whose rows are tokens."""

    # Whether its tokens are activations, so that samples seldom share one.
    takes_activations = True

    def __init__(self, node: Node) -> None:
        self.node = node
        self.begin(False)

    def tokens(self, values: Tensor) -> Tensor:
        """Turn a tensor shaped like the node's result into [N, ...]."""
        return values

    def sketch(self, cotangents: Cotangents) -> Tensor:
        """Return a fixed linear image of each token's cotangents, [few, tokens]."""
        assert cotangents[0] is not None
        return project(self.tokens(cotangents[0]))

    def begin(self, may_rescale: bool) -> None:
        """Forget all passes. For `may_rescale`, see `RowMonitor`."""
        self.may_rescale, self.has_rescaled = may_rescale, False
        self.cotangents: Cotangents = ()  # from the plain pass
        self.sketches: list[Tensor] = []  # from every pass
        self._versions: list[tuple[Tensor, int]] = []

    def observe(self, cotangents: Cotangents) -> None:
        if all(cotangent is None for cotangent in cotangents):
            return
        if not self.sketches:
            self.cotangents = cotangents
            self.guard(cotangents)
        self.sketches.append(self.sketch(cotangents))

    def guard(self, tensors: Cotangents) -> None:
        self._versions += [(t, _torch.version(t)) for t in tensors if t is not None]

    @property
    def is_intact(self) -> bool:
        """Whether no later node has overwritten what is held, as some fused kernels do."""
        return all(_torch.version(tensor) == seen for tensor, seen in self._versions)

    def hooks(self) -> contextlib.AbstractContextManager[object]:
        """Observe the node whenever it runs."""
        return self.node.register_prehook(self.observe)

    def roots(self) -> Sequence[tuple[GradientEdge, Tensor]]:
        """Return further edges for the next pass to start from, and their cotangents."""
        return ()


class ElementMonitor(NodeMonitor):
    """Any node. Nothing is known of its layout, so each element is a token."""

    def sketch(self, cotangents: Cotangents) -> Tensor:
        parts = [cotangent.reshape(1, -1) for cotangent in cotangents if cotangent is not None]
        if any(part.is_complex() for part in parts):
            parts = [torch.view_as_real((part + 0j).resolve_conj())[0].T for part in parts]
        return torch.cat([widened(part) for part in parts], 1)


class ChannelMonitor(NodeMonitor):
    """A batch norm. The numbers that share a statistic are a token."""

    def tokens(self, values: Tensor) -> Tensor:
        return values.transpose(0, 1).flatten(1)


class RowMonitor(NodeMonitor):
    """A costly node that treats the rows of a batch apart. Each row is a token.

    If a pass multiplies each row's cotangent by a factor, it multiplies the row's gradients by the
    same, so the node runs only in the plain pass. `Ownership` verifies that each row had such a
    factor, and otherwise repeats its passes without `may_rescale`.
    """

    def begin(self, may_rescale: bool) -> None:
        super().begin(may_rescale)
        self._pivots: tuple[Tensor, Tensor] | None = None

    def factors(self) -> Tensor:
        """Return what has multiplied each row in the latest pass, [rows]."""
        if self._pivots is None:
            places = self.sketches[0].abs().argmax(0, keepdim=True)
            plain = self.sketches[0].gather(0, places)
            self._pivots = places, plain.masked_fill_(plain == 0, 1)
        places, plain = self._pivots
        self.has_rescaled = True
        return self.sketches[-1].gather(0, places).div_(plain)[0]


def project(tokens: Tensor) -> Tensor:
    """Sketch `tokens` [N, ...], as [few, N]."""
    tokens = widened(tokens)
    like = tokens.dtype, tokens.device
    if tokens.ndim > 2:
        if tokens.numel() > _FLAT * len(tokens):  # Reduce the positions, and then the channels.
            tokens = tokens.flatten(2)
            tokens = tokens @ random_matrix(1, tokens.shape[2], *like)[0]
        tokens = tokens.flatten(1)
    return torch.mm(_projection(tokens.shape[1], *like), tokens.T)


@functools.lru_cache(128)
def _projection(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if width <= _SKETCH:
        return send(torch.eye(_SKETCH, width, dtype=dtype, device="cpu"), device)
    return random_matrix(_SKETCH, width, dtype, device)


@functools.lru_cache(64)
def random_matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)  # The user's stream is left alone.
    return send(torch.randn(rows, columns, generator=generator, device="cpu").to(dtype), device)


def magnitudes(values: Tensor, axes: int | tuple[int, ...]) -> Tensor:
    """Return the sum of magnitudes over the leading `axes` of some sketches."""
    if values.is_cpu:  # There the norm is several times slower.
        return values.abs().sum(axes)
    return torch.linalg.vector_norm(values, 1, axes)  # type: ignore[no-any-return]
