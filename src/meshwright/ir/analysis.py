"""Questions about a flat program: who makes and reads a value, and which ops serve weights or gradients."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from meshwright.ir.liveness import may_alias
from meshwright.ir.primitives import cast, over_microbatches
from meshwright.ir.program import Control, Op, Program, Reshard, Role, Value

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


def owner(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def common_module(ops: Sequence[Op]) -> str:
    """Returns the innermost module that holds all these ops."""
    paths = zip(*(module.split(".") for module in {op.module for op in ops}))
    return ".".join(parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, paths))
