"""Sharding rules of embeddings, gathers, scatters and indexing.

A table may be sharded along the dim that an embedding or a gather indexes. Each rank then gives zeros for the
rows that it does not hold, so the result is partial.
"""

from collections.abc import Sequence
from typing import Any

import torch

from meshwright.ir.program import Op, Value
from meshwright.kernels.indexing import (
    Along,
    embedding_shard,
    embedding_shard_backward,
    gather_shard,
    index,
    index_put,
    index_sum,
    scatter_add_shard,
)
from meshwright.rules.registry import register, rule
from meshwright.rules.rule import FIRST, OpShard, Rule, einsum, factors, numbered

aten = torch.ops.aten


# A rank runs it on a shard of a table. It enters a program after that is sharded, so it needs no rule.
register(embedding_shard, is_look_up=True)


@rule(aten.embedding.default, is_look_up=True)
def _embedding(op: Op) -> Rule:
    def lower(shard: OpShard) -> Op:
        if not shard.is_cut("row"):
            return op
        weight, start = op["weight"], shard.start("row")
        return op.with_args(
            embedding_shard, weight=weight, indices=op["indices"], start=start, total=weight.shape[0]
        )

    return einsum(op, "row h, ... -> ... h", ranged=["row"], linear=FIRST, lower=lower)


@rule(aten.embedding_dense_backward.default)
def _embedding_backward(op: Op) -> Rule | None:
    def lower(shard: OpShard) -> Op:
        if not shard.is_cut("row"):
            return op
        args = {"grad": op["grad_output"], "indices": op["indices"], "padding_idx": op["padding_idx"]}
        return op.with_args(
            embedding_shard_backward, start=shard.start("row"), count=shard.size("row"), **args
        )

    if op["scale_grad_by_freq"]:
        return None
    return einsum(op, "... h, ... -> row h", ranged=["row"], lower=lower)


def _shared_dims(op: Op) -> list[Any]:
    """Returns a factor for each dim on which all the operands have the same size, except the op's `dim`."""
    shapes = [value.shape for value in op.inputs]
    unequal = [dim for dim, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1]
    return numbered(op.output.ndim, without=[op["dim"], *unequal])


@rule(aten.gather.default, is_look_up=True)
def _gather(op: Op) -> Rule | None:
    if not op.output.ndim or not op["self"].ndim:
        return None
    dim, table, picks = op["dim"], _shared_dims(op), _shared_dims(op)
    table[dim] = None if op.output.dtype == torch.bool else "row"  # Booleans cannot be a partial sum.
    picks[dim] = "pick"

    def lower(shard: OpShard) -> Op:
        if not shard.is_cut("row"):
            return op
        args = {"x": op["self"], "dim": dim, "index": op["index"], "total": op["self"].shape[dim]}
        return op.with_args(gather_shard, start=shard.start("row"), **args)

    return factors(op, [table, picks], [picks], ranged=["row"], lower=lower)


@rule(gather_shard, is_look_up=True)
def _gather_shard(op: Op) -> Rule:
    dims = _shared_dims(op)
    return factors(op, [dims, dims], [dims])


@rule(aten.scatter.src, aten.scatter.value, aten.scatter_reduce.two, scatter_add_shard)
def _scatter(op: Op) -> Rule | None:
    if any(value.ndim != op.output.ndim for value in op.inputs):
        return None
    dims = _shared_dims(op)
    return factors(op, [dims] * len(op.inputs), [dims])


@rule(aten.scatter_add.default)
def _scatter_add(op: Op) -> Rule | None:
    """Also shards the dim that is scattered along. Each rank adds what falls into its own shard."""
    if not op.output.ndim or any(value.ndim != op.output.ndim for value in op.inputs):
        return None
    dim, table, picks = op["dim"], _shared_dims(op), _shared_dims(op)
    table[dim] = "row"

    def lower(shard: OpShard) -> Op:
        if not shard.is_cut("row"):
            return op
        args = {"x": op["self"], "dim": dim, "index": op["index"], "src": op["src"]}
        return op.with_args(scatter_add_shard, start=shard.start("row"), total=op.output.shape[dim], **args)

    return factors(op, [table, picks, picks], [table], ranged=["row"], lower=lower)


@rule(aten.index_select.default, is_look_up=True)
def _index_select(op: Op) -> Rule | None:
    if not op.output.ndim:
        return None
    table, picks = numbered(op.output.ndim, without=[op["dim"]]), numbered(op.output.ndim)
    return factors(op, [table, [picks[op["dim"]]]], [picks], linear=FIRST)


@rule(aten.index_fill.int_Scalar)
def _index_fill(op: Op) -> Rule:
    table = numbered(op.output.ndim, without=[op["dim"]])
    return factors(op, [table, [None]], [table])


def _index_dims(ndim: int, indices: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Returns the factors of `x`, of each index tensor, and of the result of `x[indices]`.

    An indexed dim of `x` is not sharded, unless its index is an `Along`. As in NumPy, the broadcast index
    dims replace the indexed dims if those are adjacent, and otherwise come first.
    """
    indexed = [dim for dim, entry in enumerate(indices) if entry is not None]
    picks = [f"pick{i}" for i in reversed(range(max(indices[dim].ndim for dim in indexed)))]
    table = numbered(ndim, without=indexed)
    rest = [factor for factor in table if factor]
    for dim in indexed:
        if isinstance(entry := indices[dim], Along):
            table[dim] = picks[entry.dim - entry.ndim]
    position = indexed[0] if indexed[-1] - indexed[0] + 1 == len(indexed) else 0
    tensors = [picks for entry in indices if isinstance(entry, Value)]
    return table, tensors, rest[:position] + picks + rest[position:]


@rule(index, is_look_up=True)
def _index(op: Op) -> Rule:
    table, tensors, picked = _index_dims(op["x"].ndim, op["indices"])
    return factors(op, [table, *tensors], [picked], linear=FIRST)


@rule(index_sum)
def _index_sum(op: Op) -> Rule:
    table, tensors, picked = _index_dims(op.output.ndim, op["indices"])
    return factors(
        op, [picked, *tensors], [table], linear=FIRST, lower=lambda shard: op.with_args(size=shard.shape)
    )


@rule(index_put)
def _index_put(op: Op) -> Rule:
    table, tensors, picked = _index_dims(op.output.ndim, op["indices"])
    return factors(op, [table, *tensors, picked], [table], pinned=set(picked) - set(table))


@rule(aten.searchsorted.Tensor)
def _search_sorted(op: Op) -> Rule:
    picks = numbered(op.output.ndim)
    table = [*picks[:-1], None] if op["sorted_sequence"].ndim > 1 else [None]
    return factors(op, {"sorted_sequence": table, "self": picks, "sorter": table}, [picks], dense=True)


@rule(aten.bucketize.Tensor)
def _bucketize(op: Op) -> Rule:
    return einsum(op, "..., _ -> ...", dense=True)
