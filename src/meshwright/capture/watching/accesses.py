"""The log of the locations that the model's code has read or written, with what each held at first."""

import argparse
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import gc
import logging
import threading
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from meshwright.capture.watching import locations
from meshwright.capture.watching.locations import GENERATORS, MISSING, PLAIN, SEQUENCES, Location
from meshwright.capture.watching.origins import Origin, origin_of

UNKNOWN: Any = type("Unknown", (), {})()  # A value that cannot be had without running code.
CONTAINERS = (dict, set, *SEQUENCES)
STATEFUL = (*CONTAINERS, np.ndarray, *GENERATORS)
_RECORDS = (
    types.SimpleNamespace,
    argparse.Namespace,
    collections.UserDict,
    collections.UserList,
    torch.nn.Module,
    torch.optim.lr_scheduler.LRScheduler,
)
_IMMUTABLE_TYPE = 1 << 8
_MAX_DEPTH = 8
_CONTENTS, _LENGTH, _POSITION, _OWN = (object() for _ in range(4))  # Keys that no container has.
_CELL_CONTENTS = vars(types.CellType)["cell_contents"]
_DEFAULTS = {name: vars(types.FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")}
_FIELD = type(vars(collections.namedtuple("Pair", "first"))["first"])


class Line(NamedTuple):
    """A line of the model's code."""

    code: types.CodeType
    number: int

    def __str__(self) -> str:
        return f"{self.code.co_filename}:{self.number}"


@dataclass(eq=False, slots=True)
class Access:
    owner: Any  # The object through which the location was reached.
    location: Location
    before: Any  # What it held when it was first touched.
    line: Line  # Of the first write, or else of the first read.
    is_read: bool = False
    is_written: bool = False


class Accesses:
    """Logs reads and writes. A method that reads returns the value, and runs none of the model's code."""

    def __init__(self) -> None:
        self.log: dict[Hashable, Access] = {}
        self.cached: list[tuple[str, Any]] = []  # The results of functions with a cache, by name.
        self.names: dict[int, str] = {}  # By id, the owners that certainly outlive the call.
        self.caches: set[Any] = set()  # The functions with a cache that were called.
        self.written: set[int] = set()  # The ids of the owners of written locations.
        self.has_seen_type_of_size = False  # Whether the model called `type` on what may be a symbolic size.
        self.frame: Any = None  # The model's frame that is running.
        self._walked: dict[tuple[int, bool], Any] = {}

    def _touch(
        self, owner: Any, key: Hashable, writes: bool, make: Callable[..., Location], *args: Any
    ) -> Any:
        """Logs an access to the location `make(*args)`, and returns its value unless that needs a copy."""
        access = self.log.get((id(args[0]), key))
        if access is None or (writes and not access.is_written):
            line = Line(self.frame.f_code, self.frame.f_lineno)
            if access is None:
                location = make(*args)
                access = self.log[id(args[0]), key] = Access(owner, location, location.read(), line)
            access.line, access.is_written = line, writes
            self.written.update([id(owner)] if writes else ())
        access.is_read |= not writes
        return UNKNOWN if access.location.is_copy else access.location.read()

    def global_variable(self, scope: dict[str, Any], name: str, writes: bool = False) -> Any:
        self.names[id(scope)] = ""
        return self._touch(scope, name, writes, locations.entry, scope, name, name)

    def cell(self, cell: types.CellType, writes: bool = False) -> Any:
        return self._touch(cell, _OWN, writes, locations.slot, cell, _CELL_CONTENTS, "")

    def defaults(self, function: types.FunctionType) -> None:
        for name, descriptor in _DEFAULTS.items():
            if getattr(function, name):
                self._touch(function, name, False, locations.slot, function, descriptor, f".{name}")
        if function.__kwdefaults__:
            self.contents(function.__kwdefaults__)

    def context_value(self, variable: contextvars.ContextVar[Any]) -> Any:
        return self._touch(variable, _OWN, False, locations.context_value, variable)

    def advance(self, iterator: Any) -> None:
        self._touch(iterator, _POSITION, True, locations.position, iterator)

    def attribute(self, owner: Any, name: str) -> Any:
        """Looks an attribute up as Python does. Returns `MISSING` if only `__getattr__` could find it."""
        kind = type(owner)
        if kind is super:
            order = owner.__self_class__.__mro__
            return _bound(
                self._inherited(order[order.index(owner.__thisclass__) + 1 :], name), owner.__self__
            )
        if issubclass(kind, type):
            found = self._inherited(owner.__mro__, name)
            return _bound(found, MISSING, owner) if found is not MISSING else UNKNOWN
        declared, table = _declared(kind, name), _table_of(owner)
        if name == "__dict__" and table is not None:
            return table
        if type(declared) is types.MemberDescriptorType:
            return self._touch(owner, name, False, locations.slot, owner, declared, f".{name}")
        if type(declared) is _FIELD:
            return declared.__get__(owner)
        if table is not None and not hasattr(type(declared), "__set__"):
            found = self._touch(owner, name, False, locations.entry, table, name, f".{name}")
            if found is not MISSING:
                return found
        found = _bound(self._inherited(kind.__mro__, name), owner)
        if found is MISSING and issubclass(kind, torch.nn.Module):
            with contextlib.suppress(AttributeError):
                return torch.nn.Module.__getattr__(owner, name)
        if found is MISSING and _declared(kind, "__getattr__") in (dict.__getitem__, dict.get):
            return self.item(owner, name)
        return found

    def any_attribute(self, owner: Any) -> None:
        """Logs a read of an attribute whose name is not known."""
        kind = type(owner)
        if kind is types.ModuleType:
            names = list(vars(owner)) if origin_of(owner.__name__) is Origin.MODEL else []
        else:
            names = _data_names(owner if issubclass(kind, type) else kind)
        for name in names:
            self.whole(self.attribute(owner, name))
        self.whole(owner)

    def _inherited(self, classes: tuple[type, ...], name: str) -> Any:
        for cls in classes:
            if cls.__flags__ & _IMMUTABLE_TYPE:
                found = vars(cls).get(name, MISSING)
            else:
                found = self._touch(cls, name, False, locations.class_attribute, cls, name)
            if found is not MISSING:
                return found
        return MISSING

    def store_attribute(self, owner: Any, name: str) -> None:
        declared = _declared(type(owner), name)
        if issubclass(type(owner), type):
            self._touch(owner, name, True, locations.class_attribute, owner, name)
        elif type(declared) is types.MemberDescriptorType:
            self._touch(owner, name, True, locations.slot, owner, declared, f".{name}")
        elif _declared(type(owner), "__setattr__") is dict.__setitem__:
            self.item(owner, name, writes=True)
        elif (table := _table_of(owner)) is not None:
            self._touch(owner, name, True, locations.entry, table, name, f".{name}")

    def item(self, container: Any, key: Any, writes: bool = False) -> Any:
        """Logs a use of `container[key]`. Without a plain key, that may be any of its items."""
        kind = type(container)
        if issubclass(kind, dict) and _is_key(key):
            return self._touch(container, key, writes, locations.entry, container, key, f"[{key!r}]")
        if issubclass(kind, np.ndarray) and not writes and container.nbytes > locations.MAX_BYTES:
            if _is_index(key, container.shape):
                self._touch(container, key, False, locations.array_element, container, key)
            return UNKNOWN
        if writes:
            return self.contents(container, writes=True)
        if issubclass(kind, list) and type(key) is int:
            return self._touch(container, key, False, locations.element, container, key)
        if issubclass(kind, tuple) and type(key) is int:
            return tuple.__getitem__(container, key) if -len(container) <= key < len(container) else UNKNOWN
        self.whole(container)
        return UNKNOWN

    def length(self, container: Any) -> None:
        if issubclass(type(container), CONTAINERS):
            self._touch(container, _LENGTH, False, locations.length, container)

    def contents(self, container: Any, writes: bool = False) -> Any:
        """Logs a use of all that a container holds. Of a large one, a read logs only the length."""
        kind = type(container)
        if issubclass(kind, np.ndarray) and container.nbytes > locations.MAX_BYTES:
            return UNKNOWN
        if issubclass(kind, CONTAINERS) and not writes and len(container) > locations.MAX_ITEMS:
            self.length(container)
        elif issubclass(kind, STATEFUL):
            self._touch(container, _CONTENTS, writes, locations.contents, container)
        return UNKNOWN

    def whole(self, value: Any, with_objects: bool = True, depth: int = 0) -> None:
        """Logs a read of all that `value` reaches, for when code that is not watched gets hold of it."""
        kind: Any = type(value)
        if kind in PLAIN or value is UNKNOWN or depth > _MAX_DEPTH or issubclass(kind, torch.Tensor):
            return
        if (id(value), with_objects) in self._walked:
            return
        self._walked[id(value), with_objects] = value
        if issubclass(kind, STATEFUL):
            self.contents(value)
        members = members_of(value)
        if with_objects and is_record(kind) and id(value) not in self.names:
            table = _table_of(value)
            if table is not None and len(table) <= locations.MAX_ITEMS:
                self._touch(value, _CONTENTS, False, locations.contents, table)
                members = [*members, *table.values()]
            members = [*members, *(self.attribute(value, name) for name in _data_names(kind))]
        for member in members:
            self.whole(member, with_objects, depth + 1)


def members_of(value: Any) -> list[Any]:
    """Returns the values in a container that is not too large, or those that a callable is made of."""
    kind = type(value)
    if issubclass(kind, dict):
        return [*dict.values(value)] if len(value) <= locations.MAX_ITEMS else []
    if issubclass(kind, tuple | list | set | frozenset | collections.deque):
        return [*value] if len(value) <= locations.MAX_ITEMS else []
    if kind is types.MappingProxyType:
        return gc.get_referents(value)
    if kind is functools.partial:
        return [value.func, *value.args, value.keywords]
    return []


@functools.lru_cache(maxsize=1 << 10)
def is_record(kind: type) -> bool:
    """Whether its instances may hold settings, unlike a logger, a file or a lock."""
    is_own = origin_of(kind.__module__) is Origin.MODEL and not issubclass(kind, type | logging.Logger)
    return is_own or dataclasses.is_dataclass(kind) or issubclass(kind, _RECORDS)


def _data_names(kind: type) -> list[str]:
    """Returns the names of a class's slots, and of the plain values that it gives its instances."""
    own = (cls for cls in kind.__mro__ if origin_of(cls.__module__) is Origin.MODEL)
    return [
        name
        for cls in own
        for name, value in vars(cls).items()
        if not name.startswith("__") and (type(value) in PLAIN or type(value) is types.MemberDescriptorType)
    ]


def _is_key(key: Any) -> bool:
    """Whether hashing it runs no code, and has no effect. Hashing a symbolic size would fix it."""
    kind = type(key)
    if kind is tuple:
        return all(map(_is_key, key))
    is_by_identity = kind.__hash__ in (object.__hash__, enum.Enum.__hash__)
    return kind in PLAIN or kind is torch.device or (is_by_identity and key is not UNKNOWN)


def _is_index(key: Any, shape: tuple[int, ...]) -> bool:
    index = key if type(key) is tuple else (key,)
    return len(index) <= len(shape) and all(type(i) is int and -n <= i < n for i, n in zip(index, shape))


def _declared(kind: type, name: str) -> Any:
    for cls in kind.__mro__:
        if name in cls.__dict__:
            return cls.__dict__[name]
    return MISSING


def _table_of(owner: Any) -> dict[str, Any] | None:
    """Returns an object's `__dict__`, if it has one."""
    if issubclass(type(owner), threading.local):
        return vars(owner)
    return object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else None


def _bound(found: Any, instance: Any, cls: type | None = None) -> Any:
    """Returns what a class attribute gives when it is read from `instance`, or else from `cls`."""
    kind = type(found)
    if kind is staticmethod:
        return found.__func__
    if kind is classmethod:
        return types.MethodType(found.__func__, cls or type(instance))
    if not hasattr(kind, "__get__") or instance is MISSING:
        return found
    return types.MethodType(found, instance) if callable(found) else UNKNOWN
