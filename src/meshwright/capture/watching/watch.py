"""Watches one capture, and sorts what the model's code touched into settings and state.

Most objects that forward touches are its own, and die with the call. An object counts as lasting if it was
reached from a global, a class, a closure, a default argument or the model.
"""

import collections
import contextlib
import functools
import gc
import types
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from meshwright.capture.watching import events
from meshwright.capture.watching.accesses import Access, Accesses, Line, members_of
from meshwright.capture.watching.frames import Frames
from meshwright.capture.watching.locations import MISSING, PLAIN, Location, is_same


@dataclass(frozen=True)
class Setting:
    """A lasting location that the model's code read."""

    name: str
    location: Location


@dataclass(frozen=True)
class Change:
    """A lasting location that the model's code changed."""

    name: str
    line: Line
    location: Location
    before: Any
    is_read: bool
    recurs: bool  # Whether every step would change it, unlike a flag or a cache that is set once.
    holds_stand_in: bool  # Whether it now holds a tensor of the capture.

    def __str__(self) -> str:
        return f"{self.name} ({self.line})"


class Watch:
    """The watch over one attempt at capture.

    `covered` are the model's own containers by name, whose changes a `Snapshot` already shows. `stand_in` is
    the type of the capture's tensors.
    """

    def __init__(self, model: nn.Module, covered: Collection[tuple[str, Any]], stand_in: type) -> None:
        self._log, self._stand_in = Accesses(), stand_in
        self._log.names.update({id(module): path or "self" for path, module in model.named_modules()})
        self._covered = {id(box): (name, box) for name, box in covered}
        self._frames = Frames(self._log)
        self._names: dict[int, str] | None = None
        self._has_run = self._has_changed = False
        self._after_first: dict[Access, Any] = {}

    @property
    def is_complete(self) -> bool:
        """Whether all of the model's code was followed."""
        return self._frames.is_complete

    @property
    def has_seen_type_of_size(self) -> bool:
        return self._log.has_seen_type_of_size

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """Watches a call of forward. A later call reads what the first did, unless that changed something."""
        is_first, self._has_run = not self._has_run, True
        try:
            with self._watching() if is_first or self._has_changed else contextlib.nullcontext():
                yield
        finally:
            if is_first:
                self._after_first = {access: access.location.read() for access in self._log.log.values()}
                self._has_changed = self._has_changed_anything()

    def backward(self, has_custom_function: bool) -> contextlib.AbstractContextManager[None]:
        """Watches backward, if forward has given autograd any of the model's code to run."""
        is_needed = has_custom_function or self._frames.may_have_hooked_backward
        return self._watching() if is_needed else contextlib.nullcontext()

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            with events.reporting_to(self._frames):
                yield
        finally:
            self._log.frame = self._names = None

    def _has_changed_anything(self) -> bool:
        names = self._rooted()
        return any(
            id(access.owner) in names and not is_same(now, access.before)
            for access, now in self._after_first.items()
        )

    def has_written(self) -> bool:
        """Whether forward, which is under way, has given a lasting location another value."""
        owners = {
            id(access.owner)
            for access in self._log.log.values()
            if access.is_written and not is_same(access.location.read(), access.before)
        }
        return bool(owners) and not owners.isdisjoint(self._reachable(self._roots()))

    def findings(self) -> tuple[list[Setting], list[Change]]:
        """Returns the settings that were read, and the changes that were made, in the order first touched."""
        rooted = self._rooted()
        names = self._reachable(rooted, self._after_first) if self._has_changed else rooted
        settings, changes = [], []
        for access in self._log.log.values():
            if id(access.owner) not in names or id(access.location.container) in self._covered:
                continue
            name = _tidy(names[id(access.owner)] + access.location.suffix)
            if access.is_read:
                settings.append(Setting(name, access.location))
            if change := self._change(name, access, is_rooted=id(access.owner) in rooted):
                changes.append(change)
        return settings, changes

    def _change(self, name: str, access: Access, is_rooted: bool) -> Change | None:
        """Returns how the model's code changed a location, or None if it did not.

        A location that changed once with no write in sight was changed by another thread.
        """
        location, before = access.location, access.before
        if location.write is None and not access.is_written:
            return None
        now, after_first = location.read(), self._after_first.get(access, before)
        in_first, later = not is_same(after_first, before), not is_same(now, after_first)
        if not (in_first or later):
            return None
        holds_stand_in = self._holds_stand_in(now)
        if not (access.is_written or holds_stand_in or (in_first and later)):
            return None
        if not is_rooted and (not later or before is MISSING):  # The first call has made the owner.
            if not later:
                return None
            before = after_first
        recurs = later and (in_first or holds_stand_in or not (before is MISSING or before is None))
        return Change(name, access.line, location, before, access.is_read, recurs, holds_stand_in)

    def clear_caches(self) -> None:
        """Empties each `functools.lru_cache` that holds a tensor of this capture, useless to the next."""
        for function in self._log.caches:
            if any(map(self._holds_stand_in, gc.get_referents(function))):
                function.cache_clear()

    def _holds_stand_in(self, value: Any, depth: int = 3) -> bool:
        if isinstance(value, torch.Tensor) or type(value) in PLAIN or not depth:
            return isinstance(value, self._stand_in)
        members = members_of(value) or getattr(value, "__dict__", {}).values()
        return not callable(value) and any(self._holds_stand_in(each, depth - 1) for each in members)

    def _rooted(self) -> dict[int, str]:
        """Returns, by id, the names of the objects that the model's code reached and did not make."""
        if self._names is None:
            self._names = self._reachable(self._roots())
        return self._names

    def _roots(self) -> dict[int, str]:
        """Returns, by id, the names of the objects that certainly existed before the capture."""
        roots = dict(self._log.names)
        for name, value in self._log.cached:
            roots |= {id(part): name for part in _with_parts(value)}
        for access in self._log.log.values():
            if issubclass(type(access.owner), type | types.ModuleType):
                roots.setdefault(id(access.owner), access.owner.__name__)
        for name, box in self._covered.values():
            for member in members_of(box):
                if callable(member) and id(member) not in roots:  # A hook, which PyTorch calls unseen.
                    for part in _with_parts(member):
                        roots.setdefault(id(part), _type_name(part))
            roots.setdefault(id(box), name.removesuffix("."))
        return roots

    def _reachable(self, roots: Mapping[int, str], values: Mapping[Access, Any] = {}) -> dict[int, str]:
        """Names all that `roots` lead to, each by its shortest path. `values` replace the first ones."""
        by_owner = collections.defaultdict(list)
        for access in self._log.log.values():
            by_owner[id(access.owner)].append(access)
        names, waiting = dict(roots), collections.deque(roots)
        while waiting:
            owner = waiting.popleft()
            for access in by_owner.get(owner, ()):
                for suffix, value in _held(access, values.get(access, access.before)):
                    for part in _with_parts(value):
                        if id(part) not in names:
                            names[id(part)] = names[owner] + suffix
                            waiting.append(id(part))
        return names


