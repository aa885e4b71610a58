"""Which rule each op has."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from meshwright.errors import RuleError
from meshwright.ir.program import Op
from meshwright.rules.rule import Groups, Kind, Rule, einsum, factors, numbered, split_notation
from meshwright.torch_internals import OpOverload

RuleMaker = Callable[[Op], Rule | None]

RULES: dict[Any, RuleMaker] = {}


def rule(*targets: Any) -> Callable[[RuleMaker], RuleMaker]:
    """Register a function that gives these ops' rule, or None for a call that it cannot describe.

    It must take sizes from shapes, not from arguments: it is also asked about the op that a rank runs.
    """

    def register(maker: RuleMaker) -> RuleMaker:
        RULES.update(dict.fromkeys(targets, maker))
        return maker

    return register


def register_rule(op: Any, notation: str, *, pinned: str = "", linear: Iterable[Iterable[int]] = ()) -> None:
    """Say how an op may be sharded, as in `register_rule(torch.ops.my.norm, "b h, h -> b h", pinned="h")`.

    A factor that an output lacks is summed over. `pinned` lists the factors that must stay whole, and
    `linear` the groups of operands through which a pending sum may pass.
    """
    if isinstance(op, str):
        op = _named(op)
    if not isinstance(op, OpOverload):
        op = getattr(op, "_opoverload", None) or getattr(op, "default", None)
    if not isinstance(op, OpOverload):
        raise RuleError("register_rule takes an op such as torch.ops.my_library.my_op, or its name.")
    inputs, _ = split_notation(notation, str(op))
    whole = pinned.replace(",", " ").split()
    if unknown := set(whole) - set(re.findall(r"\w+", notation)):
        raise RuleError(f"The rule {notation!r} for {op} has no factor {min(unknown)!r} to pin.")
    groups = _operand_groups(linear, len(inputs), op)
    RULES[op] = lambda call: einsum(call, notation, pinned=whole, linear=groups, dense=True)


def _operand_groups(linear: Iterable[Iterable[int]], count: int, op: OpOverload) -> Groups:
    groups = [set(group) if isinstance(group, Iterable) else set() for group in linear]
    if not all(group and group <= set(range(count)) for group in groups):
        raise RuleError(
            f"The rule for {op} has linear={linear!r}. Give groups of positions among its {count} tensor "
            "operands: [[0], [1]] for a product, or [[0, 1]] for a sum."
        )
    return tuple(dict.fromkeys(tuple(sorted(group)) for group in groups))


def _named(name: str) -> Any:
    found: Any = torch.ops
    for part in name.replace("::", ".").split("."):
        found = getattr(found, part, None)
    return found


def pointwise(op: Op, **facts: Any) -> Rule:
    dims = numbered(op.output.ndim)
    return factors(op, [dims] * len(op.inputs), [dims] * len(op.outputs), **{"kind": Kind.POINTWISE, **facts})


def replicated(op: Op) -> Rule:
    """Right for every op: each rank computes all of it."""
    inputs, outputs = ([[None] * value.ndim for value in values] for values in (op.inputs, op.outputs))
    return factors(op, inputs, outputs, dense=True)


def rule_for(op: Op) -> Rule | None:
    if op.target in RULES:
        return RULES[op.target](op)
    is_pointwise = isinstance(op.target, OpOverload) and torch.Tag.pointwise in op.target.tags
    return pointwise(op) if is_pointwise else None
