"""Which sample owns each token of some nodes: the one whose loss alone sends it a cotangent.

Sizes cannot tell: T may equal B, rows may be packed or flattened, and a loss may couple them. So
the losses are differentiated a few times, without any weight gradient: once as they are, and then
each multiplied by a code of its own. A token that only sample i reaches has its cotangent
multiplied by exactly the code of i. A token that several reach matches no code.

Codes are signed powers of two, which commute with rounding, so the test is sharp in any precision.
A large code could mask a small one, so a second pass has them in the opposite order. A large
gradient could mask a small one too, so if they differ much, a last pass makes them equal.

Some backward passes round differently at each scale, or overflow at the largest codes. So a token
that matches no code has a second test, in `_group_testing.py`.

The device reduces each token to a few numbers, and the host decides. That is one wait, and another
if the samples are unequal.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from backsweep.kernels import send
from backsweep.per_sample._graph import LossGraph
from backsweep.per_sample._readback import Array, Readback, fetch
from backsweep.per_sample.ownership._codes import Codes, CodeTest, loss_factors
from backsweep.per_sample.ownership._group_testing import GroupTest, sperner_family
from backsweep.per_sample.ownership._monitors import NodeMonitor
from backsweep.per_sample.ownership._passes import Pass, observing
from backsweep.per_sample.ownership._precision import Precision

_UNEQUAL = 64  # the ratio of two samples' cotangents at which one might hide the other
_NEARLY = 1e-3  # the relative error at which tokens that match no code may yet have owners


class Ownership:
    """The outcome of the passes over `graph`, as seen by `monitors`.

    Args:
        readback: has requests that the first wait will serve too.

    Attributes:
        scales: the size of each sample's largest cotangent, roughly.
    """

    def __init__(
        self, graph: LossGraph, monitors: Sequence[NodeMonitor], readback: Readback | None = None
    ) -> None:
        self._monitors, self._losses = monitors, graph.losses
        self._precision, self._readback = Precision.of(graph), readback or Readback()
        self._codes = Codes.of(len(graph.losses), self._precision.levels)
        with observing(graph, monitors) as run, np.errstate(all="ignore"):
            if not self._measure(run, may_rescale=True):
                self._measure(run, may_rescale=False)
            failed = [m for m in monitors if m.sketches and m not in self._owners]
            if any(map(self._needs_group_test, failed)) and self.largest < math.inf:
                self._test_groups(failed, run)

    def owners(self, monitor: NodeMonitor) -> Array | None:
        """Return the sample of each token that `monitor` saw, or None if samples share any."""
        return self._owners.get(monitor) if monitor.is_intact else None

    @functools.cached_property
    def largest(self) -> float:
        """The largest plain cotangent anywhere, roughly. It is infinite if any is not finite."""
        others = [m.sketches[0] for m in self._monitors if m.sketches and m not in self._test_of]
        plain = [test.sizes[0] for test in self._tests] + [abs(p) for p in fetch(*others)]
        sizes = [float(each.max(initial=0)) for each in plain]
        return max(sizes, default=0.0) if all(map(math.isfinite, sizes)) else math.inf

    def _measure(self, run: Pass, may_rescale: bool) -> bool:
        """Find owners by their codes. Return False if a node was rescaled that could not be."""
        losses = self._losses
        for monitor in self._monitors:
            monitor.begin(may_rescale)
        for factors in loss_factors(self._codes, losses.dtype, losses.device).clone():
            run(factors)
        self._decode()
        rescaled = [monitor for monitor in self._monitors if monitor.has_rescaled]
        if not all(monitor in self._exact and monitor.is_intact for monitor in rescaled):
            return False
        if (equalisers := self._equalisers()) is not None:
            run(send(equalisers.copy(), losses.device, losses.dtype))
            self._confirm(equalisers)
        return all(monitor in self._exact and monitor.is_intact for monitor in rescaled)

    def _decode(self) -> None:
        alike = defaultdict(list)
        for monitor in self._monitors:
            if len(monitor.sketches) == self._codes.passes:
                plain = monitor.sketches[0]
                alike[plain.shape[0], plain.dtype, plain.device].append(monitor)
        options = self._codes, self._precision.tolerance, self._readback
        self._tests = [CodeTest(monitors, *options) for monitors in alike.values()]
        self._readback.wait()
        vars(self).pop("largest", None)
        self._test_of = {monitor: test for test in self._tests for monitor in test.spans}
        self._owners: dict[NodeMonitor, Array] = {}
        self._exact: set[NodeMonitor] = set()  # those whose every token has matched a code
        for test in self._tests:
            all_match = test.matched.all()
            for monitor, span in test.spans.items():
                if all_match or test.matched[span].all():
                    self._exact.add(monitor)
                elif not (test.matched[span] | self._negligible(monitor)).all():
                    continue
                self._owners[monitor] = test.owners[span]
        self.scales = self._scales()

    def _equalisers(self) -> Array | None:
        """Return powers of two that give all samples cotangents of one size, if they need any."""
        if self._precision.headroom == 1 or not self._owners:
            return None
        if not _UNEQUAL * self.scales.min() < (largest := self.scales.max()) < math.inf:
            return None
        ratios = np.minimum(largest / self.scales, self._precision.headroom)
        return np.exp2(np.log2(ratios).round())  # type: ignore[no-any-return]

    def _scales(self) -> Array:
        scales = np.zeros(self._codes.samples + 1)  # The last is NO_OWNER's.
        for test in self._tests:
            is_whole = all(monitor in self._owners for monitor in test.spans)
            spans = [span for monitor, span in test.spans.items() if monitor in self._owners]
            own = np.zeros_like(scales, test.sizes.dtype)
            for span in [slice(None)] if is_whole else spans:
                np.maximum.at(own, test.owners[span], test.sizes[0, span])
            scales = np.maximum(scales, own)
        return scales[:-1]

    def _confirm(self, equalisers: Array) -> None:
        """Drop the owners that the latest pass, which had `equalisers`, does not agree with."""
        factors = [np.append(equalisers, 0)[test.owners] for test in self._tests]
        found = fetch(*map(CodeTest.errors_of_latest, self._tests, factors))
        for test, of_token, errors in zip(self._tests, factors, found, strict=True):
            sizes = test.sizes[0] * of_token
            excess = errors - sizes * self._precision.tolerance
            for monitor, span in () if (excess <= 0).all() else test.spans.items():
                if (excess[span] <= 0).all():
                    continue
                self._exact.discard(monitor)
                is_noise = excess[span] <= test.format.eps * sizes[span].max()
                underflowed = test.sizes[0, span] <= self._underflow(test.format)
                if not (is_noise | (underflowed & np.isfinite(errors[span]))).all():
                    self._owners.pop(monitor, None)

    def _needs_group_test(self, monitor: NodeMonitor) -> bool:
        """Whether samples may not share the tokens of `monitor`, although they matched no code."""
        if monitor.takes_activations or (test := self._test_of.get(monitor)) is None:
            return monitor.takes_activations
        sizes, errors = test.sizes[:, test.spans[monitor]], test.errors[test.spans[monitor]]
        mean = np.minimum(errors / (len(sizes) - 1), sizes[0]).sum() / sizes[0].sum()
        return not np.isfinite(sizes).all() or bool(mean < max(_NEARLY, self._precision.drift))

    def _test_groups(self, failed: Sequence[NodeMonitor], run: Pass) -> None:
        """Find by group testing the owners of those `failed` whose tokens each have one."""
        losses, readback, tests = self._losses, Readback(), dict[NodeMonitor, GroupTest]()
        family = sperner_family(len(losses))
        numbers = np.arange(int(family[-1]).bit_length())
        factors = send(family >> numbers[:, None] & 1, losses.device, losses.dtype)
        for monitor in failed:
            underflow = self._underflow(torch.finfo((plain := monitor.sketches[0]).dtype))
            tests[monitor] = GroupTest(plain, self._precision.drift, underflow, readback)
        for number, row in enumerate(factors):
            for monitor in self._monitors:
                monitor.may_rescale = False
                del monitor.sketches[1:]
            run(row)
            tests = {monitor: test for monitor, test in tests.items() if len(monitor.sketches) == 2}
            for monitor, test in tests.items():
                test.observe(number, monitor.sketches[1])
            if number in (0, numbers[-1]):  # Most sharing shows at once.
                readback.wait()
            if not (tests := {monitor: test for monitor, test in tests.items() if test.may_pass}):
                break
        for monitor, test in tests.items():
            if (owners := test.owners(family)) is not None:
                self._owners[monitor] = owners

    def _underflow(self, precision: torch.finfo) -> float:
        """Return the size below which a cotangent may have lost digits on its way."""
        return float(min(precision.tiny * 1e8, precision.eps * self.largest))

    def _negligible(self, monitor: NodeMonitor) -> Array:
        """Return which tokens are too small to measure: rounding noise, or near underflow."""
        test, digits = self._test_of[monitor], self._codes.digits
        sizes = test.sizes[:, test.spans[monitor]].astype(np.float64)
        plain, coded, mirrored = sizes[0], sizes[1 : 1 + digits], sizes[-digits:]
        if self.largest == math.inf:
            return np.zeros_like(plain, bool)
        # Contributions that cancel in the plain pass show in the coded ones.
        hidden = (np.sqrt(coded) * np.sqrt(mirrored)).max(0) / 2 ** ((self._codes.levels - 1) / 2)
        noise = max(test.format.eps * plain.max(), self._underflow(test.format))
        return np.maximum(plain, hidden) <= noise  # type: ignore[no-any-return]
