"""Finds, on the Python stack, the user's line and the public call that it made, for error messages."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType

import torch

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_COMMANDS = _PACKAGE + "cli" + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD, _INSTALLED = (sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib"))


def users_line() -> str:
    """Returns text such as "train.py:12" for the innermost frame of the user's own code.

    If all the callers are installed libraries, it is the innermost of those that is not torch.
    """
    library = None
    for frame in _frames():
        file = frame.f_code.co_filename
        if not _is_framework(file):
            if not file.startswith(_INSTALLED):
                return f"{file}:{frame.f_lineno}"
            library = library or f"{file}:{frame.f_lineno}"
    return library or "an unknown line"


def public_call() -> str:
    """Returns the name of the function of ours that the user called, such as "mw.save".

    Our commands count as users, so the name does not depend on which of their functions made the call.
    """
    name = ""
    for frame in _frames():
        if frame.f_code.co_filename.startswith(_COMMANDS):
            break
        if frame.f_code.co_filename.startswith(_PACKAGE):
            name = frame.f_code.co_qualname
        elif not _is_framework(frame.f_code.co_filename):
            break
    return name if "." in name else f"mw.{name}"


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.cache
def _is_framework(file: str) -> bool:
    """Whether a file belongs to Meshwright, torch or Python itself."""
    is_standard = file.startswith((_STANDARD, "<frozen")) and not file.startswith(_INSTALLED)
    return is_standard or file.startswith((_PACKAGE, _TORCH))
