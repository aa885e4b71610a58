"""Finds the function that a running frame executes, which holds its closure and its default arguments.

A frame shows only its code, which the closures of all layers may share. CPython keeps a pointer to the
function in the frame, and has no API for it. Where it lies is measured once, on a frame of our own.
"""

import ctypes
import functools
import sys
from types import FrameType, FunctionType

_WORD = ctypes.sizeof(ctypes.c_size_t)
_TAG_BITS = 0b11  # From Python 3.14, a reference in a frame has flags in these bits.


def function_of(frame: FrameType) -> FunctionType | None:
    """Returns the function of a running frame, or None if this Python lays frames out in an unknown way."""
    if (offsets := _offsets()) is None:
        return None
    address = _word(_word(id(frame) + offsets[0]) + offsets[1])
    return ctypes.cast(address, ctypes.py_object).value


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value & ~_TAG_BITS


def _finished_frame() -> FrameType:
    return sys._getframe()


@functools.cache
def _offsets() -> tuple[int, int] | None:
    """Returns where a frame object points to its data, and where that data points to the function.

    A finished frame holds its data within itself, so the search reads no other memory.
    """
    frame = _finished_frame()
    addresses = range(id(frame), id(frame) + frame.__sizeof__(), _WORD)
    pointer = next((each for each in addresses if _word(each) in addresses), None)
    slot = next((each for each in addresses if _word(each) == id(_finished_frame)), None)
    if pointer is None or slot is None or slot < _word(pointer):
        return None
    return pointer - id(frame), slot - _word(pointer)
