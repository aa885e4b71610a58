"""Traces a step again with no side effects, and says how the result differs from the earlier trace."""

import builtins
import contextlib
import itertools
import logging
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from numbers import Number
from typing import Any
from unittest import mock

import torch
from torch import nn

from meshwright.capture.trace import Trace, Watched, capture
from meshwright.ir.printing import format_program
from meshwright.ir.program import Role
from meshwright.trees import map_nested

_VALUE_NAME = re.compile(r"%\d+")
_OP = re.compile(r" = ([^(]+)\(.*\)(?:  # (.*))?$")
# Python forgets which warnings it has shown whenever one of these is called.
_FORGETTERS = ("_filters_mutated", "_filters_mutated_lock_held")


def retrace(model: nn.Module, watched: Watched) -> Trace:
    """Traces an earlier call again. It shows nothing, and its example needs no copy from a GPU."""
    request = replace(watched.request, only_compared=True)
    autocast = torch.autocast(request.device.type, watched.autocast, enabled=watched.autocast is not None)
    with _muted(), autocast:
        return capture(model, watched.example, request)


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Drops warnings, and this thread's prints and log records. Warnings shown before are not shown anew."""
    thread = threading.get_ident()

    def elsewhere(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            is_muted = threading.get_ident() == thread and kwargs.get("file") in (None, sys.stderr)
            return None if is_muted else function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for name in vars(warnings).keys() & _FORGETTERS:
            stack.enter_context(mock.patch.object(warnings, name, lambda: None))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(mock.patch.object(builtins, "print", elsewhere(print)))
        stack.enter_context(mock.patch.object(logging.Logger, "handle", elsewhere(logging.Logger.handle)))
        yield


def difference(old: Trace, new: Trace) -> str | None:
    """Says where two traces first differ in their ops, arguments or constants. None if they do not."""
    then, now = (format_program(trace.program).splitlines() for trace in (old, new))
    if then != now:
        return _first_difference(then, now)
    for port in new.program.ports(Role.CONSTANT):
        name = port.name
        is_literal = name in old.literals and old.literals[name] == new.literals.get(name)
        if not is_literal and old.constants[name] is not new.constants[name]:
            user = next((op for op in new.program.ops if port.value in op.inputs), None)
            where = f"of {user.name} in {user.module or 'the model'}" if user else "that the model returns"
            return f"a constant {where} has changed"
    if _plain_results(old) != _plain_results(new):
        return "a Python value in the model's result has changed"
    return None


def same_guards(old: Trace, new: Trace) -> bool:
    """Whether two traces certainly hold for the same batches."""
    return set(old.guards) == set(new.guards) and old.readings is None and new.readings is None


def _plain_results(trace: Trace) -> str:
    found: list[Any] = []
    map_nested(lambda name, leaf: found.append((name, leaf)), trace.template.skeleton)
    return repr([(name, leaf) for name, leaf in found if isinstance(leaf, Number | str | None)])


def _first_difference(then: list[str], now: list[str]) -> str:
    """Describes the first op that differs. One new input renames all values, so names count only last."""
    ops = [[line.strip() for line in lines if _OP.search(line)] for lines in (then, now)]
    unnamed = [[_VALUE_NAME.sub("_", line) for line in lines] for lines in ops]
    was, becomes = next(
        pair
        for lines in (unnamed, ops, (then, now))
        for pair in itertools.zip_longest(*lines, fillvalue="")
        if pair[0] != pair[1]
    )
    match = _OP.search(becomes) or _OP.search(was)
    where = f"{match[1]} in {match[2] or 'the model'} differs" if match else "its inputs or outputs differ"
    return f"{where}: `{_call_in(was)}` is now `{_call_in(becomes)}`"


def _call_in(line: str) -> str:
    return line.partition("  # ")[0].split(" = ", 1)[-1] or "nothing"
