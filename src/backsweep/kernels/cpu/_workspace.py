"""Memory that a routine needs only while it runs."""

import threading

import numpy as np
import torch

from backsweep.kernels._huge_pages import prefer_huge_pages
from backsweep.kernels.cpu._records import CACHE_LINE, round_up

_KEPT = 1 << 21  # bytes. For a small sweep, allocating them would take as long as launching it.


class _Kept(threading.local):
    def __init__(self) -> None:
        self.memory = np.empty(_KEPT + CACHE_LINE, np.uint8)
        self.address = round_up(self.memory.ctypes.data, CACHE_LINE)


_kept = _Kept()


def workspace(size: int) -> tuple[int, object]:
    """Return an aligned address, and what owns it. It is good until this thread asks again."""
    if size <= _KEPT:
        return _kept.address, None
    memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    prefer_huge_pages(memory)
    return memory.data_ptr(), memory
