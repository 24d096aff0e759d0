"""Running one mode on one subject: as it is, for its errors, and in float64, for its values."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from torch.nn.attention import SDPBackend, sdpa_kernel

from backsweep.diagnosis._errors import NotApplicable, WrongValues
from backsweep.diagnosis.harness._fixture import Subject, set_up
from backsweep.diagnosis.harness._isolation import mha_fast_path
from backsweep.diagnosis.modes._definitions import GradientMode

# Errors that state a known limit of a sound model.
_LIMITS = {
    "adjoints give first derivatives": "this adjoint is first order; leave sensitivity= out",
    "Expected more than 1 value per channel": "batch norm needs more than one sample",
    "data-dependent control flow": "it branches on values, which vmap forbids; use bs.record",
    ".item() on a Tensor": "it reads values, which vmap forbids; use bs.record",
    "same randomness": "it samples from its activations, which vmap forbids; use bs.record",
    "dynamic shape": "shapes depend on values, which vmap forbids; use bs.record",
}


class Outcome(NamedTuple):
    error: Exception | None = None
    note: str = ""
    skipped: Sequence[tuple[str, str]] = ()  # what went unchecked, and why

    @property
    def is_failure(self) -> bool:
        return not (self.error is None or isinstance(self.error, NotApplicable))


# PyTorch's fused attention lacks some modes: a sign of that, its switch, and how to say it.
_WORKAROUNDS = [
    ("_nested_tensor_from_mask", lambda: mha_fast_path(False), "mha.set_fastpath_enabled(False)"),
    ("scaled_dot_product", lambda: sdpa_kernel(SDPBackend.MATH), "sdpa_kernel(SDPBackend.MATH)"),
]


def run_mode(subject: Subject, mode: GradientMode) -> Outcome:
    outcome, used = _run_and_verify(subject, mode), []
    with contextlib.ExitStack() as stack:
        for pattern, workaround, name in _WORKAROUNDS:
            if outcome.is_failure and pattern in str(outcome.error):
                stack.enter_context(workaround())
                outcome = _run_and_verify(subject, mode)
                used.append(name)
    return outcome._replace(note=f"only with {' and '.join(used)}") if used else outcome


def _run_and_verify(subject: Subject, mode: GradientMode) -> Outcome:
    outcome = _run(subject, mode)
    if outcome.error is not None or not mode.is_run_twice:
        return outcome
    outcome = _run(subject, mode, in_float64=True, is_measured=True)
    if isinstance(outcome.error, WrongValues | NotApplicable | None):
        return outcome
    outcome = _run(subject, mode, is_measured=True)
    return outcome._replace(note="to 5% only, as it raises in float64")


def _run(
    subject: Subject, mode: GradientMode, in_float64: bool = False, is_measured: bool = False
) -> Outcome:
    try:
        with set_up(subject, bool(mode.training), in_float64, is_measured) as fixture:
            if not (fixture.variables and fixture.scales):
                raise NotApplicable("nothing here has a gradient")
            mode.run(fixture)
    except Exception as error:
        limit = next((text for pattern, text in _LIMITS.items() if pattern in str(error)), None)
        return Outcome(NotApplicable(limit) if limit else error.with_traceback(None))
    options = sorted(fixture.measuring.turned_off) if fixture.measuring else []
    cause = "It was turned off, since with it a gradient is not meant to be the derivative."
    return Outcome(skipped=[*fixture.skipped.items(), *((option, cause) for option in options)])
