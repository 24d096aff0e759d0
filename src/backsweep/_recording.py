"""Whether a tape will read the graph that is being built."""

import contextlib
import contextvars
from collections.abc import Iterator

is_recording = contextvars.ContextVar("is_recording", default=False)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    token = is_recording.set(True)
    try:
        yield
    finally:
        is_recording.reset(token)