def _held(access: Access, before: Any) -> list[tuple[str, Any]]:
    """Returns the objects in a value of a location, each with the suffix that names it."""
    location = access.location
    if not location.is_copy or type(before) is not tuple:
        return [(location.suffix, before)]
    if not isinstance(location.container, dict):
        return [(f"[{index}]", value) for index, value in enumerate(before) if type(value) not in PLAIN]
    pairs = zip(before, before[len(before) // 2 :])
    form = "[{!r}]" if access.owner is location.container else ".{}"
    return [(form.format(key) if type(key) in PLAIN else "[...]", value) for key, value in pairs]


def _with_parts(value: Any) -> list[Any]:
    """Returns a value, and the objects inside it if it is immutable, since no location leads to those."""
    kind = type(value)
    if kind in PLAIN or value is MISSING:
        return []
    if kind is types.MethodType:
        return _with_parts(value.__self__)
    if kind is functools.partial:
        parts = [*members_of(value), *value.keywords.values()]
    else:
        parts = members_of(value) if issubclass(kind, tuple | types.MappingProxyType) else []
    return [value, *(each for part in parts for each in _with_parts(part))]


def _type_name(value: Any) -> str:
    return f"{type(value).__name__}(...)"


def _tidy(name: str) -> str:
    return name.replace("environ._data[b", "environ[").replace("environ._data[", "environ[")
