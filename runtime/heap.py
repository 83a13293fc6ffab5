"""How much memory the process has in use. Unlike its resident size, this falls when it frees."""

import ctypes
import sys

_BLOCK_BYTES = 75
"""Roughly, for one of the small objects that Python allocates for itself."""
_COUNTS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _COUNTS.split()]


_malloc_info = getattr(ctypes.PyDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
if _malloc_info:
    _malloc_info.restype = _MallocInfo

MEASURABLE = _malloc_info is not None
"""It takes glibc, since Python's own count takes a buffer of any size for one block."""


def size() -> int:
    """In bytes, or 0 if it is not `MEASURABLE`."""
    if not _malloc_info:
        return 0
    info = _malloc_info()
    large: int = info.uordblks + info.hblkhd
    return large + _BLOCK_BYTES * sys.getallocatedblocks()
