"""Between a flat program and one in which every op lies in a function that is held once."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from meshwright.ir.program import SCOPE, Function, Op, Program, Value, map_leaves


def fold(program: Program, scope_of: Callable[[Op], str], traits: Mapping[Value, Hashable]) -> Program:
    """Cut the program where the scope changes, and share the runs of ops that are exactly alike.

    Runs are kept apart where their inputs' `traits` differ.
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
        twin = forward_of.get(scope) if phase == "backward" else None
        key = (phase, twin, tuple(map(traits.get, inputs)), _structure(scope, inputs, ops, outputs))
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
    inside = Counter(value for op in ops for value in op.inputs)
    made = dict.fromkeys(value for op in ops for value in op.outputs)
    return tuple(v for v in inside if v not in made), tuple(v for v in made if readers[v] > inside[v])


def _relative(module: str, scope: str) -> str:
    return SCOPE + module[len(scope) :] if scope and f"{module}.".startswith(f"{scope}.") else module


def _structure(scope: str, inputs: Sequence[Value], ops: list[Op], outputs: Sequence[Value]) -> Hashable:
    values = [*inputs, *(value for op in ops for value in op.outputs)]
    number = {value: position for position, value in enumerate(values)}

    relative = functools.cache(lambda module: _relative(module, scope))

    def leaf_key(leaf: Any) -> Hashable:
        # Python holds 1, 1.0 and True equal, and 0.0 and -0.0; ops do not.
        return (
            number[leaf] if type(leaf) is Value else repr(leaf) if isinstance(leaf, (int, float)) else (leaf,)
        )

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
    own = {value: value.twin() for value in inputs}
    body = [_copy(op, own, _relative(op.module, scope), tuple(map(draws.index, op.draws))) for op in ops]
    return Function(name, tuple(own[v] for v in inputs), tuple(body), tuple(own[v] for v in outputs))


def _copy(op: Op, renamed: dict[Value, Value], module: str, draws: tuple[int, ...]) -> Op:
    copy = op.copy(renamed, module)
    return replace(copy, draws=draws) if draws else copy


def module_path(module: str, call: Op) -> str:
    """The full path of a module that is named inside the function which `call` calls."""
    return call.module + module[len(SCOPE) :] if module.startswith(SCOPE) else module


def inline(program: Program) -> Program:
    """The flat program that a folded one stands for."""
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
                yield (
                    replace(copy, draws=tuple(op.draws[draw] for draw in inner.draws))
                    if inner.draws
                    else copy
                )
            actual.update(zip(op.outputs, (local[value] for value in op.target.outputs)))

    forward, backward = tuple(expand(program.forward)), tuple(expand(program.backward))
    outputs = tuple(replace(port, value=actual[port.value]) for port in program.outputs)
    return replace(program, forward=forward, backward=backward, outputs=outputs)
