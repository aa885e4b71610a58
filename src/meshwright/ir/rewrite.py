"""Small tools for reading and rewriting flat programs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright.ir.layout import Layout
from meshwright.ir.primitives import cast
from meshwright.ir.program import Op, Program, Reshard, Symbolic, Value, without_dead_ops

aten = torch.ops.aten


def map_phases(program: Program, rewrite: Callable[[Sequence[Op]], Iterable[Op]]) -> Program:
    """Returns the program with `rewrite` applied to its forward and to its backward."""
    return replace(
        program, forward=tuple(rewrite(program.forward)), backward=tuple(rewrite(program.backward))
    )


def with_ops_replaced(program: Program, new: Mapping[Op, Sequence[Op]]) -> Program:
    """Returns the program with each op in `new` replaced by its list of ops, and with dead ops removed."""
    return without_dead_ops(
        map_phases(program, lambda ops: (made for op in ops for made in new.get(op, (op,))))
    )


def substituted(op: Op, values: Mapping[Value, Value]) -> Op:
    """Returns the op with its operands mapped through `values`. It keeps its outputs."""
    return (
        op if values.keys().isdisjoint(op.inputs) else op.with_inputs([values.get(v, v) for v in op.inputs])
    )


def copied(op: Op, values: Mapping[Value, Value]) -> Op:
    """Returns a copy of the op that has new outputs, with its operands mapped through `values`."""
    return op.copy({value: values[value] for value in op.inputs if value in values}, op.module)


def with_outputs(program: Program, values: Mapping[Value, Value]) -> Program:
    """Returns the program with its outputs mapped through `values`."""
    return replace(
        program,
        outputs=tuple(replace(p, value=values[p.value]) if p.value in values else p for p in program.outputs),
    )


def in_dependency_order(ops: Sequence[Op]) -> list[Op]:
    """Returns the ops in the given order, except that each is delayed until its operands have been made."""
    missing = {value for op in ops for value in op.outputs}
    ordered: list[Op] = []
    waiting: list[Op] = []
    for op in ops:
        if not waiting and missing.isdisjoint(op.inputs):
            ordered.append(op)
            missing.difference_update(op.outputs)
            continue
        waiting.append(op)
        while ready := next((other for other in waiting if missing.isdisjoint(other.inputs)), None):
            waiting.remove(ready)
            ordered.append(ready)
            missing.difference_update(ready.outputs)
    assert not waiting, "the ops form a cycle"
    return ordered


def cast_op(value: Value, dtype: torch.dtype, module: str, result: Value | None = None) -> Op:
    return Op(
        cast, {"x": value, "dtype": dtype}, (result or Value(value.shape, dtype, value.layout),), module
    )


def reshard_op(kind: Reshard, axes: tuple[str, ...], value: Value, layout: Layout, module: str) -> Op:
    return Op(kind, {"x": value, "axes": axes}, (Value(value.shape, value.dtype, layout),), module)


def ones_op(scalar: Value) -> Op:
    """Returns an op that makes ones with the shape, dtype and layout of `scalar`."""
    args = {"size": scalar.shape, "fill_value": 1, "dtype": scalar.dtype, "device": Symbolic.DEVICE}
    return Op(aten.full.default, args, (scalar.twin(),))


def scaled_op(target: Any, value: Value, scalar: Value, module: str, result: Value | None = None) -> Op:
    """Returns an op that multiplies or divides `value`, as `target` says, by a tensor with one element."""
    return Op(target, {"self": value, "other": scalar}, (result or value.twin(),), module)


def with_setup_step(setup: Program, steps: Mapping[str, Callable[[Value], Op]]) -> Program:
    """Returns the setup program with one more op applied to some of its outputs.

    `steps` maps a parameter's name to a function that builds that op from the parameter's current value.
    """
    ops = {port.value: steps[port.name](port.value) for port in setup.outputs if port.name in steps}
    extended = replace(setup, forward=(*setup.forward, *ops.values()))
    return with_outputs(extended, {value: op.output for value, op in ops.items()})
