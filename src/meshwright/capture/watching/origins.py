"""Tells the model's code from the code that it runs on: PyTorch's, ours and the standard library's."""

import enum
import functools
import sys
import sysconfig
from types import FrameType

_FRAMEWORK = frozenset({"torch", "functorch", "torchgen", "meshwright", "sympy", "mpmath", "triton"})
_TOOLS = frozenset({"numpy", "typing_extensions", "_pytest", "coverage", "debugpy", "pydevd", "ipykernel"})
# Python code behind `os.environ`, `UserDict`, `ChainMap` and the like.
_CONTAINERS = frozenset({"os", "collections", "_collections_abc", "configparser"})


class Origin(enum.Enum):
    MODEL = enum.auto()  # The user's code, or that of a library such as `transformers`.
    CONTAINER = enum.auto()  # Counts as the model's when the model calls it.
    LIBRARY = enum.auto()
    FRAMEWORK = enum.auto()


def origin_of_frame(frame: FrameType) -> Origin:
    """Returns whose code a frame runs."""
    return origin_of(frame.f_globals.get("__name__"))


@functools.cache
def origin_of(module: str | None) -> Origin:
    """Returns whose code the module of this name holds."""
    package = str(module).partition(".")[0]
    if package in _FRAMEWORK:
        return Origin.FRAMEWORK
    if package in _CONTAINERS:
        return Origin.CONTAINER
    is_tool = package in _TOOLS or package.startswith(("_pydev", "namedtuple_"))
    return Origin.LIBRARY if is_tool or _is_standard(package) else Origin.MODEL


def _is_standard(package: str) -> bool:
    """Whether it is in the standard library. A module of the user's may have such a name, as `code` does."""
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.stdlib_module_names and (not file or file.startswith(sysconfig.get_path("stdlib")))
