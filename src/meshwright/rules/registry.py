"""Which rule each op has."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from meshwright.ir.program import Op, Value
from meshwright.ir.sizes import Shape
from meshwright.rules.rule import Rule, RuleKind, factors, numbered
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


def pointwise(op: Op, **facts: Any) -> Rule:
    """Most ops are these, on a few shapes, so they share their rules and all that is derived from them."""
    inputs, outputs = (tuple(value.shape for value in values) for values in (op.inputs, op.outputs))
    return _pointwise(op.target, inputs, outputs, tuple(facts.items()))


@functools.lru_cache(maxsize=1 << 12)
def _pointwise(
    target: Any, inputs: tuple[Shape, ...], outputs: tuple[Shape, ...], facts: tuple[Any, ...]
) -> Rule:
    operands, results = (
        tuple(Value(shape, torch.float32) for shape in shapes) for shapes in (inputs, outputs)
    )
    op, dims = Op(target, {"operands": operands}, results), numbered(len(outputs[0]))
    return factors(
        op, [dims] * len(inputs), [dims] * len(outputs), **{"kind": RuleKind.POINTWISE, **dict(facts)}
    )


def replicated(op: Op) -> Rule:
    """Right for every op: each rank computes all of it."""
    inputs, outputs = ([[None] * value.ndim for value in values] for values in (op.inputs, op.outputs))
    return factors(op, inputs, outputs, dense=True)


def rule_for(op: Op) -> Rule | None:
    if op.target in RULES:
        return RULES[op.target](op)
    if isinstance(op.target, OpOverload):
        return pointwise(op) if torch.Tag.pointwise in op.target.tags else None
    # A kernel that is made for one of the user's functions has the rule of its class.
    return RULES[type(op.target)](op) if type(op.target) in RULES else None
