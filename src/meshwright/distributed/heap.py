"""What glibc does with the memory of freed CPU tensors."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Reuse it, as CUDA's allocator does.

    By default each step's gradients are handed back, and the next step pays for every page again.
    """
    if _GLIBC is not None:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 32 << 20)  # The most that glibc accepts.
        _GLIBC.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """A hole that a tensor leaves may be too small for the next of its size, once that is aligned."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
