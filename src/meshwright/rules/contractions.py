"""Matrix products and convolutions. A bias is its own add, so that it meets a pending sum once."""

from typing import Any

import torch

from meshwright.ir.program import Op, Value
from meshwright.ir.sizes import quotient
from meshwright.kernels.linear import linear, matmul, outer_sum
from meshwright.rules.registry import rule
from meshwright.rules.rule import OpShard, Rule, RuleKind, each, einsum, factors

aten = torch.ops.aten


@rule(linear)
def _linear(op: Op) -> Rule:
    return einsum(op, "... m k, n k -> ... m n", linear=each(op), kind=RuleKind.CONTRACTION)


@rule(outer_sum)
def _outer_sum(op: Op) -> Rule:
    return einsum(op, "... k m, ... k n -> m n", linear=each(op), kind=RuleKind.CONTRACTION)


@rule(matmul, aten.mm.default, aten.bmm.default)
def _matmul(op: Op) -> Rule:
    return einsum(op, "... m k, ... k n -> ... m n", linear=each(op), kind=RuleKind.CONTRACTION)


@rule(aten.mv.default, aten.dot.default, aten.vdot.default)
def _times_vector(op: Op) -> Rule:
    return einsum(op, "... k, k -> ...", linear=each(op), kind=RuleKind.CONTRACTION)


def _convolution_rule(op: Op, result: Value, is_forward: bool) -> Rule | None:
    """Channels are `(group k)` going in and `(group n)` coming out. Capture splits the bias off."""
    if op["bias"] is not None if is_forward else op["output_mask"][2]:
        return None
    space = [None] * (op["input"].ndim - 2)
    x, out = ["m", ("group", "k"), *space], ["m", ("group", "n"), *space]
    weight = [("group", "k"), "n", *space] if op["transposed"] else [("group", "n"), "k", *space]
    grouped = result if op["transposed"] else op["input"]
    groups = quotient(grouped.shape[1], op["weight"].shape[1]) or 1

    def lower(shard: OpShard) -> Op:
        return op.with_args(groups=shard.size("group"))

    facts: dict[str, Any] = {"sizes": {"group": groups}, "kind": RuleKind.CONTRACTION, "lower": lower}
    if is_forward:
        return factors(op, [x, weight], [out], linear=each(op), **facts)
    return factors(op, [out, x, weight], [x, weight, []], **facts)


@rule(aten.convolution.default)
def _convolution(op: Op) -> Rule | None:
    return _convolution_rule(op, op.output, is_forward=True)


@rule(aten.convolution_backward.default)
def _convolution_backward(op: Op) -> Rule | None:
    return _convolution_rule(op, op["grad_output"], is_forward=False)
