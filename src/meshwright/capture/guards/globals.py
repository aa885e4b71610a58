"""Settings that a model's code reads from outside the model: globals, closures and class attributes."""

import inspect
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import nn

_SETTINGS = (type(None), bool, int, float, str)
_GONE = object()


class GlobalGuards:
    """Watches the numbers and strings that each `forward`, and the helpers that it names, can reach by name.

    They are found by inspecting the code, not by running it. So a setting behind a computed name, or behind a
    longer chain of objects, is missed.
    """

    def __init__(self, model: nn.Module) -> None:
        self._settings: dict[Hashable, tuple[Callable[[], Any], Any]] = {}
        self._seen: set[tuple[Any, type]] = set()
        for module in model.modules():
            for function in (type(module).forward, *vars(module).values()):
                self._read(function, type(module))

    def is_current(self) -> bool:
        """Whether every watched setting still has the value that it had at first."""
        return all(
            (now := get()) is then or (type(now) is type(then) and now == then)
            for get, then in self._settings.values()
        )

    def _read(self, function: Any, owner: type) -> None:
        """Watches what a function names, and then what its helpers from the same Python module name."""
        if not isinstance(function, types.FunctionType) or (function, owner) in self._seen:
            return
        self._seen.add((function, owner))
        self._read(vars(function).get("__wrapped__"), owner)
        names = _names(function.__code__)
        for cell in function.__closure__ or ():
            self._follow(id(cell), lambda cell=cell: _contents(cell), names)  # type: ignore[misc]
        for scope in (function.__globals__, *map(vars, owner.__mro__)):
            for name in names & scope.keys():
                self._follow_entry(scope, name, names)
                if getattr(scope[name], "__globals__", None) is function.__globals__:
                    self._read(scope[name], owner)

    def _follow_entry(self, scope: Mapping[str, Any], name: str, names: set[str]) -> None:
        self._follow((id(scope), name), lambda: scope.get(name, _GONE), names)

    def _follow(self, key: Hashable, get: Callable[[], Any], names: set[str]) -> None:
        """Watches the result of `get` if it is a setting, and otherwise its entries in `names`."""
        item = get()
        if type(item) in _SETTINGS:
            self._settings[key] = get, item
        elif names and not isinstance(item, nn.Module) and not inspect.isroutine(item):
            scope = item if isinstance(item, dict) else getattr(item, "__dict__", {})
            for name in names & scope.keys():
                self._follow_entry(scope, name, set())


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _GONE


def _names(code: types.CodeType) -> set[str]:
    """Returns every name and string in the code, each of which may be a global, an attribute or a key."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, str):
            names.add(constant)
        elif isinstance(constant, types.CodeType):
            names |= _names(constant)
    return names
