"""Follows one of the model's frames, instruction by instruction, to learn which objects it reads.

Python does not show a frame's stack of operands, so a shadow of it is kept here. It holds the real object
wherever that can be had without running code, and `UNKNOWN` elsewhere. An object that goes where it cannot be
followed, such as into a function written in C, counts as read whole.
"""

import contextlib
import functools
import inspect
import operator
import sys
import types
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

import numpy as np
import torch

from meshwright.capture.watching.accesses import UNKNOWN, Accesses, members_of
from meshwright.capture.watching.bytecode import Instruction, Kind
from meshwright.capture.watching.calls import NOT_MODELLED, call_built_in, is_built_in
from meshwright.capture.watching.locations import MISSING, PLAIN
from meshwright.capture.watching.origins import Origin, origin_of

_NULL: Any = object()  # Fills the slot of a call's `self`.
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MODULE_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
_SIZE_ATTRIBUTES = frozenset({"shape", "size", "numel", "nelement", "stride", "item"})
_CACHED_FUNCTION = type(functools.cache(int))
_ON_KEYS = {"+": operator.add, "-": operator.sub, "%": operator.mod, "//": operator.floordiv}


class _Packed:
    """A tuple, list or dict that the frame has just built, of which only some members may be known."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, members: Iterable[Any]) -> None:
        self.members = _unpacked(members)


class _Size:
    """Stands for an unknown value that was computed from a tensor's sizes, and so may be symbolic."""

    __slots__, __hash__ = (), None  # type: ignore[assignment]


_SIZE = _Size()


def _is_size(value: Any) -> bool:
    kind = type(value)
    return (
        value is _SIZE
        or kind in SYMBOLIC
        or (kind in (torch.Size, tuple, list) and any(map(_is_size, value[:8])))
    )


def _unpacked(values: Iterable[Any]) -> list[Any]:
    return [each for value in values for each in (value.members if type(value) is _Packed else (value,))]


def _known(value: Any) -> Any:
    """Returns a value as the shadow holds it. It holds no tensor, since autograd counts references."""
    return UNKNOWN if value is MISSING or issubclass(type(value), torch.Tensor) else value


def plain_function(function: Any) -> Any:
    """Returns the function behind a bound method or a partial."""
    while type(function) in (functools.partial, types.MethodType):
        function = function.func if type(function) is functools.partial else function.__func__
    return function


