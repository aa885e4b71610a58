"""Walks batches and results, whatever containers they come in."""

import copy
import dataclasses
import types
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

_MAX_DEPTH = 12
_OPAQUE = (torch.Tensor, torch.nn.Module, torch.SymInt, torch.SymFloat, torch.SymBool, type, types.ModuleType)


def is_record(item: Any) -> bool:
    """Whether this is a dataclass instance or a `SimpleNamespace`."""
    return isinstance(item, types.SimpleNamespace) or (
        dataclasses.is_dataclass(item) and not isinstance(item, type)
    )


def has_attributes(item: Any) -> bool:
    """Whether this is a plain object with a `__dict__`: not a tensor, module, class or other callable."""
    return hasattr(item, "__dict__") and not isinstance(item, _OPAQUE) and not callable(item)


def map_nested(
    function: Callable[[str, Any], Any], item: Any, opens: Callable[[Any], bool] = is_record, name: str = ""
) -> Any:
    """Returns the same structure with each leaf replaced by `function(dotted_name, leaf)`.

    Tuples, lists and mappings are always entered. Any other object is entered if `opens` accepts it, and is
    copied only if one of its fields changes.
    """

    def inner(key: Any, child: Any) -> Any:
        return map_nested(function, child, opens, f"{name}.{key}" if name else str(key))

    if isinstance(item, torch.Tensor) or name.count(".") > _MAX_DEPTH:
        return function(name, item)
    if isinstance(item, tuple | list):
        children = [inner(position, child) for position, child in enumerate(item)]
        return item._make(children) if hasattr(item, "_make") else type(item)(children)
    if isinstance(item, Mapping):
        result = copy.copy(item) if isinstance(item, MutableMapping) else {}
        for key, child in item.items():
            result[key] = inner(key, child)
        return result
    if not opens(item):
        return function(name, item)
    fields = (
        vars(item)
        if hasattr(item, "__dict__")
        else {f.name: getattr(item, f.name) for f in dataclasses.fields(item)}
    )
    changed = {key: new for key, child in fields.items() if (new := inner(key, child)) is not child}
    record = copy.copy(item) if changed else item
    for key, child in changed.items():
        object.__setattr__(record, key, child)
    return record


def named_tensors(item: Any, opens: Callable[[Any], bool] = is_record) -> dict[str, torch.Tensor]:
    """Returns the tensors in a nested structure, by dotted name."""
    found = {}

    def collect(name: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            found[name] = leaf
        return leaf

    map_nested(collect, item, opens)
    return found
