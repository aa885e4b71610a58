"""Makes symbolic sizes pass the model's checks of their type, as the plain numbers of one device do."""

import contextlib
import functools
import gc
import sys
from collections.abc import Iterator
from typing import Any

import torch

from meshwright.capture.watching.origins import Origin, origin_of

_PLAIN_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
# These check a type on behalf of their caller, as in `numbers.Integral` and `np.isscalar`.
_CHECKERS = frozenset({"abc", "functools", "typing", "numpy"})


class TypeOfSize(Exception):
    """The model called `type` on a symbolic size. Only a plain number can give the right answer."""


def _apparent_class(number: Any) -> type:
    """Returns the plain type if the model's code asks, and otherwise the real one."""
    frame: Any = sys._getframe(1)
    while (is_model := _is_model(frame.f_globals.get("__name__"))) is None and frame.f_back:
        frame = frame.f_back
    return _PLAIN_TYPES.get(type(number), type(number)) if is_model else type(number)


@functools.cache
def _is_model(module: str | None) -> bool | None:
    """Whether the module holds the model's code. None if it checks types for its callers."""
    return None if str(module).partition(".")[0] in _CHECKERS else origin_of(module) is Origin.MODEL


@contextlib.contextmanager
def sizes_as_plain_numbers() -> Iterator[None]:
    """Makes `isinstance(size, int)` and the like true in the model's code. The size stays symbolic.

    `isinstance` falls back on an object's `__class__`, so that becomes a property. PyTorch's code and ours
    tell symbolic numbers from plain ones, and still get the real class.
    """
    patched = [kind for kind in _PLAIN_TYPES if "__class__" not in vars(kind)]
    for kind in patched:
        _namespace(kind)["__class__"] = property(_apparent_class)
        kind.__doc__ = kind.__doc__  # Any assignment makes Python forget its cached lookups.
    try:
        yield
    finally:
        for kind in patched:
            del _namespace(kind)["__class__"]
            kind.__doc__ = kind.__doc__


def _namespace(kind: type) -> dict[str, Any]:
    """Returns a class's own dict. Assigning to `kind.__class__` would change its metaclass instead."""
    return gc.get_referents(vars(kind))[0]
