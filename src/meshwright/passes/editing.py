"""Small tools for reading and rewriting flat programs."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright.ir.layout import Layout
from meshwright.ir.program import Control, Op, Program, Reshard, Role, Symbolic, Value, without_dead_ops
from meshwright.rules.lifetimes import may_alias
from meshwright.rules.pointwise import cast, over_microbatches

aten = torch.ops.aten
_FINISHING = (aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, over_microbatches)


class Flow:
    """Who makes and who reads each value of a program.

    With `about`, it knows only those ops' results: any other value seems to have no maker and no reader.
    """

    def __init__(self, program: Program, about: Sequence[Op] | None = None) -> None:
        self._ops, self._about = program.ops, program.ops if about is None else about
        self.returned = {port.value for port in program.outputs}

    @functools.cached_property
    def maker(self) -> dict[Value, Op]:
        return {value: op for op in self._about for value in op.outputs}

    @functools.cached_property
    def readers(self) -> dict[Value, list[Op]]:
        readers, known = defaultdict(list), None if self._about is self._ops else self.maker
        for op in self._ops:
            for value in op.inputs:
                if known is None or value in known:
                    readers[value].append(op)
        return readers

    def made_by(self, value: Any, *targets: Any) -> Op | None:
        op = self.maker.get(value)
        return op if op is not None and op.target in targets else None

    def only_reader(self, value: Value, *targets: Any) -> Op | None:
        """The op that alone needs a value, if it has one of the targets given."""
        readers = self.readers.get(value, ())
        if len(readers) != 1 or value in self.returned or (targets and readers[0].target not in targets):
            return None
        return readers[0]


def reshards(program: Program) -> list[Op]:
    return [op for op in program.ops if type(op.target) is Reshard]


def is_collective(op: Op) -> bool:
    return type(op.target) is Reshard and op.target.communicates


def is_relabelling(op: Op) -> bool:
    """Whether the op only moves, views or casts its operand."""
    return type(op.target) in (Reshard, Control) or op.target is cast or may_alias(op.target)


def weight_ops(program: Program) -> set[Op]:
    """The ops that bring weights into the form in which they are used."""
    weights, ops = {port.value for port in program.ports(Role.PARAMETER)}, set()
    for op in program.ops:
        if weights.issuperset(op.inputs) and is_relabelling(op):
            weights.update(op.outputs)
            ops.add(op)
    return ops


def gradient_tails(program: Program) -> set[Op]:
    """The cheap ops that only finish gradients, on which the rest of the step does not wait."""
    others = {port.value for port in program.outputs} - {port.value for port in program.ports(Role.GRADIENT)}
    tails: set[Op] = set()
    for op in reversed(program.ops):
        if others.isdisjoint(op.outputs) and (is_relabelling(op) or op.target in _FINISHING):
            tails.add(op)
        else:
            others.update(op.inputs)
    return tails


def map_phases(program: Program, rewrite: Callable[[Sequence[Op]], Iterable[Op]]) -> Program:
    return replace(
        program, forward=tuple(rewrite(program.forward)), backward=tuple(rewrite(program.backward))
    )


def with_ops_replaced(program: Program, new: Mapping[Op, Sequence[Op]]) -> Program:
    return without_dead_ops(
        map_phases(program, lambda ops: (made for op in ops for made in new.get(op, (op,))))
    )


def substituted(op: Op, values: Mapping[Value, Value]) -> Op:
    return (
        op if values.keys().isdisjoint(op.inputs) else op.with_inputs([values.get(v, v) for v in op.inputs])
    )


def copied(op: Op, values: Mapping[Value, Value]) -> Op:
    """With results of its own."""
    return op.copy({value: values[value] for value in op.inputs if value in values}, op.module)


def with_outputs(program: Program, values: Mapping[Value, Value]) -> Program:
    return replace(
        program,
        outputs=tuple(replace(p, value=values[p.value]) if p.value in values else p for p in program.outputs),
    )


def in_dependency_order(ops: Sequence[Op]) -> list[Op]:
    """The given order, but that an op waits until its operands are made."""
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
    args = {"size": scalar.shape, "fill_value": 1, "dtype": scalar.dtype, "device": Symbolic.DEVICE}
    return Op(aten.full.default, args, (scalar.twin(),))


def scaled_op(target: Any, value: Value, scalar: Value, module: str, result: Value | None = None) -> Op:
    """`value`, multiplied or divided by a tensor with one element."""
    return Op(target, {"self": value, "other": scalar}, (result or value.twin(),), module)


def with_setup_step(setup: Program, steps: Mapping[str, Callable[[Value], Op]]) -> Program:
    """Add one more op to the setup of some parameters."""
    ops = {port.value: steps[port.name](port.value) for port in setup.outputs if port.name in steps}
    extended = replace(setup, forward=(*setup.forward, *ops.values()))
    return with_outputs(extended, {value: op.output for value, op in ops.items()})


def owner(parameter: str) -> str:
    return parameter.rpartition(".")[0]
