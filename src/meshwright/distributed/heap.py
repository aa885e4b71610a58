"""Controls when glibc returns the memory of freed CPU tensors to the operating system."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # The numbers of these parameters of `mallopt`.


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse, as CUDA's caching allocator does.

    By default each step's gradients go back to the system, and the next step takes a page fault for every
    page.
    """
    if _GLIBC is not None:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 32 << 20)  # The most that glibc accepts.
        _GLIBC.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """Returns the heap's free pages to the system.

    The hole that a freed tensor leaves may be too small for the next of its size, once that is aligned, so
    the heap would keep growing.
    """
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
