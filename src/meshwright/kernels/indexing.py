"""Embedding, gather and indexing, and their gradients.

The `*_shard` kernels run on the rows of a table from `start` on, out of `total`. They give zeros for ids that
belong to other shards, so the ranks' results add up to the full one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _own_rows(ids: Tensor, start: int, count: int, total: int) -> tuple[Tensor, Tensor]:
    """Returns the ids relative to this shard, and a mask of those that it does not hold.

    Ids of other shards become 0. An id outside the full table stays out of range, so the look-up still
    raises.
    """
    local = ids - start
    foreign = (local < 0) | (local >= count)
    return local.masked_fill_(foreign, 0).masked_fill_((ids < 0) | (ids >= total), count), foreign


def embedding_shard(weight: Tensor, indices: Tensor, start: int, total: int) -> Tensor:
    """Looks up `indices` in a shard of an embedding table."""
    local, foreign = _own_rows(indices, start, weight.shape[0], total)
    return torch.embedding(weight, local).masked_fill_(foreign.unsqueeze(-1), 0)


def embedding_shard_backward(
    grad: Tensor, indices: Tensor, start: int, count: int, padding_idx: int
) -> Tensor:
    """Returns the gradient of the `count` rows of an embedding table from `start` on."""
    local = indices - start
    skipped = (local < 0) | (local >= count) | (indices == padding_idx)
    # Skipped ids point at one spare row, which is passed to the kernel as its `padding_idx`.
    local.masked_fill_(skipped, count)
    return aten.embedding_dense_backward(grad, local, count + 1, count, False)[:count]


def gather_shard(x: Tensor, dim: int, index: Tensor, start: int, total: int) -> Tensor:
    """Computes `torch.gather` on a tensor that is sharded along `dim`."""
    local, foreign = _own_rows(index, start, x.shape[dim], total)
    return x.gather(dim, local).masked_fill_(foreign, 0)


def scatter_add_shard(x: Tensor, dim: int, index: Tensor, src: Tensor, start: int, total: int) -> Tensor:
    """Computes `torch.scatter_add` on a tensor that is sharded along `dim`."""
    local, foreign = _own_rows(index, start, x.shape[dim], total)
    return x.scatter_add(dim, local, src[tuple(map(slice, index.shape))].masked_fill(foreign, 0))


@dataclass(frozen=True)
class Along:
    """Stands for an index tensor that is an `arange` over its full dim, as in `x[arange(B), last]`.

    Each rank builds it for the size of its own shard, so that dim can stay sharded. The index tensor has
    `ndim` dims, and counts along `dim`.
    """

    dim: int
    ndim: int


def _resolve(indices: Sequence[Any], x: Tensor) -> list[Tensor | None]:
    """Returns `indices` with each `Along` replaced by its `arange`."""
    return [
        torch.arange(size, device=x.device).view([-1 if d == entry.dim else 1 for d in range(entry.ndim)])
        if isinstance(entry, Along)
        else entry
        for entry, size in zip(indices, x.shape)
    ]


def index(x: Tensor, indices: Sequence[Any]) -> Tensor:
    """Returns `x[indices]`. Each entry of `indices` is a tensor, an `Along`, or None to skip that dim."""
    return aten.index.Tensor(x, _resolve(indices, x))


def index_sum(values: Tensor, indices: Sequence[Any], size: Sequence[int]) -> Tensor:
    """Returns zeros of shape `size`, with `values` added at `indices`. It is the gradient of `index`."""
    result = values.new_zeros(size)
    return aten.index_put_(result, _resolve(indices, result), values, True)


def index_put(x: Tensor, indices: Sequence[Any], values: Tensor) -> Tensor:
    """Returns a copy of `x` with `values` written at `indices`."""
    return aten.index_put(x, _resolve(indices, x), values)