class ShadowFrame:
    """The shadow of one frame's stack.

    The method for each `Kind` takes the instruction's argument and operands, and returns its result.
    """

    def __init__(self, log: Accesses, instructions: dict[int, Instruction]) -> None:
        self._log, self._instructions = log, instructions
        self.cells: dict[str, types.CellType] = {}
        self._stack: list[Any] = []
        self._last: Instruction | None = None
        self._passed: list[Any] = []  # Operands of the last instruction that no watched frame has received.
        self._result_at: int | None = None  # Where on the stack a callee's result would go.
        self._cached_call: Any = None

    def step(self, frame: FrameType) -> None:
        instruction = self._instructions.get(frame.f_lasti)
        if instruction is None or instruction is self._last:
            return
        self._log.frame = frame
        if self._passed or self._cached_call:
            self._finish(instruction)
        kind, argument, depth, pops, pushes, _ = self._last = instruction
        stack, self._result_at = self._stack, None
        if len(stack) != depth:  # After a jump, an exception or a `yield`.
            stack[:] = (stack + [UNKNOWN] * depth)[:depth]
        operands = stack[depth - pops :]
        del stack[depth - pops :]
        result = _METHODS[kind](self, argument, *operands)
        if kind is _LOCAL:
            stack += result
        elif pushes:
            stack.append(_known(result))
            if pushes > 1:
                stack += [_NULL if kind in _LOAD_CALLEE else UNKNOWN] * (pushes - 1)

    def _finish(self, following: Instruction) -> None:
        """Completes the last instruction, now that it is known which frames it has started."""
        passed, call, self._passed, self._cached_call = self._passed, self._cached_call, [], None
        for value in passed:
            self._log.whole(value)
        if call and self._last and self._instructions.get(self._last.following) is following:
            self.receive(result := call())  # It has not raised, so its result is in the cache.
            if _known(result) is result:
                self._log.cached.append((f"{getattr(call.func, '__name__', '')}(...)", result))

    def hand_over(self, callee: FrameType) -> None:
        """Notes that a frame's arguments are watched there, so that they need not count as read whole."""
        if self._passed:
            given = [*callee.f_locals.values()]
            code = callee.f_code
            first = code.co_argcount + code.co_kwonlyargcount
            starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
            for name in code.co_varnames[first : first + starred]:
                given += members_of(callee.f_locals.get(name))
            received = set(map(id, given))
            self._passed = [value for value in self._passed if id(value) not in received]

    def receive(self, result: Any) -> None:
        """Takes what a function, a property or `__getitem__` returned, as the last instruction's result."""
        if self._result_at is not None and self._result_at < len(self._stack):
            self._stack[self._result_at] = _known(result)

    def _pass(self, values: Iterable[Any]) -> None:
        """Notes operands that are about to go to Python code, which may or may not be watched."""
        self._passed += [
            each
            for each in _unpacked(values)
            if each is not UNKNOWN and type(each) not in PLAIN and not issubclass(type(each), torch.Tensor)
        ]

    def _expect_result(self) -> None:
        self._result_at = len(self._stack)

    def null(self, _: Any) -> Any:
        return _NULL

    def constant(self, value: Any) -> Any:
        return value

    def local(self, names: tuple[Any, ...], *_: Any) -> list[Any]:
        variables = self._log.frame.f_locals
        return [_known(variables.get(name, UNKNOWN)) if name else UNKNOWN for name in names]

    def load_global(self, name: str) -> Any:
        frame = self._log.frame
        if name not in frame.f_globals and name in frame.f_builtins:
            return frame.f_builtins[name]
        return self._log.global_variable(frame.f_globals, name)

    def load_cell(self, name: str) -> Any:
        return self._log.cell(self.cells[name]) if name in self.cells else self.local((name,))[0]

    def load_attribute(self, name: str, owner: Any) -> Any:
        self._expect_result()
        if owner is UNKNOWN or type(owner) is _Packed:
            self._pass([owner])
            return _SIZE if name in _SIZE_ATTRIBUTES else UNKNOWN
        found = self._log.attribute(owner, name)
        if found is UNKNOWN or found is MISSING:
            self._pass([owner] if found is UNKNOWN and name != "__class__" else [])
            return type(owner) if name == "__class__" else UNKNOWN
        return found

    def import_from(self, name: str) -> Any:
        return self.load_attribute(name, self._stack[-1])

    def load_from_super(self, name: str, _: Any, cls: Any, instance: Any) -> Any:
        return self.load_attribute(name, _super(cls, instance))

    def load_item(self, _: Any, container: Any, key: Any) -> Any:
        self._expect_result()
        self._pass([key])
        if container is _SIZE:
            return _SIZE
        if type(container) in _MODULE_CONTAINERS and type(key) in (int, str):
            with contextlib.suppress(LookupError, TypeError):
                self._log.whole(container)
                return container[key]
        if type(container) is _Packed or _has_python_method(container, "__getitem__"):
            self._pass([container])
            return UNKNOWN
        return self._log.item(container, key)

    def contains(self, _: Any, key: Any, container: Any) -> Any:
        if type(container) is _Packed or _has_python_method(container, "__contains__"):
            self._pass([container])
        elif issubclass(type(container), dict):
            self._log.item(container, key)
        else:
            self._log.whole(container, with_objects=False)
        return UNKNOWN

    def store_global(self, name: str, *_: Any) -> None:
        self._log.global_variable(self._log.frame.f_globals, name, writes=True)

    def store_cell(self, name: str, *_: Any) -> None:
        if name in self.cells:
            self._log.cell(self.cells[name], writes=True)

    def store_attribute(self, name: str, *operands: Any) -> None:
        if operands[-1] is not UNKNOWN:
            self._log.store_attribute(operands[-1], name)

    def store_item(self, opcode: str, *operands: Any) -> None:
        container, key = (operands[1], UNKNOWN) if opcode == "STORE_SLICE" else operands[-2:]
        self._log.item(container, key, writes=True)

    def call(self, argument: tuple[str, Any, bool], *operands: Any) -> Any:
        opcode, name, has_keywords = argument
        if opcode == "IMPORT_NAME":
            level, names = operands
            return (
                sys.modules.get(name if names else name.partition(".")[0], UNKNOWN) if level == 0 else UNKNOWN
            )
        function, *args = [each for each in operands if each is not _NULL] or [UNKNOWN]
        if opcode == "CALL_KW":
            args.pop()
        elif opcode == "CALL_FUNCTION_EX":
            args = [UNKNOWN, *(member for each in args for member in self._spread(each))]
        if function is _SIZE:
            self._expect_result()
            self._pass(args)
            return _SIZE
        if is_built_in(function):
            return self._call_built_in(function, args)
        if type(function) is weakref.ref:
            return function()
        if not issubclass(type(function), type):
            self._expect_result()
        if type(plain_function(function)) is _CACHED_FUNCTION:
            self._log.caches.add(plain_function(function))
        if type(function) is _CACHED_FUNCTION and function.cache_info().maxsize != 0:
            is_repeatable = not has_keywords and all(type(each) in PLAIN for each in args)
            self._cached_call = functools.partial(function, *args) if is_repeatable else None
        if _is_generator(function):  # Its frame starts only later.
            return UNKNOWN
        if type(function) is types.MethodType:
            function = function.__self__
        self._pass([*args, *(members_of(function) if type(function) is functools.partial else [function])])
        return UNKNOWN

    def _call_built_in(self, function: Any, args: list[Any]) -> Any:
        if any(each is type for each in (function, *args[:1])) and any(map(_is_size, _unpacked(args))):
            self._log.has_seen_type_of_size = True
        if function is super:
            variables = self._log.frame.f_code.co_varnames[:1]
            return _super(*(args if len(args) == 2 else self.local(("__class__", *variables))))
        plain = [UNKNOWN if type(each) in (_Packed, _Size) else each for each in args]
        result = call_built_in(self._log, function, plain)
        if result is not NOT_MODELLED:
            if function is getattr:
                self._expect_result()
            return result
        for each in _unpacked(args):
            self._log.whole(each)
        return _SIZE if any(map(_is_size, args)) else UNKNOWN

    def _spread(self, value: Any) -> list[Any]:
        """Returns the members of an operand that follows `*` or `**`."""
        if type(value) is _Packed:
            return value.members
        self._log.contents(value)
        return [_known(each) for each in members_of(value)]

    def binary(self, symbol: str, left: Any, right: Any) -> Any:
        if symbol in _ON_KEYS and type(left) in (int, str) and type(right) in (int, str):
            with contextlib.suppress(ArithmeticError, TypeError, ValueError):
                return _ON_KEYS[symbol](left, right)
        if symbol.endswith("="):
            self._log.contents(left, writes=True)
        self._pass([left, right])
        return _SIZE if _is_size(left) or _is_size(right) else UNKNOWN

    def format(self, flags: int | None, value: Any, *specification: Any) -> Any:
        return format(value) if type(value) in PLAIN and not flags else self.other(None, value)

    def join(self, _: Any, *parts: Any) -> Any:
        return "".join(parts) if all(type(part) is str for part in parts) else UNKNOWN

    def pack(self, opcode: str, *members: Any) -> Any:
        is_key = opcode == "BUILD_TUPLE" and all(type(each) in PLAIN for each in members)
        return members if is_key else _Packed(members)

    def append(self, position: int, *members: Any) -> None:
        if type(target := self._stack[-position]) is _Packed:
            target.members += [each for each in _unpacked(members) if each is not UNKNOWN]

    def extend(self, position: int, source: Any) -> None:
        self.append(position, *self._spread(source))

    def iterate(self, _: Any, source: Any) -> Any:
        self._log.whole(source, with_objects=False)
        return UNKNOWN

    def test(self, _: Any, *operands: Any) -> Any:
        for each in operands:
            self._log.contents(each) if type(each) is np.ndarray else self._log.length(each)
        return UNKNOWN

    def copy(self, position: int) -> Any:
        return self._stack[-position]

    def swap(self, position: int) -> None:
        self._stack[-1], self._stack[-position] = self._stack[-position], self._stack[-1]

    def move(self, *_: Any) -> Any:
        return UNKNOWN

    def other(self, _: Any, *operands: Any) -> Any:
        self._pass(operands)
        return UNKNOWN


_METHODS = {kind: vars(ShadowFrame)[kind] for kind in Kind}
_LOCAL = Kind.LOCAL  # Looking a member up takes longer than most instructions.
_LOAD_CALLEE = (Kind.GLOBAL, Kind.ATTRIBUTE, Kind.SUPER)


def _super(cls: Any, instance: Any = UNKNOWN) -> Any:
    return super(cls, instance) if isinstance(cls, type) and cls in type(instance).__mro__ else UNKNOWN


def _has_python_method(value: Any, name: str) -> bool:
    return type(getattr(type(value), name, None)) is types.FunctionType


def _is_generator(function: Any) -> bool:
    """Whether it is a generator function of the model's, or a context manager made from one."""
    function = plain_function(function)
    if type(function) is not types.FunctionType:
        return False
    function = vars(function).get("__wrapped__", function)
    return inspect.isgeneratorfunction(function) and origin_of(function.__module__) is Origin.MODEL
