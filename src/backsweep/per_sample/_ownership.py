"""Find which sample owns each token's cotangent, by measuring it on the graph at hand.

Sizes cannot tell: T may equal B, rows may be packed or flattened, and a loss may couple them. So
the losses are differentiated a few times, without any weight gradient: once as they are, and then
each multiplied by a code of its own. A token that only sample i reaches has its cotangent
multiplied by exactly the code of i. A token that several reach matches no code.

Codes are signed powers of two, which commute with rounding, so the test is sharp in any precision.
A large code could drown a small one, so a second pass has them in the opposite order. A large
gradient could drown a small one too, so if they differ much, a last pass makes them equal.

Some backward passes round differently at each scale, or overflow at the largest codes. So a token
that matches no code has a second test, in which each loss is either left as it is or left out. That
takes more passes, but asks only that zeros give zeros.
"""

import abc
import contextlib
import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from backsweep import _torch_private
from backsweep.per_sample._graph import Graph, kind_of
from backsweep.per_sample._owners import NOBODY, by_owner

Cotangents: TypeAlias = Sequence[Tensor | None]

_LEVELS = 64  # powers of two, which leaves float32 room for cotangents up to 1e19
_UNEQUAL = 64  # the ratio of two samples' cotangents at which one might hide the other
_NOISE = 16  # roundings of a sample's largest cotangent that may stray to another's tokens
_CANCELLED = 128  # roundings of the terms of a sum that may be left when they cancel
_SKETCH = 4  # numbers that stand for a token


class Watch(abc.ABC):
    """A node whose cotangents are measured."""

    # Whether its tokens are activations, so that samples seldom share one.
    takes_activations = True

    def __init__(self, node: Node) -> None:
        self.node = node
        self.begin(0.0)

    @abc.abstractmethod
    def sketch(self, cotangents: Cotangents) -> Tensor:
        """Return a fixed linear image of each token's cotangents, [tokens, few]."""

    def begin(self, tolerance: float) -> None:
        self.tolerance = tolerance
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
        self._versions += [(t, _torch_private.version(t)) for t in tensors if t is not None]

    @property
    def is_intact(self) -> bool:
        """Whether no later node has overwritten what is held, as some fused kernels do."""
        return all(_torch_private.version(tensor) == seen for tensor, seen in self._versions)

    def listening(self) -> contextlib.AbstractContextManager[object]:
        """Observe the node whenever it runs."""
        return self.node.register_prehook(self.observe)


class Elements(Watch):
    """Any node. Nothing is known of its layout, so each element is a token."""

    def sketch(self, cotangents: Cotangents) -> Tensor:
        parts = [cotangent.reshape(-1, 1) for cotangent in cotangents if cotangent is not None]
        if any(part.is_complex() for part in parts):
            parts = [torch.view_as_real((part + 0j).resolve_conj())[:, 0] for part in parts]
        return torch.cat(
            [part.to(torch.promote_types(part.dtype, torch.float32)) for part in parts]
        )


def project(tokens: Tensor) -> Tensor:
    """Sketch `tokens` [..., F] along its last axis."""
    tokens = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
    if tokens.shape[-1] <= _SKETCH:
        return tokens.clone()
    return tokens @ random_matrix(tokens.shape[-1], _SKETCH, tokens.dtype, tokens.device)


@functools.lru_cache(32)
def random_matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)  # The user's stream is left alone.
    return torch.randn(rows, columns, generator=generator, device="cpu").to(device, dtype)


def common_factors(plain: Tensor, coded: Tensor, tolerance: float) -> Tensor | None:
    """Return what multiplies each row of one sketch to give the other, if anything does."""
    sizes = plain.abs().sum(1)
    factors = ((coded * plain.sign()).sum(1) / sizes).nan_to_num_(0, 0, 0)
    errors = torch.addcmul(coded, plain, factors.unsqueeze(1), value=-1).abs_().sum(1)
    return factors if (errors <= sizes * factors.abs() * tolerance).all() else None


class _Codes(NamedTuple):
    """A sample's index, written in digits. A digit's low bit is a sign and the rest a power."""

    table: Tensor  # [passes, count]: ones, then each digit's codes, then their mirror images
    digits: int
    levels: int

    def decode(self, factors: Tensor) -> Tensor:
        """Return the sample whose codes are nearest to `factors` [digits, N]."""
        powers = factors.abs().log2_().round_().nan_to_num_(0).clamp_(0, self.levels - 1)
        digits = powers.long().mul_(2).add_(factors < 0)
        samples = digits[-1]
        for place in reversed(range(self.digits - 1)):
            samples = samples * (2 * self.levels) + digits[place]
        return samples.clamp_(max=self.table.shape[1] - 1)


