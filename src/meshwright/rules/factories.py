"""Sharding rules of the ops that create tensors: constants, ranges and random ops."""

import functools
from typing import Any

import torch

from meshwright.ir.program import Op
from meshwright.ir.sizes import is_whole, normal
from meshwright.rules.op_info import Treatment
from meshwright.rules.registry import pointwise, rule
from meshwright.rules.rule import OpShard, Rule, RuleKind, einsum, factors, numbered

aten = torch.ops.aten


@functools.cache
def is_random(target: Any) -> bool:
    """Whether an op uses the random number generator."""
    # ATen's fused attention kernels have the tag because of their dropout, which capture always separates.
    is_attention = str(target).startswith("aten.") and "attention" in str(target)
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) and not is_attention


@rule(aten.full.default, treatment=Treatment.ELEMENTWISE)
@rule(aten.rand.default, aten.randn.default, aten.randint.default, aten.randint.low)
def _sized(op: Op) -> Rule:
    """Shards any dim. Each rank creates only its own shard."""
    dims = numbered(op.output.ndim)
    return factors(
        op, [], [dims], kind=RuleKind.POINTWISE, lower=lambda shard: op.with_args(size=shard.shape)
    )


@rule(aten.arange.start_step)
def _arange(op: Op) -> Rule:
    """Shards a range of integers. Each rank counts from the start of its own shard."""

    def lower(shard: OpShard) -> Op:
        start = normal(op["start"] + shard.start("n") * op["step"])
        return op.with_args(start=start, end=normal(start + shard.size("n") * op["step"]))

    # A range of floats would round differently from another start, so it is not sharded.
    has_integer_bounds = all(is_whole(op[name]) for name in ("start", "end", "step"))
    is_exact = has_integer_bounds and not op.output.dtype.is_floating_point
    return factors(op, [], [["n" if is_exact else None]], ranged=["n"], kind=RuleKind.POINTWISE, lower=lower)


# Random ops that use only the shape and dtype of their operand, and not its values.
FILLED_BY_CHANCE = (
    aten.bernoulli.p,
    aten.uniform.default,
    aten.normal_functional.default,
    aten.exponential.default,
    aten.cauchy.default,
    aten.geometric.default,
    aten.log_normal.default,
    aten.randint_like.default,
    aten.randint_like.low_dtype,
    aten.rand_like.default,
    aten.randn_like.default,
)


@rule(
    *FILLED_BY_CHANCE,
    aten.bernoulli.default,
    aten.native_dropout.default,
    aten.poisson.default,
    aten.normal.Tensor_Tensor,
    aten.normal.Tensor_float,
    aten.normal.float_Tensor,
)
def _random_like(op: Op) -> Rule:
    return pointwise(op)


@rule(aten.multinomial.default)
def _multinomial(op: Op) -> Rule:
    return einsum(op, "... _ -> ... _")
