"""Huge pages for large results.

Linux maps fresh memory a fault at a time, which can take a third of a sweep. NumPy gives the same
advice for its own arrays, from the same size.
"""

import ctypes
import mmap
import sys

from torch import Tensor

_LARGE = 1 << 22

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def prefer_huge_pages(fresh: Tensor) -> None:
    if sys.platform == "linux" and fresh.is_cpu and fresh.nbytes >= _LARGE:
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        _madvise(fresh.data_ptr() + skipped, fresh.nbytes - skipped, mmap.MADV_HUGEPAGE)
