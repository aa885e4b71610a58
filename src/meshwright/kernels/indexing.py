"""Look-ups and their gradients. A shard of a table answers for its own rows, and gives zero for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _own_rows(ids: Tensor, start: int, count: int, total: int) -> tuple[Tensor, Tensor]:
    """Ids within this shard, and which belong to others. One outside the table stays out of range."""
    local = ids - start
    foreign = (local < 0) | (local >= count)
    return local.masked_fill_(foreign, 0).masked_fill_((ids < 0) | (ids >= total), count), foreign


def embedding_shard(weight: Tensor, indices: Tensor, start: int, total: int) -> Tensor:
    local, foreign = _own_rows(indices, start, weight.shape[0], total)
    return torch.embedding(weight, local).masked_fill_(foreign.unsqueeze(-1), 0)


def embedding_shard_backward(
    grad: Tensor, indices: Tensor, start: int, count: int, padding_idx: int
) -> Tensor:
    local = indices - start
    skipped = (local < 0) | (local >= count) | (indices == padding_idx)
    # Rows of other shards go to one spare row, which the kernel takes for padding.
    return aten.embedding_dense_backward(grad, local.masked_fill_(skipped, count), count + 1, count, False)[
        :count
    ]


def gather_shard(x: Tensor, dim: int, index: Tensor, start: int, total: int) -> Tensor:
    local, foreign = _own_rows(index, start, x.shape[dim], total)
    return x.gather(dim, local).masked_fill_(foreign, 0)


@dataclass(frozen=True)
class Along:
    """An index that counts through its whole dim, as the first one in `x[arange(B), last]` does."""

    dim: int
    ndim: int


def _resolve(indices: Sequence[Any], x: Tensor) -> list[Tensor | None]:
    return [
        torch.arange(size, device=x.device).view([-1 if d == entry.dim else 1 for d in range(entry.ndim)])
        if isinstance(entry, Along)
        else entry
        for entry, size in zip(indices, x.shape)
    ]


def index(x: Tensor, indices: Sequence[Any]) -> Tensor:
    return aten.index.Tensor(x, _resolve(indices, x))


def index_sum(values: Tensor, indices: Sequence[Any], size: Sequence[int]) -> Tensor:
    """Zeros, with `values` added at `indices`: the gradient of `index`."""
    result = values.new_zeros(size)
    return aten.index_put_(result, _resolve(indices, result), values, True)


def index_put(x: Tensor, indices: Sequence[Any], values: Tensor) -> Tensor:
    return aten.index_put(x, _resolve(indices, x), values)