@functools.lru_cache(32)
def _codes(count: int, most_levels: int, device: torch.device) -> _Codes:
    digits = next(d for d in range(1, 64) if (2 * most_levels) ** d >= count)
    levels = next(n for n in range(1, most_levels + 1) if (2 * n) ** digits >= count)
    samples = torch.arange(count, device="cpu")
    places = torch.stack([samples // (2 * levels) ** d % (2 * levels) for d in range(digits)])
    signs, powers = 1.0 - places % 2 * 2, places // 2
    rows = [torch.ones_like(signs[:1]), signs * 2.0**powers]
    if levels > 1:
        rows.append(signs * 2.0 ** (levels - 1 - powers))
    return _Codes(torch.cat(rows).to(device), digits, levels)


@functools.lru_cache(32)
def _halves(count: int, device: torch.device) -> Tensor:
    """Return a set of passes for each sample, as bits, in order. None contains another."""
    passes = next(n for n in itertools.count(2) if math.comb(n, n // 2) >= count)
    sets = itertools.islice(itertools.combinations(range(passes), passes // 2), count)
    return torch.tensor(sorted(sum(1 << n for n in each) for each in sets), device=device)


class _Presence:
    """In which passes each token of a watch has its plain cotangent, and in which it has none."""

    def __init__(self, plain: Tensor, tolerance: float, underflow: float) -> None:
        self.plain, self.sizes = plain, plain.abs().sum(1)
        self.tolerance, self.underflow = tolerance, underflow
        self.passes = torch.zeros_like(self.sizes, dtype=torch.long)
        self.errors = torch.zeros_like(self.sizes)

    def update(self, number: int, sketch: Tensor) -> bool:
        """Take in a pass, and return whether each token may still have one owner."""
        absent, present = sketch.abs().sum(1), (sketch - self.plain).abs_().sum(1)
        self.passes += (present < absent).long() << number
        self.errors = self.errors.maximum(absent.minimum(present - self.tolerance * self.sizes))
        return bool(self.errors.max() <= self._noise(self.sizes.max()))

    def owners(self, halves: Tensor) -> Tensor | None:
        owners = torch.searchsorted(halves, self.passes).clamp_(max=len(halves) - 1)
        owners.masked_fill_(halves[owners] != self.passes, NOBODY)
        scales = self.sizes.new_zeros(len(halves) + 1)
        scales.scatter_reduce_(0, owners + 1, self.sizes, "amax")
        # Terms that cancel, as those of a maximum subtracted from all logits, leave rounding noise.
        return (
            owners if max(self.errors.max(), scales[0]) <= self._noise(scales[1:].min()) else None
        )

    def _noise(self, size: Tensor) -> Tensor:
        return size * _NOISE * torch.finfo(size.dtype).eps + self.underflow


class Survey:
    """The outcome of the passes over `graph`, as seen by `watches`."""

    def __init__(self, graph: Graph, watches: Sequence[Watch]) -> None:
        dtypes = {out.dtype for node in graph.edges for out in _torch_private.outputs_of(node)}
        precisions = [torch.finfo(dtype) for dtype in dtypes if dtype.is_floating_point]
        # Only the order of atomic additions on a GPU makes the passes round differently.
        self._tolerance = max((2 if p.bits < 32 else 64) * p.eps for p in precisions)
        levels = _LEVELS if all(p.max > 2.0**127 for p in precisions) else 1
        self._codes = _codes(len(graph.losses), levels, graph.losses.device)
        self._watches, self._count = watches, len(graph.losses)
        for watch in watches:
            watch.begin(self._tolerance)
        with _observing(graph, watches) as run:
            for codes in self._codes.table:
                run(codes.to(graph.losses.dtype, copy=True))
            found = {watch: self._decode(watch) for watch in watches}
            self._owners = {watch: owners for watch, owners in found.items() if owners is not None}
            headroom = min(p.max for p in precisions) ** 0.625 if levels > 1 else 1
            if (equalisers := self._equalisers(headroom, graph.losses.device)) is not None:
                run(equalisers.to(graph.losses.dtype, copy=True))
                self._owners = {w: o for w, o in self._owners.items() if self._holds(w, equalisers)}
            failed = [w for w in watches if w.sketches and w not in self._owners]
            if any(map(self._is_doubtful, failed)) and self.largest < math.inf:
                self._retest(failed, run, graph.losses)

    def owners(self, watch: Watch) -> Tensor | None:
        """Return the sample of each token that `watch` saw, or None if samples share any."""
        return self._owners.get(watch) if watch.is_intact else None

    def _decode(self, watch: Watch) -> Tensor | None:
        if len(watch.sketches) != len(self._codes.table):
            return None
        sketches = torch.stack(watch.sketches)
        plain, coded = sketches[0], sketches[1:]
        totals = (sketches * plain.sign()).sum(2)
        sizes = totals[0]
        owners = self._codes.decode(totals[1 : 1 + self._codes.digits] / sizes)
        codes = self._codes.table[1:].to(sketches).index_select(1, owners)
        errors = (coded / codes.unsqueeze(2)).sub_(plain).abs_().sum((0, 2))
        matched = errors <= sizes * self._tolerance
        if not (matched.all() or (matched | self._negligible(sketches)).all()):
            return None
        return owners.masked_fill_(~matched | (sizes == 0), NOBODY)

    def _is_doubtful(self, watch: Watch) -> bool:
        """Whether samples may not share the tokens of `watch`, although they matched no code."""
        if watch.takes_activations or len(watch.sketches) < 2:
            return watch.takes_activations
        plain, coded = (sketch.double() for sketch in watch.sketches[:2])
        factors = (coded * plain).sum(1, keepdim=True) / plain.square().sum(1, keepdim=True)
        errors = (coded / factors.abs().log2_().round_().exp2_().copysign_(factors) - plain).abs_()
        return not coded.isfinite().all() or bool(errors.nansum() < plain.abs().sum() / 1000)

    def _retest(
        self, watches: Sequence[Watch], run: Callable[[Tensor], None], losses: Tensor
    ) -> None:
        """Find owners from passes that each leave out half of the samples."""
        halves = _halves(self._count, losses.device)
        plain = {watch: watch.sketches[0] for watch in watches}
        tests = {
            w: _Presence(p, self._tolerance, self._underflow(p.dtype)) for w, p in plain.items()
        }
        for number in range(int(halves[-1]).bit_length()):
            for watch in self._watches:
                del watch.sketches[1:]
            run((halves >> number & 1).to(losses.dtype))
            tests = {
                watch: test
                for watch, test in tests.items()
                if len(watch.sketches) == 2 and test.update(number, watch.sketches[1])
            }
            if not tests:
                return
        for watch, test in tests.items():
            if (owners := test.owners(halves.to(test.passes.device))) is not None:
                self._owners[watch] = owners

    def _equalisers(self, headroom: float, device: torch.device) -> Tensor | None:
        """Return powers of two that give all samples cotangents of one size, if they need any."""
        if headroom == 1 or not self._owners:
            return None
        owners = torch.cat([owners.to(device) for owners in self._owners.values()])
        sizes = torch.cat([watch.sketches[0].abs().sum(1).to(device) for watch in self._owners])
        scales = sizes.new_zeros(self._count + 1).scatter_reduce_(0, owners + 1, sizes, "amax")[1:]
        smallest, largest = torch.stack(scales.aminmax()).tolist()
        if not _UNEQUAL * smallest < largest < math.inf:
            return None
        return (scales.max() / scales).clamp_(max=headroom).log2_().round_().exp2_()

    def _holds(self, watch: Watch, codes: Tensor) -> bool:
        """Whether the last pass, which had `codes`, agrees with the owners found before it."""
        plain, coded = watch.sketches[0], watch.sketches[-1]
        expected = plain * by_owner(codes.to(plain), self._owners[watch]).unsqueeze(1)
        errors, sizes = (coded - expected).abs_().sum(1), expected.abs_().sum(1)
        allowed = sizes * self._tolerance + torch.finfo(plain.dtype).eps * sizes.max()
        underflowed = (plain.abs().amax(1) <= self._underflow(plain.dtype)) & errors.isfinite()
        return bool(((errors <= allowed) | underflowed).all())

    def _underflow(self, dtype: torch.dtype) -> float:
        """Return the size below which a cotangent may have lost digits on its way."""
        precision = torch.finfo(dtype)
        return float(min(precision.tiny * 1e8, precision.eps * self.largest))

    @functools.cached_property
    def largest(self) -> float:
        """The largest plain cotangent anywhere, roughly. It is infinite if any is not finite."""
        plain = [watch.sketches[0] for watch in self._watches if watch.sketches]
        sizes = [float(sketch.abs().max()) for sketch in plain if sketch.numel()]
        return max(sizes, default=0.0) if all(map(math.isfinite, sizes)) else math.inf

    def _negligible(self, sketches: Tensor) -> Tensor:
        """Return which tokens are too small to measure: rounding noise, or near underflow."""
        sizes, digits = sketches.abs().amax(2).double(), self._codes.digits
        plain, coded, mirrored = sizes[0], sizes[1 : 1 + digits], sizes[-digits:]
        # Contributions that cancel in the plain pass show in the coded ones.
        hidden = (coded.sqrt() * mirrored.sqrt()).amax(0) / 2.0 ** ((self._codes.levels - 1) / 2)
        if self.largest == math.inf:
            return torch.zeros_like(plain, dtype=torch.bool)
        noise = torch.finfo(sketches.dtype).eps * float(plain.max())
        return plain.maximum(hidden) <= max(noise, self._underflow(sketches.dtype))


@contextlib.contextmanager
def _observing(graph: Graph, watches: Sequence[Watch]) -> Iterator[Callable[[Tensor], None]]:
    """Yield a function that runs one pass, no further upstream than the last watched node."""
    below = graph.downstream_of([watch.node for watch in watches])
    last: list[tuple[Watch, slice]] = []
    targets: list[GradientEdge] = []

    def run(codes: Tensor) -> None:
        captured = torch.autograd.grad(
            graph.losses, targets, codes, retain_graph=True, allow_unused=True
        )
        for watch, span in last:
            watch.observe(captured[span])

    with contextlib.ExitStack() as stack:
        for watch in watches:
            if any(child in below for child, _ in graph.edges[watch.node]):
                stack.enter_context(watch.listening())
            else:
                outputs = len(_torch_private.outputs_of(watch.node))
                last.append((watch, slice(len(targets), len(targets) + outputs)))
                targets += [GradientEdge(watch.node, number) for number in range(outputs)]
        for node, edges in graph.edges.items():
            if kind_of(node) == "Logcumsumexp":
                _normalise_scan(node, stack)
            elif kind_of(node) == "Sub" and len(edges) == 2 and _is_extreme(edges[1][0]):
                stack.enter_context(node.register_hook(_drop_cancelled_shift))
        yield run


def _is_extreme(node: Node | None) -> bool:
    """Whether `node` is a maximum or a minimum that gives one number."""
    if node is None or kind_of(node) not in ("Max", "Amax", "Min", "Amin"):
        return False
    return math.prod(_torch_private.outputs_of(node)[0].shape) == 1


def _drop_cancelled_shift(gradients: Cotangents, cotangents: Cotangents) -> Cotangents | None:
    """Zero the gradient of the maximum in `a - a.max()` if only rounding is left of it."""
    shift, terms = gradients[1], cotangents[0]
    if shift is None or terms is None or (precision := torch.finfo(terms.dtype)).bits < 32:
        return None
    noise = _CANCELLED * precision.eps * terms.abs().sum()
    return gradients[0], shift.masked_fill(shift.abs() < noise, 0)


def _normalise_scan(node: Node, stack: contextlib.ExitStack) -> None:
    """Have a `logcumsumexp`, which takes the log of its cotangent, round alike at every scale."""
    try:
        # A negative axis is shown without its sign.
        axis, scales = ctypes.c_int64(_torch_private.saved(node, "dim")).value, []
    except AttributeError:  # The second test will serve.
        return

    def divide(cotangents: Cotangents) -> Cotangents | None:
        if (cotangent := cotangents[0]) is None or not cotangent.numel():
            return None
        scale = cotangent.abs().amax(axis, keepdim=True)
        scales.append(scale.masked_fill_(scale == 0, 1))
        return (cotangent / scale,)

    stack.enter_context(node.register_prehook(divide))
    stack.enter_context(node.register_hook(lambda g, _: (g[0] * scales.pop(),) if scales else None))
