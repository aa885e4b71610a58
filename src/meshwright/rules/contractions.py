"""Sharding rules and costs of matmuls and convolutions.

Capture makes a bias a separate add. Otherwise every rank would add it to its own term of a partial result.
"""

import functools
import math
from dataclasses import replace
from typing import Any

import torch

from meshwright.ir.program import Op, Value
from meshwright.ir.sizes import quotient
from meshwright.kernels.linear import linear, linear_with_bias, matmul, outer_sum
from meshwright.rules.op_info import Treatment
from meshwright.rules.registry import register, rule
from meshwright.rules.rule import OpShard, Rule, RuleKind, each, einsum, factors
from meshwright.rules.work import LocalShapes, Matmul, Work, matmul_of

aten = torch.ops.aten


_LINEAR = "... m k, n k -> ... m n"
_MATMUL = "... m k, ... k n -> ... m n"


def _contraction(notation: str, op: Op) -> Rule:
    return einsum(op, notation, linear=each(op), kind=RuleKind.CONTRACTION)


def _contraction_work(notation: str, op: Op, shapes: LocalShapes) -> Work:
    return Work((matmul_of(_contraction(notation, op), shapes.inputs, shapes.outputs),))


def _register_contraction(notation: str, *targets: Any, **facts: Any) -> None:
    """Registers ops of two operands, whose sharding rule and cost both follow from one einsum."""
    maker, work = functools.partial(_contraction, notation), functools.partial(_contraction_work, notation)
    register(*targets, rule=maker, work=work, treatment=Treatment.LIBRARY, **facts)


_register_contraction(_LINEAR, linear, is_matmul=True)
_register_contraction("... k m, ... k n -> m n", outer_sum, is_matmul=True)
_register_contraction(_MATMUL, matmul, aten.mm.default, aten.bmm.default, is_matmul=True)
# These are bound by memory traffic, so they do not count as matmuls.
_register_contraction("... k, k -> ...", aten.mv.default, aten.dot.default, aten.vdot.default)


def _work_with_bias(notation: str, bias: str, op: Op, shapes: LocalShapes) -> Work:
    """Returns the work of the matmul alone, since its kernel adds the argument `bias` for free."""
    plain = replace(op, args={name: given for name, given in op.args.items() if name != bias})
    inputs = [shapes[value] for value in plain.inputs]
    return Work((matmul_of(_contraction(notation, plain), inputs, shapes.outputs),))


# The `fuse_bias` pass puts these into a program after it is sharded, so they need no rule.
register(
    linear_with_bias,
    work=functools.partial(_work_with_bias, _LINEAR, "bias"),
    is_matmul=True,
    treatment=Treatment.LIBRARY,
)
register(aten.addmm.default, work=functools.partial(_work_with_bias, _MATMUL, "self"), is_matmul=True)


def _convolution_rule(op: Op, result: Value, is_forward: bool) -> Rule | None:
    """Returns the rule of a convolution or of its backward, or None if the call involves a bias.

    Input channels are `(group k)`, and output channels `(group n)`. Spatial dims are never sharded.
    """
    has_bias = op["bias"] is not None if is_forward else op["output_mask"][2]
    if has_bias:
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


def _convolution_work(op: Op, shapes: LocalShapes) -> Work:
    """Returns a convolution as a matmul over patches. Backward runs one for each gradient that it gives."""
    x, weight = shapes[op["input"]], shapes[op["weight"]]
    if op.target is aten.convolution.default:
        out, count = shapes.outputs[0], 1
    else:
        out, count = shapes[op["grad_output"]], sum(op["output_mask"][:2])
    image, grouped = (x, out) if op["transposed"] else (out, x)
    groups = max(grouped[1] // max(weight[1], 1), 1)
    pixels, patch = image[0] * math.prod(image[2:]), math.prod(weight[1:])
    return Work((Matmul(groups, pixels, max(weight[0] // groups, 1), patch),) * count)


@rule(aten.convolution.default, work=_convolution_work, is_matmul=True)
def _convolution(op: Op) -> Rule | None:
    return _convolution_rule(op, op.output, is_forward=True)


@rule(aten.convolution_backward.default, work=_convolution_work, is_matmul=True)
def _convolution_backward(op: Op) -> Rule | None:
    return _convolution_rule(op, op["grad_output"], is_forward=False)
