"""How long a flat program's values live, and which of them may share memory."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright.ir.program import Op, Reshard, Value
from meshwright.torch_internals import OpOverload, schema

aten = torch.ops.aten


def last_reads(ops: Sequence[Op], kept: Iterable[Value]) -> list[list[Value]]:
    """For each op, the values that nothing needs after it."""
    needed = set(kept)
    dying: list[list[Value]] = []
    for op in reversed(ops):
        dying.append(own := [])
        for value in op.inputs + op.outputs:
            if value not in needed:
                own.append(value)
                needed.add(value)
    return dying[::-1]


@functools.cache
def may_alias(target: Any) -> bool:
    """Whether the op's results may share the memory of its first operand."""
    if isinstance(target, OpOverload):
        return schema(target).is_view or target is aten.contiguous.default
    return target is Reshard.SLICE


def memory_roots(ops: Iterable[Op]) -> dict[Value, Value]:
    """For each value that may be a view, the value whose memory it may share."""
    roots: dict[Value, Value] = {}
    for op in ops:
        if may_alias(op.target):
            roots.update(dict.fromkeys(op.outputs, roots.get(op.inputs[0], op.inputs[0])))
    return roots


def overwritable(ops: Sequence[Op], kept: Iterable[Value], owned: Iterable[Value] = ()) -> list[list[Value]]:
    """For each op, the operands whose memory nothing else needs once it has run.

    Inputs are among them only if they are `owned`. Memory that is seen in part or broadcast never is.
    """
    roots = memory_roots(ops)
    made = {value for op in ops for value in op.outputs}.union(owned)
    needed = {roots.get(value, value) for value in kept}
    needed.update(roots[op.output] for op in ops if may_alias(op.target) and op.target not in _ONE_TO_ONE)
    free = []
    for op in reversed(ops):
        used = [roots.get(value, value) for value in op.inputs]
        free.append(
            [
                v
                for v, root in zip(op.inputs, used)
                if root in made and root not in needed and used.count(root) == 1
            ]
        )
        needed.update(used)
    return free[::-1]


_ONE_TO_ONE = (aten.reshape.default, aten.permute.default, aten.contiguous.default)
_IN_PLACE = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.mul.Tensor: aten.mul_.Tensor,
    aten.div.Tensor: aten.div_.Tensor,
}


def in_place(op: Op, free: Sequence[Value]) -> Op:
    """The same op writing over a dying operand, which spares an allocation and keeps the cache warm."""
    if op.target not in _IN_PLACE:
        return op
    commutes = op.target is not aten.div.Tensor and op.args.get("alpha", 1) == 1
    for first, second in [("self", "other"), ("other", "self")][: 1 + commutes]:
        x, result = op[first], op.output
        if x in free and (x.shape, x.dtype, x.layout.dims) == (
            result.shape,
            result.dtype,
            result.layout.dims,
        ):
            return replace(op, target=_IN_PLACE[op.target], args={**op.args, "self": x, "other": op[second]})
    return op
