"""Users' own ops: the rules that they declare, and the kernel that runs one as a single op."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from meshwright.errors import RuleError
from meshwright.ir.program import Op, Value
from meshwright.ir.sizes import Shape, product
from meshwright.rules.library import OnCopies, tensors_of, without_draws
from meshwright.rules.registry import RULES
from meshwright.rules.rule import Groups, Rule, Shard, einsum, factors, split_notation
from meshwright.torch_internals import OpOverload, pytree

BATCH_ONLY = "batch only"


@dataclass(frozen=True)
class Declared:
    """A rule as a user gives it."""

    notation: str
    pinned: tuple[str, ...]
    linear: Groups

    def __call__(self, op: Op) -> Rule:
        if self.notation != BATCH_ONLY:
            rule = einsum(op, self.notation, pinned=self.pinned, linear=self.linear, dense=True)
            # Only its operands tell the op which shard to make.
            given = {factor for dims in rule.inputs for dim in dims for factor in dim}
            return replace(rule, pinned=rule.pinned | (rule.sizes.keys() - given))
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


def name_of(function: Any) -> str:
    return str(function) if isinstance(function, OpOverload | OnCopies) else function.__name__


def _operand_groups(linear: Sequence[Iterable[int]], count: int, op: Any) -> Groups:
    groups = [set(group) if isinstance(group, Iterable) else set() for group in linear]
    if not all(group and group <= set(range(count)) for group in groups):
        raise RuleError(
            f"The rule for {name_of(op)} has linear={linear!r}. Give groups of positions among its {count} "
            "tensor operands: [[0], [1]] for a product, or [[0, 1]] for a sum."
        )
    return tuple(dict.fromkeys(tuple(sorted(group)) for group in groups))


@dataclass(frozen=True)
class Opaque:
    """The target of an op that runs a user's function, or its backward, without looking inside.

    Backward runs forward again, since nothing says how the tensors that it saves are sharded.
    """

    function: Any
    is_backward: bool = False
    is_linear: bool = True  # Whether backward was seen to be linear in its gradients.

    @property
    def label(self) -> str:
        if isinstance(self.function, OpOverload | OnCopies) and not self.is_backward:
            return str(self.function)
        return f"{name_of(self.function)}.{'backward' if self.is_backward else 'forward'}"

    def __call__(
        self,
        leaves: Sequence[Any],
        structure: Any,
        autocast: torch.dtype | None,
        grads: Sequence[Tensor] = (),
        wanted: Sequence[int] = (),
        shapes: Sequence[Shape] | None = None,
    ) -> list[Any]:
        """`wanted` has the positions, among the tensors in `leaves`, of those that get a gradient."""
        if self.is_backward:
            tensors, found = self.gradients(leaves, structure, autocast, grads, wanted)
            results = [torch.zeros_like(x) if grad is None else grad for x, grad in zip(tensors, found)]
        else:
            results = tensors_of(self.forward(leaves, structure, autocast))
        if shapes is not None and [list(x.shape) for x in results] != list(map(list, shapes)):
            raise RuleError(
                f"{self.label} returned shapes {[list(x.shape) for x in results]}, where the program needs "
                f"{list(map(list, shapes))}. They must follow from its operands' shapes, not their values."
            )
        # A program may write over a result, so none shares memory with another tensor.
        taken, owned = {x.untyped_storage().data_ptr() for x in tensors_of([*leaves, *grads])}, []
        for result in results:
            address = result.untyped_storage().data_ptr()
            owned.append((result.clone() if address in taken else result).detach().contiguous())
            taken.add(address)
        return owned

    def forward(self, leaves: Sequence[Any], structure: Any, autocast: torch.dtype | None) -> Any:
        args, kwargs = pytree.tree_unflatten(list(leaves), structure)
        call = getattr(self.function, "apply", self.function)
        with torch.autocast(tensors_of(leaves)[0].device.type, autocast, enabled=autocast is not None):
            return without_draws(call, *args, **kwargs) if type(call) is OnCopies else call(*args, **kwargs)

    def gradients(
        self,
        leaves: Sequence[Any],
        structure: Any,
        autocast: torch.dtype | None,
        grads: Sequence[Tensor],
        wanted: Sequence[int],
    ) -> tuple[list[Tensor], Sequence[Tensor | None]]:
        # Copies, because hand-written backward kernels often write over what they are given.
        own = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        sources = [tensors_of(own)[position].requires_grad_() for position in wanted]
        with torch.enable_grad():
            results = tensors_of(self.forward(own, structure, autocast))
        roots, seeds = zip(*((x, grad.clone()) for x, grad in zip(results, grads) if x.requires_grad))
        return sources, torch.autograd.grad(roots, sources, seeds, allow_unused=True)

    def rule(self, op: Op) -> Rule | None:
        declared = declared_for(self.function)
        if declared is None:
            return None
        if self.is_backward:
            forward = declared(Op(Opaque(self.function), {"leaves": op["leaves"]}, op["grads"]))
            gradients = tuple(forward.inputs[position] for position in op["wanted"])
            rule = replace(forward, inputs=forward.inputs + forward.outputs, outputs=gradients, linear=())
        else:
            rule = declared(op)

        def lower(shard: Shard) -> Op:
            shapes = tuple(
                tuple(product(map(shard.size, dim)) if dim else size for dim, size in zip(dims, value.shape))
                for dims, value in zip(rule.outputs, op.outputs)
            )
            return op.with_args(shapes=shapes)

        return replace(rule, lower=lower)
