"""Which rule each op has."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from meshwright.errors import RuleError
from meshwright.ir.program import Op
from meshwright.rules.rule import Kind, Rule, einsum, factors, numbered
from meshwright.torch_internals import OpOverload

RuleMaker = Callable[[Op], Rule | None]

RULES: dict[Any, RuleMaker] = {}


def rule(*targets: Any) -> Callable[[RuleMaker], RuleMaker]:
    """Register a function that gives these ops' rule, or None for a call that it cannot describe."""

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
    groups = tuple(map(tuple, linear))
    RULES[op] = lambda call: einsum(call, notation, pinned=pinned.replace(",", " ").split(), linear=groups)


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
    return factors(op, [[None] * v.ndim for v in op.inputs], [[None] * v.ndim for v in op.outputs])


def rule_for(op: Op) -> Rule | None:
    if op.target in RULES:
        return RULES[op.target](op)
    is_pointwise = isinstance(op.target, OpOverload) and torch.Tag.pointwise in op.target.tags
    return pointwise(op) if is_pointwise else None
