"""`mw.register_rule`: the sharding rules and costs that users declare for their own ops.

A declaration is stored as an override of the op's `OpInfo`. If the op runs untraced, the rule and the cost of
its backward are derived from those of its forward.
"""

import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from meshwright.errors import RuleError
from meshwright.ir.program import Op, Program, Value
from meshwright.ir.sizes import evaluate_shape, product
from meshwright.kernels.eager_module import EagerModule
from meshwright.kernels.library import OnCopies
from meshwright.kernels.local_map import OnShards
from meshwright.kernels.user import Opaque, name_of
from meshwright.rules.op_info import always_nonlinear
from meshwright.rules.registry import Facts, op_info, override, register_class, replicated
from meshwright.rules.rule import Groups, OpShard, Rule, einsum, factors, split_notation
from meshwright.rules.work import LocalShape, LocalShapes, Matmul, Work, matmul_of
from meshwright.torch_internals import OpOverload

BATCH_ONLY = "batch only"

# It is given the shape of each tensor operand's shard, and lists the matmuls that the op runs on them.
CostFunction = Callable[..., Iterable[Sequence[int]]]


@dataclass(frozen=True)
class Declared:
    """The arguments of one `register_rule` call. Calling it on an op returns that op's `Rule`."""

    notation: str
    pinned: tuple[str, ...]
    linear: Groups
    cost: Literal["matmul"] | CostFunction | None = None

    def __call__(self, op: Op) -> Rule:
        if self.notation != BATCH_ONLY:
            found = einsum(op, self.notation, pinned=self.pinned, linear=self.linear, dense=True)
            # Pin the factors that only outputs have, since nothing would tell the op which shard to make.
            given = {factor for dims in found.inputs for dim in dims for factor in dim}
            return replace(found, pinned=found.pinned | (found.sizes.keys() - given))
        batch = op.output.shape[:1]
        if not batch or any(v.shape[:1] != batch for v in op.outputs) or not batched_operands(op):
            shapes = ", ".join(str(list(value.shape)) for value in op.inputs + op.outputs)
            raise RuleError(
                f"The rule {BATCH_ONLY!r} does not suit {op.name}, whose tensors have shapes {shapes}: every "
                "result and some operand must start with the batch. Write its factors out instead."
            )
        inputs, outputs = (
            [["batch" if v.shape[:1] == batch else None, *[None] * (v.ndim - 1)] for v in values]
            for values in (op.inputs, op.outputs)
        )
        return factors(op, inputs, outputs, dense=True)

    def matmuls(self, op: Op, inputs: Sequence[LocalShape], outputs: Sequence[LocalShape]) -> list[Matmul]:
        """Returns the matmuls that `cost` gives for the forward `op`, on shards of these shapes."""
        if not callable(self.cost):
            return [matmul_of(self(op), inputs, outputs)]
        listed = self.cost(*inputs)
        found = list(listed) if isinstance(listed, Iterable) else []
        if not found or not all(map(_are_matmul_sizes, found)):
            raise RuleError(
                f"The cost function of {op.name} returned {listed!r}. Return a list with one (m, n, k) or "
                "(batch, m, n, k) of whole numbers for each matmul."
            )
        return [Matmul(*map(int, sizes if len(sizes) == 4 else (1, *sizes))) for sizes in found]

    def work(self, op: Op, shapes: LocalShapes) -> Work:
        """Returns the work of the op, or of its backward where that runs as one op."""
        if not (isinstance(op.target, Opaque) and op.target.is_backward):
            return Work(tuple(self.matmuls(op, shapes.inputs, shapes.outputs)))
        forward = _forward_of(op)
        count = len(forward.inputs)
        forward_matmuls = self.matmuls(forward, shapes.inputs[:count], shapes.inputs[count:])
        # Backward runs forward again, and then each matmul has a gradient for each of its two operands.
        kernels = list(forward_matmuls)
        for batch, m, n, k in forward_matmuls:
            if callable(self.cost) or 0 in op["wanted"]:
                kernels.append(Matmul(batch, m, k, n))
            if callable(self.cost) or 1 in op["wanted"]:
                kernels.append(Matmul(batch, k, n, m))
        return Work(tuple(kernels))


def _are_matmul_sizes(sizes: Any) -> bool:
    if not isinstance(sizes, Sequence) or len(sizes) not in (3, 4):
        return False
    return all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in sizes)


def _forward_of(backward: Op) -> Op:
    """Returns the forward op of a user's backward. The incoming gradients stand in for its results."""
    return Op(Opaque(backward.target.function), {"leaves": backward["leaves"]}, backward["grads"])


def batched_operands(op: Op) -> list[Value]:
    """Returns the operands whose first dim has the size of the first result's, which "batch only" shards."""
    return [value for value in op.inputs if value.shape[:1] == op.output.shape[:1]]


def declared_for(function: Any) -> Declared | None:
    """Returns what the user registered for an op or an `autograd.Function`, or None."""
    found = op_info(function.op if isinstance(function, OnCopies) else function).rule
    return found if isinstance(found, Declared) else None


