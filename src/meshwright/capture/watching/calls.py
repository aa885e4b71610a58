"""What Python's built-in functions and methods read and write, since no instruction of theirs is reported."""

import contextvars
import types
from collections.abc import Callable, Sequence
from typing import Any

from meshwright.capture.watching.accesses import STATEFUL, UNKNOWN, Accesses
from meshwright.capture.watching.locations import GENERATORS, MISSING, PLAIN

NOT_MODELLED: Any = object()

_READ_NOTHING = frozenset({isinstance, issubclass, id, callable, type})
_ITERATE = frozenset({enumerate, zip, reversed, iter})
_ONLY_WRITE = frozenset({"append", "appendleft", "extend", "insert", "add", "update", "clear", "fill"})
_READ_AND_WRITE = frozenset({"pop", "popleft", "popitem", "remove", "discard", "sort", "reverse", "rotate"})
_STRING_METHODS = frozenset({"format", "lower", "upper", "replace", "strip", "removeprefix", "removesuffix"})
# The methods of a dict that take a key: whether each reads that item, and whether it may write it.
_BY_KEY = {
    **dict.fromkeys(("get", "__getitem__", "__contains__"), (True, False)),
    **dict.fromkeys(("pop", "setdefault"), (True, True)),
    **dict.fromkeys(("__setitem__", "__delitem__"), (False, True)),
}
_GETTERS = frozenset({"__getattribute__", "__getattr__"})
_SETTERS = frozenset({"__setattr__", "__delattr__"})
_BUILT_IN_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)


def is_built_in(function: Any) -> bool:
    """Whether a callable is written in C, or is a method of a random generator."""
    kind = type(function)
    if kind is types.MethodType:
        return type(function.__func__) in _BUILT_IN_METHODS or type(function.__self__) in GENERATORS
    is_class = kind is type and function.__module__ == "builtins"
    return is_class or kind in (types.BuiltinFunctionType, *_BUILT_IN_METHODS)


def call_built_in(log: Accesses, function: Any, args: Sequence[Any]) -> Any:
    """Logs what a call reads and writes, and returns its result, or `UNKNOWN`, or `NOT_MODELLED`."""
    if type(function) is types.MethodType:
        return _call_method(log, function.__func__, function.__self__, args)
    if type(function) in _BUILT_IN_METHODS:
        return _call_method(log, function, args[0], args[1:]) if args else NOT_MODELLED
    if type(function) is types.BuiltinMethodType and issubclass(type(function.__self__), STATEFUL):
        return _call_method(log, function, function.__self__, args)
    if function is globals:
        log.names[id(log.frame.f_globals)] = ""
        return log.frame.f_globals
    if function in _READ_NOTHING:
        is_known = function in (type, id) and len(args) == 1 and args[0] is not UNKNOWN
        return function(args[0]) if is_known else UNKNOWN
    if function in _ITERATE:
        for each in args:
            log.whole(each, with_objects=False)
        return UNKNOWN
    if not args or args[0] is UNKNOWN or function not in _ON_FIRST_ARGUMENT:
        return NOT_MODELLED
    return _ON_FIRST_ARGUMENT[function](log, *args)


def _get_attribute(log: Accesses, owner: Any, name: Any = None, default: Any = UNKNOWN, *_: Any) -> Any:
    if type(name) is not str:
        log.any_attribute(owner)
        return UNKNOWN
    found = log.attribute(owner, name)
    return default if found is MISSING and not hasattr(type(owner), "__getattr__") else found


def _has_attribute(log: Accesses, owner: Any, name: Any = None, *_: Any) -> Any:
    _get_attribute(log, owner, name)
    return UNKNOWN


def _set_attribute(log: Accesses, owner: Any, name: Any = None, *_: Any) -> Any:
    return log.store_attribute(owner, name) if type(name) is str else NOT_MODELLED


def _length(log: Accesses, container: Any, *_: Any) -> Any:
    log.length(container)
    return UNKNOWN


def _advance(log: Accesses, iterator: Any, *_: Any) -> Any:
    if type(getattr(type(iterator), "__next__", None)) is not types.FunctionType:
        log.advance(iterator)
    return UNKNOWN


_ON_FIRST_ARGUMENT: dict[Any, Callable[..., Any]] = {
    getattr: _get_attribute,
    hasattr: _has_attribute,
    setattr: _set_attribute,
    delattr: _set_attribute,
    vars: lambda log, owner, *_: log.attribute(owner, "__dict__"),
    len: _length,
    next: _advance,
    str: lambda log, value, *rest: str(value) if type(value) in PLAIN and not rest else NOT_MODELLED,
}


def _call_method(log: Accesses, method: Any, owner: Any, args: Sequence[Any]) -> Any:
    name, kind = method.__name__, type(owner)
    if owner is UNKNOWN:
        return NOT_MODELLED
    if name in _GETTERS or name in _SETTERS:
        return (_get_attribute if name in _GETTERS else _set_attribute)(log, owner, *args[:1])
    if kind is str and name in _STRING_METHODS and all(type(each) in PLAIN for each in args):
        try:
            return method(owner, *args)
        except (TypeError, ValueError, LookupError):  # It has keyword arguments, or the model's call fails.
            return UNKNOWN
    if kind is contextvars.ContextVar:
        return log.context_value(owner) if name == "get" else UNKNOWN
    if not issubclass(kind, STATEFUL):
        return NOT_MODELLED
    if args and issubclass(kind, dict) and name in _BY_KEY:
        reads, writes = _BY_KEY[name]
        found = log.item(owner, args[0]) if reads else UNKNOWN
        if writes:
            log.item(owner, args[0], writes=True)
        if name == "__contains__":
            return UNKNOWN
        return args[1] if found is MISSING and len(args) > 1 else found
    if name in _ONLY_WRITE or name in _READ_AND_WRITE or issubclass(kind, GENERATORS):
        log.contents(owner, writes=True)
    if name in ("append", "appendleft", "add"):
        return None
    if name not in _ONLY_WRITE:
        log.whole(owner, with_objects=name not in ("items", "keys", "values"))
    for each in args:
        log.whole(each, with_objects=False)
    return UNKNOWN
