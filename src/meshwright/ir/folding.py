"""Folds repeated runs of ops into shared functions, and inlines them again.

In a folded program every top-level op calls a `Function`, and equal blocks call the same one. Layouts are
then chosen once for all of them.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from meshwright.ir.program import SCOPE, Function, Op, Program, Value, map_leaves


def fold(program: Program, scope_of: Callable[[Op], str], traits: Mapping[Value, Hashable]) -> Program:
    """Returns the program as a list of calls, in which identical runs of ops share one function.

    A run ends wherever `scope_of` changes. Two runs share a function only if their inputs also have equal
    `traits`. Two runs of backward also need their scopes to have shared a function in forward.
    """
    phases = [
        [(scope, list(ops)) for scope, ops in itertools.groupby(phase, scope_of)]
        for phase in (program.forward, program.backward)
    ]
    readers = Counter(port.value for port in program.outputs)
    readers.update(value for op in program.ops for value in op.inputs)
    functions: dict[Hashable, Function] = {}
    forward_of: dict[str, Function] = {}

    def call(scope: str, ops: list[Op], phase: str) -> Op:
        inputs, outputs = _boundary(ops, readers)
        draws = tuple(dict.fromkeys(draw for op in ops for draw in op.draws))
        its_forward = forward_of.get(scope) if phase == "backward" else None
        key = (phase, its_forward, tuple(map(traits.get, inputs)), _structure(scope, inputs, ops, outputs))
        if (function := functions.get(key)) is None:
            function = functions[key] = _function(
                f"{phase}{len(functions)}", scope, inputs, ops, outputs, draws
            )
        if phase == "forward":
            forward_of[scope] = function
        return Op(function, {"inputs": inputs}, outputs, scope, draws=draws)

    forward = tuple(call(scope, ops, "forward") for scope, ops in phases[0])
    backward = tuple(call(scope, ops, "backward") for scope, ops in phases[1])
    return replace(program, forward=forward, backward=backward)


def _boundary(ops: list[Op], readers: Counter[Value]) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    """Returns the values that a run of ops reads from outside, and its results that are read outside."""
    inside = Counter(value for op in ops for value in op.inputs)
    made = dict.fromkeys(value for op in ops for value in op.outputs)
    return tuple(v for v in inside if v not in made), tuple(v for v in made if readers[v] > inside[v])


def _relative(module: str, scope: str) -> str:
    """Returns a module's path with the prefix `scope` replaced by `SCOPE`."""
    return SCOPE + module[len(scope) :] if scope and f"{module}.".startswith(f"{scope}.") else module


def _structure(scope: str, inputs: Sequence[Value], ops: list[Op], outputs: Sequence[Value]) -> Hashable:
    """Returns a key that is equal for runs with the same ops, arguments, wiring, shapes and dtypes."""
    values = [*inputs, *(value for op in ops for value in op.outputs)]
    number = {value: position for position, value in enumerate(values)}

    relative = functools.cache(lambda module: _relative(module, scope))

    def leaf_key(leaf: Any) -> Hashable:
        if type(leaf) is Value:
            return number[leaf]
        # In Python 1 == 1.0 == True and 0.0 == -0.0, but ops tell them apart.
        return repr(leaf) if isinstance(leaf, (int, float)) else (leaf,)

    body = [
        (
            op.target,
            relative(op.module),
            op.slots,
            op.ranks,
            *[number[x] if type(x) is Value else map_leaves(leaf_key, x) for x in op.args.values()],
        )
        for op in ops
    ]
    return tuple(body), tuple([(v.shape, v.dtype) for v in values]), tuple(number[v] for v in outputs)


def _function(
    name: str,
    scope: str,
    inputs: Sequence[Value],
    ops: list[Op],
    outputs: Sequence[Value],
    draws: Sequence[int],
) -> Function:
    """Copies a run of ops into a function. Inside it, a random op's id is its index in the call's `draws`."""
    own = {value: value.twin() for value in inputs}
    body = [_copy(op, own, _relative(op.module, scope), tuple(map(draws.index, op.draws))) for op in ops]
    return Function(name, tuple(own[v] for v in inputs), tuple(body), tuple(own[v] for v in outputs))


def _copy(op: Op, renamed: dict[Value, Value], module: str, draws: tuple[int, ...]) -> Op:
    copy = op.copy(renamed, module)
    return replace(copy, draws=draws) if draws else copy


def module_path(module: str, call: Op) -> str:
    """Returns the full path of a module, given its path inside the function that `call` calls."""
    return call.module + module[len(SCOPE) :] if module.startswith(SCOPE) else module


def inline(program: Program) -> Program:
    """Returns the flat program, with each call replaced by a copy of its function's ops."""
    actual = {port.value: port.value for port in program.inputs}

    def expand(ops: Iterable[Op]) -> Iterable[Op]:
        for op in ops:
            if not isinstance(op.target, Function):
                yield op.copy(actual, op.module)
                continue
            local = dict(zip(op.target.inputs, (actual[value] for value in op.inputs)))
            path_of = functools.cache(functools.partial(module_path, call=op))
            for inner in op.target.ops:
                copy = inner.copy(local, path_of(inner.module))
                if inner.draws:
                    copy = replace(copy, draws=tuple(op.draws[draw] for draw in inner.draws))
                yield copy
            actual.update(zip(op.outputs, (local[value] for value in op.target.outputs)))

    forward, backward = tuple(expand(program.forward)), tuple(expand(program.backward))
    outputs = tuple(replace(port, value=actual[port.value]) for port in program.outputs)
    return replace(program, forward=forward, backward=backward, outputs=outputs)
