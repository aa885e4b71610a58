"""The locations in which Python keeps a value, each with a way to read it and a way to put it back."""

import array
import collections
import contextvars
import decimal
import fractions
import functools
import operator
import pathlib
import pickle
import random
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

MISSING: Any = type("Missing", (), {})()  # What a location holds if its key, attribute or variable is absent.
PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
SEQUENCES = (list, collections.deque, bytearray, array.array)
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
MAX_ITEMS, MAX_BYTES = 1 << 12, 1 << 20  # A larger container is data, and is not compared on each step.
_BY_VALUE = (np.generic, fractions.Fraction, decimal.Decimal, pathlib.PurePath, range, types.MethodType)


class Location(NamedTuple):
    container: Any
    suffix: str  # Follows the name of its owner, as `.beta` or `['beta']`.
    read: Callable[[], Any]
    write: Callable[[Any], Any] | None  # None if it cannot be put back.
    is_copy: bool = False  # Whether `read` makes a new object each time.


def is_same(now: Any, then: Any) -> bool:
    """Compares immutable values by equality, tuples item by item, and anything else by identity."""
    if now is then or type(now) is not type(then):
        return now is then
    if isinstance(now, tuple):
        return len(now) == len(then) and (all(map(operator.is_, now, then)) or all(map(is_same, now, then)))
    return (type(now) in PLAIN or isinstance(now, _BY_VALUE)) and bool(
        now == then or (now != now and then != then)
    )


def entry(mapping: dict[Any, Any], key: Hashable, suffix: str) -> Location:
    """Returns a key of a dict. Globals and most attributes are kept so."""
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict

    def write(value: Any) -> None:
        base.pop(mapping, key, None) if value is MISSING else base.__setitem__(mapping, key, value)

    return Location(mapping, suffix, functools.partial(dict.get, mapping, key, MISSING), write)


def class_attribute(cls: type, name: str) -> Location:
    """Returns an attribute of this class itself, and not of its bases."""

    def write(value: Any) -> None:
        type.__delattr__(cls, name) if value is MISSING else type.__setattr__(cls, name, value)

    return Location(cls, f".{name}", functools.partial(vars(cls).get, name, MISSING), write)


def slot(owner: Any, descriptor: Any, suffix: str) -> Location:
    """Returns a member of `__slots__`, or a field of a built-in type such as a cell's contents."""

    def read() -> Any:
        try:
            return descriptor.__get__(owner)
        except (AttributeError, ValueError):
            return MISSING

    def write(value: Any) -> None:
        descriptor.__delete__(owner) if value is MISSING else descriptor.__set__(owner, value)

    return Location(owner, suffix, read, write)


def element(sequence: list[Any], index: int) -> Location:
    """Returns one item of a list. Writes to a list are put back through its `contents`."""

    def read() -> Any:
        return list.__getitem__(sequence, index) if -len(sequence) <= index < len(sequence) else MISSING

    return Location(sequence, f"[{index}]", read, None)


def array_element(values: np.ndarray, index: Any) -> Location:
    return Location(values, f"[{index}]", lambda: np.asarray(values[index]).tobytes(), None, is_copy=True)


def length(container: Any) -> Location:
    base = next(each for each in (dict, set, *SEQUENCES) if isinstance(container, each))
    return Location(container, "", functools.partial(vars(base)["__len__"], container), None, is_copy=True)


def context_value(variable: contextvars.ContextVar[Any]) -> Location:
    return Location(variable, ".get()", functools.partial(variable.get, MISSING), None)


def position(iterator: Any) -> Location:
    """Returns how far an iterator has got. That cannot be read, so it never equals an earlier value."""
    return Location(iterator, "", object, None, is_copy=True)


def contents(container: Any) -> Location:
    """Returns all that a dict, a set, a sequence, an array or a random generator holds."""
    if isinstance(container, np.ndarray):
        return _array_contents(container)
    if isinstance(container, GENERATORS):
        return _generator_state(container)
    bases: tuple[Any, ...] = (collections.OrderedDict, dict, set, *SEQUENCES)
    base = next(each for each in bases if isinstance(container, each))
    is_dict = issubclass(base, dict)

    def read() -> tuple[Any, ...]:
        return (*base.keys(container), *base.values(container)) if is_dict else (*base.__iter__(container),)

    def write(items: tuple[Any, ...]) -> None:
        container.__delitem__(slice(None)) if base is array.array else base.clear(container)
        if is_dict:
            base.update(container, zip(items, items[len(items) // 2 :]))
        else:
            (set.update if base is set else base.extend)(container, items)

    return Location(container, "", read, write, is_copy=True)


def _array_contents(values: np.ndarray) -> Location:
    def write(saved: tuple[Any, ...]) -> None:
        if not values.dtype.hasobject:
            values[...] = np.frombuffer(saved[1], values.dtype).reshape(saved[0])

    return Location(values, "", lambda: (values.shape, values.tobytes()), write, is_copy=True)


def _generator_state(generator: Any) -> Location:
    if isinstance(generator, random.SystemRandom):
        return position(generator)
    if isinstance(generator, random.Random):
        return Location(generator, "", generator.getstate, generator.setstate, is_copy=True)
    stateful = getattr(generator, "bit_generator", generator)
    return Location(
        generator,
        "",
        lambda: pickle.dumps(stateful.__getstate__()),
        lambda saved: stateful.__setstate__(pickle.loads(saved)),
        is_copy=True,
    )
