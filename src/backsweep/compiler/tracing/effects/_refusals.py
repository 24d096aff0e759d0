"""What a function may reach that no snapshot can put back: clocks, entropy, files and C code."""

import datetime
import os
import time
from typing import NamedTuple


class Refusal(NamedTuple):
    """Stands for what acts outside the state that can be put back."""

    reason: str


_CLOCK, ENTROPY = (
    Refusal("it may read the clock"),
    Refusal("it may draw from the system's entropy"),
)
_CLOCKS = "time", "perf_counter", "monotonic", "process_time", "thread_time", "clock_gettime"
DATES = dict.fromkeys(["now", "utcnow", "today"], _CLOCK)
SET_CONTEXT = {"set": Refusal("it may set a context variable")}
WRITES_FILE = Refusal("it may write to a file")
PATH_WRITES = dict.fromkeys(["open", "write_text", "write_bytes"], WRITES_FILE)
REFUSED: dict[object, dict[str, Refusal]] = {  # by module
    time.__name__: {name + unit: _CLOCK for name in _CLOCKS for unit in ("", "_ns")},
    datetime.__name__: DATES,
    os.__name__: dict.fromkeys(["urandom", "getrandom"], ENTROPY),
    "uuid": dict.fromkeys(["uuid1", "uuid4"], ENTROPY),
}
REFUSED[os.urandom.__module__] = REFUSED[os.__name__]


def native_code(name: str) -> Refusal:
    return Refusal(f"it may call {name}, native code whose state cannot be seen")
