"""Users' own ops: the sharding rules that they declare."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from meshwright.errors import RuleError
from meshwright.ir.program import Op, Value
from meshwright.ir.sizes import product
from meshwright.kernels.library import OnCopies
from meshwright.kernels.local_map import OnShards
from meshwright.kernels.user import Opaque, name_of
from meshwright.rules.registry import RULES, replicated, rule
from meshwright.rules.rule import Groups, OpShard, Rule, einsum, factors, split_notation
from meshwright.torch_internals import OpOverload

BATCH_ONLY = "batch only"


@dataclass(frozen=True)
class Declared:
    """A rule as a user gives it."""

    notation: str
    pinned: tuple[str, ...]
    linear: Groups

    def __call__(self, op: Op) -> Rule:
        if self.notation != BATCH_ONLY:
            found = einsum(op, self.notation, pinned=self.pinned, linear=self.linear, dense=True)
            # Only its operands tell the op which shard to make.
            given = {factor for dims in found.inputs for dim in dims for factor in dim}
            return replace(found, pinned=found.pinned | (found.sizes.keys() - given))
        rows = op.output.shape[:1]
        if not rows or any(v.shape[:1] != rows for v in op.outputs) or not batched_operands(op):
            shapes = ", ".join(str(list(value.shape)) for value in op.inputs + op.outputs)
            raise RuleError(
                f"The rule {BATCH_ONLY!r} does not suit {op.name}, whose tensors have shapes {shapes}: every "
                "result and some operand must start with the batch. Write its factors out instead."
            )
        inputs, outputs = (
            [["batch" if v.shape[:1] == rows else None, *[None] * (v.ndim - 1)] for v in values]
            for values in (op.inputs, op.outputs)
        )
        return factors(op, inputs, outputs, dense=True)


def batched_operands(op: Op) -> list[Value]:
    return [value for value in op.inputs if value.shape[:1] == op.output.shape[:1]]


def declared_for(function: Any) -> Declared | None:
    found = RULES.get(function.op if isinstance(function, OnCopies) else function)
    return found if isinstance(found, Declared) else None


@rule(Opaque)
def _opaque(op: Op) -> Rule | None:
    """The declared rule of a user's function, or the rule of its backward that follows from it."""
    declared = declared_for(op.target.function)
    if declared is None:
        return None
    if op.target.is_backward:
        forward = declared(Op(Opaque(op.target.function), {"leaves": op["leaves"]}, op["grads"]))
        gradients = tuple(forward.inputs[position] for position in op["wanted"])
        found = replace(forward, inputs=forward.inputs + forward.outputs, outputs=gradients, linear=())
    else:
        found = declared(op)

    def lower(shard: OpShard) -> Op:
        shapes = tuple(
            tuple(product(map(shard.size, dim)) if dim else size for dim, size in zip(dims, value.shape))
            for dims, value in zip(found.outputs, op.outputs)
        )
        return op.with_args(shapes=shapes)

    return replace(found, lower=lower)


@rule(OnShards)
def _on_shards(op: Op) -> Rule:
    return replicated(op)  # No cut spreads through it, and no pass may split it.


def register_rule(op: Any, notation: str, *, pinned: str = "", linear: Iterable[Iterable[int]] = ()) -> None:
    """Say how a `torch.library` op or an `autograd.Function` may be sharded, in forward and backward.

    `notation` is as in `"b s h, h -> b s h"`, or `"batch only"`. A factor that an output lacks is summed
    over. `pinned` lists the factors that must stay whole, and `linear` the groups of operands through which
    a pending sum may pass.
    """
    op = user_op(op)
    whole, linear = tuple(pinned.replace(",", " ").split()), list(linear)
    if notation == BATCH_ONLY and (whole or linear):
        raise RuleError(f"The rule {BATCH_ONLY!r} for {name_of(op)} takes neither `pinned` nor `linear`.")
    inputs = [] if notation == BATCH_ONLY else split_notation(notation, name_of(op))[0]
    if unknown := set(whole) - set(re.findall(r"\w+", notation)):
        raise RuleError(f"The rule {notation!r} for {name_of(op)} has no factor {min(unknown)!r} to pin.")
    RULES[op] = Declared(notation, whole, _operand_groups(linear, len(inputs), op))


def user_op(op: Any) -> Any:
    """The overload, or the subclass of `autograd.Function`, that `op` stands for."""
    if isinstance(op, str):
        parts, op = re.split(r"::|\.", op), torch.ops
        for part in parts:
            op = getattr(op, part, None)
    function = getattr(op, "__self__", op)  # As in `MyFunction.apply`.
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        return function
    if not isinstance(op, OpOverload):
        op = getattr(op, "_opoverload", None) or getattr(op, "default", None)
    if not isinstance(op, OpOverload):
        raise RuleError(
            "A rule takes an op such as torch.ops.my_library.my_op, its name, or a subclass of "
            "torch.autograd.Function. A plain Python function needs none."
        )
    return op


def _operand_groups(linear: Sequence[Iterable[int]], count: int, op: Any) -> Groups:
    groups = [set(group) if isinstance(group, Iterable) else set() for group in linear]
    if not all(group and group <= set(range(count)) for group in groups):
        raise RuleError(
            f"The rule for {name_of(op)} has linear={linear!r}. Give groups of positions among its {count} "
            "tensor operands: [[0], [1]] for a product, or [[0, 1]] for a sum."
        )
    return tuple(dict.fromkeys(tuple(sorted(group)) for group in groups))
