"""How long a flat program's values live, and which of them may share memory."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from meshwright.ir.primitives import replica_term
from meshwright.ir.program import Op, Reshard, Value
from meshwright.torch_internals import OpOverload, schema

aten = torch.ops.aten


def last_reads(ops: Sequence[Op], kept: Iterable[Value]) -> list[list[Value]]:
    """Returns, for each op, the values that can be freed after it. Those in `kept` are never freed."""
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
    return target is Reshard.SLICE or target is replica_term


def memory_roots(ops: Iterable[Op]) -> dict[Value, Value]:
    """Maps each value that may be a view to the base value whose memory it may share."""
    roots: dict[Value, Value] = {}
    for op in ops:
        if may_alias(op.target):
            roots.update(dict.fromkeys(op.outputs, roots.get(op.inputs[0], op.inputs[0])))
    return roots


def overwritable(ops: Sequence[Op], kept: Iterable[Value], owned: Iterable[Value] = ()) -> list[list[Value]]:
    """Returns, for each op, the operands that it may overwrite because nothing needs their memory later.

    Values in `kept` are needed to the end. An input of the program qualifies only if it is in `owned`. Memory
    that has a sliced or broadcast view never does.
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
    """Returns an add, mul or div as its in-place form, if an operand in `free` can hold the result.

    That saves an allocation and keeps the cache warm. Any other op is returned unchanged.
    """
    if op.target not in _IN_PLACE:
        return op
    commutes = op.target is not aten.div.Tensor and op.args.get("alpha", 1) == 1
    orders = [("self", "other")]
    if commutes:
        orders.append(("other", "self"))
    for first, second in orders:
        x, result = op[first], op.output
        if x not in free:
            continue
        if x.shape == result.shape and x.dtype == result.dtype and x.layout.dims == result.layout.dims:
            return replace(op, target=_IN_PLACE[op.target], args={**op.args, "self": x, "other": op[second]})
    return op