def describe_declared_rules(program: Program) -> str:
    """Returns what users have declared for a flat program's ops, as text for the key of a cached search."""
    lines = set()
    for op in program.forward:
        declared = declared_for(op.target.function if isinstance(op.target, Opaque) else op.target)
        if declared is None:
            continue
        cost: Any = declared.cost
        if callable(cost):  # A function has no stable repr, so use what it returns.
            cost = declared.matmuls(op, [evaluate_shape(v.shape, program.sizes) for v in op.inputs], [])
        lines.add(repr((op.name, declared.notation, declared.pinned, declared.linear, cost)))
    return "\n".join(sorted(lines))


def _opaque_rule(op: Op) -> Rule | None:
    """Returns the declared rule of an untraced function or, for its backward, the rule derived from it.

    Backward takes forward's inputs and the gradients of its outputs. Each gradient has the factors of its
    tensor.
    """
    declared = declared_for(op.target.function)
    if declared is None:
        return None
    if op.target.is_backward:
        forward = declared(_forward_of(op))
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


def _opaque_facts(target: Opaque) -> Facts:
    """Returns the `OpInfo` fields of an untraced function, or of its backward."""
    facts: Facts = {"rule": _opaque_rule}
    declared = declared_for(target.function)
    if declared and declared.cost:
        facts |= {"work": declared.work, "is_matmul": True}
    if not (target.is_backward and target.is_linear):
        facts["is_nonlinear"] = always_nonlinear
    return facts


register_class(Opaque, _opaque_facts)
# No sharding propagates through a function under `local_map`, and no pass may split it.
register_class(OnShards, lambda target: {"rule": replicated})


def _eager_module_rule(op: Op) -> Rule:
    """Lets a split of the rows pass through a module that runs eagerly. Its target fixes the layouts."""
    dims = [
        [f"rows of {value.shape[0]}" if is_split and not dim else None for dim in range(value.ndim)]
        for value, is_split in zip(op.inputs + op.outputs, op["splits"])
    ]
    return factors(op, dims[: len(op.inputs)], dims[len(op.inputs) :])


register_class(EagerModule, lambda target: {"rule": _eager_module_rule, "is_hidden_from_fx": True})


def register_rule(
    op: Any,
    notation: str,
    *,
    pinned: str = "",
    linear: Iterable[Iterable[int]] = (),
    cost: Literal["matmul"] | CostFunction | None = None,
) -> None:
    """Says how a `torch.library` op or an `autograd.Function` may be sharded, in forward and backward.

    `notation` is as in `"b s h, h -> b s h"`, or `"batch only"`. A factor that an output lacks is summed
    over. `pinned` lists the factors that must not be sharded, and `linear` the groups of operands through
    which a partial sum may pass.

    With no `cost`, the op is priced by the bytes that it reads and writes. `cost="matmul"` prices it as a
    matmul of its first two operands. A function instead takes the shape of each operand's shard, and returns
    a list of the `(m, n, k)` or `(batch, m, n, k)` of each matmul that the op runs. With either, the op also
    counts as a matmul for selective recomputation and for cutting a pipeline.
    """
    op = user_op(op)
    unsharded, linear = tuple(pinned.replace(",", " ").split()), list(linear)
    if notation == BATCH_ONLY and (unsharded or linear):
        raise RuleError(f"The rule {BATCH_ONLY!r} for {name_of(op)} takes neither `pinned` nor `linear`.")
    inputs = [] if notation == BATCH_ONLY else split_notation(notation, name_of(op))[0]
    if unknown := set(unsharded) - set(re.findall(r"\w+", notation)):
        raise RuleError(f"The rule {notation!r} for {name_of(op)} has no factor {min(unknown)!r} to pin.")
    _check_cost(cost, notation, name_of(op))
    declared = Declared(notation, unsharded, _operand_groups(linear, len(inputs), op), cost)
    if cost is None:
        override(op, rule=declared)
    else:
        override(op, rule=declared, work=declared.work, is_matmul=True)


def _check_cost(cost: Any, notation: str, name: str) -> None:
    """Raises unless `cost` is valid. For "matmul", the notation must say what m, n and k are."""
    if cost is None or callable(cost):
        return
    if cost != "matmul":
        raise RuleError(f"The rule for {name} has cost={cost!r}. Give 'matmul', or a function of shapes.")
    terms = []
    if notation != BATCH_ONLY:
        inputs, outputs = split_notation(notation, name)
        terms = [set(re.findall(r"\w+", term)) for term in (*inputs[:2], outputs[0])]
    if len(terms) < 3 or "_" in set().union(*terms) or not (terms[0] & terms[1]) - terms[2]:
        raise RuleError(
            f"With cost='matmul', the rule {notation!r} for {name} must sum over a factor of its first two "
            "operands, and name every dim of those and of its first result, as 'm k, k n -> m n' does. Pin "
            "a factor instead of writing '_', or give `cost` a function of the shapes."
        )


def user_op(op: Any) -> Any:
    """Returns the overload, or the subclass of `autograd.Function`, that a user's `op` argument refers to."""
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
    """Checks a user's `linear` against the number of operands, and returns it sorted and without repeats."""
    groups = [set(group) if isinstance(group, Iterable) else set() for group in linear]
    if not all(group and group <= set(range(count)) for group in groups):
        raise RuleError(
            f"The rule for {name_of(op)} has linear={linear!r}. Give groups of positions among its {count} "
            "tensor operands: [[0], [1]] for a matmul, or [[0, 1]] for a sum."
        )
    return tuple(dict.fromkeys(tuple(sorted(group)) for group in groups))
