"""How much memory the process has in use. Unlike its resident size, this falls when it frees."""

import ctypes
import math
import sys

_BLOCK_BYTES = 75
"""Roughly, for one of the small objects that Python allocates for itself."""
_COUNTS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _COUNTS.split()]


_malloc_info = getattr(ctypes.PyDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
if _malloc_info:
    _malloc_info.restype = _MallocInfo


def heap_bytes() -> float:
    """Infinite without glibc: Python's own count takes a buffer of any size for one block."""
    if not _malloc_info:
        return math.inf
    info = _malloc_info()
    large: int = info.uordblks + info.hblkhd
    return large + _BLOCK_BYTES * sys.getallocatedblocks()
