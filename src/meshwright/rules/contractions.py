"""Matrix products and convolutions. A bias is its own add, so that it meets a pending sum once."""

import torch
from torch import Tensor

from meshwright.ir.program import Op
from meshwright.rules.registry import rule
from meshwright.rules.rule import Kind, Rule, Shard, each, einsum, factors

aten = torch.ops.aten


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, weight)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """The sum over rows of outer products, which is the gradient of a weight."""
    return left.flatten(0, -2).T @ right.flatten(0, -2)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return left @ right


@rule(linear)
def _linear(op: Op) -> Rule:
    return einsum(op, "... m k, n k -> ... m n", linear=each(op), kind=Kind.CONTRACTION)


@rule(outer_sum)
def _outer_sum(op: Op) -> Rule:
    return einsum(op, "... k m, ... k n -> m n", linear=each(op), kind=Kind.CONTRACTION)


@rule(matmul, aten.mm.default, aten.bmm.default)
def _matmul(op: Op) -> Rule:
    return einsum(op, "... m k, ... k n -> ... m n", linear=each(op), kind=Kind.CONTRACTION)


@rule(aten.mv.default, aten.dot.default)
def _times_vector(op: Op) -> Rule:
    return einsum(op, "... k, k -> ...", linear=each(op), kind=Kind.CONTRACTION)


def _convolution_dims(op: Op, has_bias: bool) -> tuple[list[str | None], ...]:
    """The dims of the input, the weight and the output."""
    space = [None] * (op["input"].ndim - 2)
    out = "n" if op["groups"] == 1 else None
    # The bias, and its gradient, would be counted once for each shard of the input channels.
    into = "k" if op["groups"] == 1 and not has_bias else None
    return (
        ["m", into, *space],
        [into, out, *space] if op["transposed"] else [out, into, *space],
        ["m", out, *space],
    )


@rule(aten.convolution.default)
def _convolution(op: Op) -> Rule:
    x, weight, out = _convolution_dims(op, op["bias"] is not None)
    return factors(op, {"input": x, "weight": weight, "bias": out[1:2]}, [out], kind=Kind.CONTRACTION)


@rule(aten.convolution_backward.default)
def _convolution_backward(op: Op) -> Rule:
    x, weight, out = _convolution_dims(op, op["output_mask"][2])

    def lower(shard: Shard) -> Op:
        return op.with_args(bias_sizes=(shard.size("n"),)) if shard.is_cut("n") else op

    return factors(op, [out, x, weight], [x, weight, out[1:2]], kind=Kind.CONTRACTION, lower=lower)
