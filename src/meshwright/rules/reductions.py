"""Sharding rules of the ops that reduce, scan, sort or normalise along some dims."""

from typing import Any

import torch

from meshwright.ir.program import Op
from meshwright.rules.op_info import Treatment, always_nonlinear
from meshwright.rules.registry import register, rule
from meshwright.rules.rule import FIRST, Rule, factors, numbered

aten = torch.ops.aten

# A hand-written backward that applies one of these to its gradient is not linear in it.
register(
    aten.linalg_vector_norm,
    aten.amax,
    aten.amin,
    aten.max,
    aten.min,
    aten.topk,
    aten.sort,
    is_nonlinear=always_nonlinear,
)

COMBINED_BY = {
    aten.sum.dim_IntList: "sum",
    aten.amax.default: "max",
    aten.amin.default: "min",
    aten.any.dims: "max",
    aten.all.dims: "min",
}


def reduced_dims(op: Op) -> list[int]:
    """Returns the dims that a reduction combines, as non-negative numbers."""
    ndim, dim = op["self"].ndim, op["dim"]
    if dim == () and op.target in (aten.any.dims, aten.all.dims):
        return []  # For the other ops, no dims means all.
    dims = [dim] if isinstance(dim, int) else dim or range(ndim)
    return [dim % ndim for dim in dims] if ndim else []


def _reduction(op: Op, dims: list[str | None], **facts: Any) -> Rule:
    """Returns the rule of a reduction whose operand has the factors `dims`."""
    reduced = reduced_dims(op)
    kept = [None if i in reduced else f for i, f in enumerate(dims) if op["keepdim"] or i not in reduced]
    return factors(op, [dims], [kept] * len(op.outputs), **facts)


@rule(aten.sum.dim_IntList, aten.amax.default, aten.amin.default, treatment=Treatment.REDUCTION)
@rule(aten.any.dims, aten.all.dims)
def _combinable(op: Op) -> Rule:
    """Shards any dim. If a reduced dim is sharded, the result is a partial sum, maximum or minimum."""
    is_linear = op.target is aten.sum.dim_IntList and op["self"].dtype == op.output.dtype
    reduction = COMBINED_BY[op.target]
    return _reduction(op, numbered(op["self"].ndim), reduction=reduction, linear=FIRST if is_linear else ())


@rule(aten.histc.default)
def _histogram(op: Op) -> Rule | None:
    # With no bounds given, the op takes them from the full tensor, so it cannot be sharded.
    return None if op["min"] == op["max"] else factors(op, [numbered(op["self"].ndim)], [[None]])


@rule(aten.logsumexp.default, treatment=Treatment.REDUCTION)
@rule(
    aten.argmax.default,
    aten.argmin.default,
    aten.max.dim,
    aten.min.dim,
    aten.median.dim,
    aten.nanmedian.dim,
    aten.kthvalue.default,
    aten.mode.default,
    aten.prod.dim_int,
    aten.linalg_vector_norm.default,
)
def _needs_full_dims(op: Op) -> Rule:
    """Shards only the dims that are not reduced, since no all-reduce combines these results."""
    return _reduction(op, numbered(op["self"].ndim, without=reduced_dims(op)))


@rule(
    aten._softmax.default,
    aten._log_softmax.default,
    aten._softmax_backward_data.default,
    aten._log_softmax_backward_data.default,
    treatment=Treatment.REDUCTION,
)
@rule(
    aten._safe_softmax.default,
    aten.cumsum.default,
    aten.cumprod.default,
    aten.cummax.default,
    aten.cummin.default,
    aten.logcumsumexp.default,
    aten.sort.default,
    aten.sort.stable,
    aten.topk.default,
    aten.glu.default,
    aten.glu_backward.default,
)
def _along_one_dim(op: Op) -> Rule:
    """Shards every dim but the one that the op works along."""
    dims = numbered(op.output.ndim, without=[op["dim"]])
    return factors(op, [dims] * len(op.inputs), [dims] * len(op.outputs))
