"""How long a flat program's values live, and which of them may share memory."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from meshwright.ir.program import Op, Reshard, Value
from meshwright.torch_internals import OpOverload, schema


def last_reads(ops: Sequence[Op], kept: Iterable[Value]) -> list[list[Value]]:
    """For each op, the values that nothing needs after it."""
    needed = set(kept)
    dying = []
    for op in reversed(ops):
        dying.append([value for value in dict.fromkeys(op.inputs + op.outputs) if value not in needed])
        needed.update(op.inputs)
    return dying[::-1]


@functools.cache
def may_alias(target: Any) -> bool:
    """Whether the op's results may share the memory of its first operand."""
    if isinstance(target, OpOverload):
        return schema(target).is_view or target is torch.ops.aten.contiguous.default
    return target is Reshard.SLICE


def memory_roots(ops: Iterable[Op]) -> dict[Value, Value]:
    """For each value that may be a view, the value whose memory it may share."""
    roots: dict[Value, Value] = {}
    for op in ops:
        if may_alias(op.target):
            roots.update(dict.fromkeys(op.outputs, roots.get(op.inputs[0], op.inputs[0])))
    return roots


def overwritable(ops: Sequence[Op], kept: Iterable[Value]) -> list[list[Value]]:
    """For each op, the operands whose memory nothing else needs once it has run.

    A program's inputs are never among them, and neither are broadcast views.
    """
    roots = memory_roots(ops)
    made = {value for op in ops for value in op.outputs}
    needed = {roots.get(value, value) for value in kept}
    needed.update(roots[op.output] for op in ops if op.target in _OVERLAPPING)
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


_OVERLAPPING = (
    torch.ops.aten.expand.default,
    torch.ops.aten.as_strided.default,
    torch.ops.aten.unfold.default,
)
