"""The Python side of a model: what a program takes as fixed, and what a forward call changes."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import nn

from meshwright.capture.nesting import has_attributes

_PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
_MAX_ITEMS = 4096  # A larger container is data, such as a vocabulary, and only its length is watched.
_MAX_DEPTH = 3


def _containers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each module's attributes, and the containers and plain objects, such as configs, that they reach."""
    seen: set[int] = set()

    def visit(name: str, container: Any, depth: int) -> Iterator[tuple[str, Any]]:
        yield name, container
        for key, item in _items(container) if depth < _MAX_DEPTH else ():
            if type(item) in _PLAIN or id(item) in seen:
                continue
            is_container = isinstance(item, dict | list | tuple)
            if (is_container and len(item) <= _MAX_ITEMS) or (not is_container and has_attributes(item)):
                seen.add(id(item))
                yield from visit(f"{name}{key}.", item if is_container else vars(item), depth + 1)

    for path, module in model.named_modules():
        yield from visit(f"{path}." if path else "", vars(module), 0)


def _items(container: Any) -> Any:
    return container.items() if isinstance(container, dict) else enumerate(container)


class Snapshot:
    """The attributes of a model at one moment."""

    def __init__(self, model: nn.Module) -> None:
        self._entries = [
            (name, box, tuple(box) if isinstance(box, tuple) else box.copy())
            for name, box in _containers(model)
        ]

    def is_current(self) -> bool:
        """Whether nothing has changed since. This runs on every step."""
        for _, box, saved in self._entries:
            if len(box) != len(saved):
                return False
            if saved:
                pairs = zip(box.values(), saved.values()) if isinstance(box, dict) else zip(box, saved)
                for now, then in pairs:
                    if now is not then and not _is_same(now, then):
                        return False
        return True

    def changes(self) -> dict[str, tuple[Any, Hashable]]:
        """Where a value differs from the snapshot's: its container and key, by name."""
        changed = {}
        for name, box, saved in self._entries:
            now, then = dict(_items(box)), dict(_items(saved))
            for key in now.keys() | then.keys():
                if key not in now or key not in then or not _is_same(now[key], then[key]):
                    changed[f"{name}{key}"] = box, key
        return changed

    def restore(self) -> None:
        for _, box, saved in self._entries:
            if isinstance(box, list):
                box[:] = saved
            elif isinstance(box, dict) and not (
                box.keys() == saved.keys() and all(box[k] is saved[k] for k in box)
            ):
                box.clear()
                box.update(saved)


def _is_same(now: Any, then: Any) -> bool:
    if now is then or type(now) is not type(then):
        return now is then
    if isinstance(now, tuple | list):
        return len(now) == len(then) and all(map(_is_same, now, then))
    if isinstance(now, torch.SymInt):
        return str(now) == str(then)
    return type(now) in _PLAIN and now == then
