"""One mode on one subject, and what came of it."""

from typing import NamedTuple

from torch.nn.attention import SDPBackend, sdpa_kernel

from backsweep.diagnosis._modes import Mode
from backsweep.diagnosis._trial import NotApplicable, Subject, WrongValues, prepare

# Errors that state a known limit of a sound model.
_LIMITS = {
    "Adjoints give first derivatives": "an adjoint is first order; use bs.ode.Backprop()",
    "Expected more than 1 value per channel": "batch norm needs more than one sample",
    "data-dependent control flow": "it branches on values, which vmap forbids; use bs.record",
    ".item() on a Tensor": "it reads values, which vmap forbids; use bs.record",
    "dynamic shape": "shapes depend on values, which vmap forbids; use bs.record",
}


class Outcome(NamedTuple):
    error: Exception | None = None
    note: str = ""

    @property
    def is_failure(self) -> bool:
        return not (self.error is None or isinstance(self.error, NotApplicable))


def attempt(subject: Subject, mode: Mode) -> Outcome:
    outcome = _attempt(subject, mode)
    if outcome.is_failure and "scaled_dot_product" in str(outcome.error):
        with sdpa_kernel(SDPBackend.MATH):
            outcome = _attempt(subject, mode)
        return outcome._replace(note="only inside sdpa_kernel(SDPBackend.MATH)")
    return outcome


def _attempt(subject: Subject, mode: Mode) -> Outcome:
    error = _run(subject, mode, in_float64=False)
    if error is not None or not mode.is_run_twice:
        return Outcome(error)
    error = _run(subject, mode, in_float64=True)
    if error is None or isinstance(error, WrongValues | NotApplicable):
        return Outcome(error)
    error = _run(subject, mode, in_float64=False, is_measured=True)
    return Outcome(error, "to 5% only, as it raises in float64")


def _run(
    subject: Subject, mode: Mode, in_float64: bool, is_measured: bool = False
) -> Exception | None:
    try:
        with prepare(subject, bool(mode.training), in_float64) as trial:
            if not (trial.variables and trial.scales):
                raise NotApplicable("nothing here has a gradient")
            mode.run(trial.but(is_measured=True) if is_measured else trial)
    except Exception as error:
        limit = next((text for sign, text in _LIMITS.items() if sign in str(error)), None)
        return NotApplicable(limit) if limit else error.with_traceback(None)
    return None
