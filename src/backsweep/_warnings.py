"""The library's own kinds of warning."""

import sys
import warnings
from types import FrameType

_LIBRARIES = "backsweep", "torch", "contextlib"


class SlowPathWarning(UserWarning):
    """The result is right, but a slower way gave it. The message says why.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=bs.SlowPathWarning):
        ...     output, _ = bs.nn.GRU(3, 4)(torch.randn(5, 2, 3))  # It is fast, or it raises.
    """


def warn_slow_path(message: str) -> None:
    """Warn at the user's own line. Python shows a message once a line, so one of ours would hide
    it from every later caller."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while (
        frame and frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SlowPathWarning, stacklevel=level)
