"""DTensors and process groups."""

from collections.abc import Callable
from typing import Any

import torch


def strided_shard(dim: int, blocks: int) -> Any:
    """Returns the DTensor placement that shards each of a dim's `blocks` separately."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dim, split_factor=blocks)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a DTensor's local shard, or a plain tensor itself, without going through dispatch."""
    return getattr(tensor, "_local_tensor", tensor)


def wrap_like(local: torch.Tensor, like: Any) -> torch.Tensor:
    """Returns `local` as a DTensor with the placements of `like`, or unchanged if `like` is plain."""
    if not hasattr(like, "_local_tensor"):
        return local
    return type(like)(local, like._spec, requires_grad=False)


def default_store() -> Any:
    """Returns the key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def flat_collectives() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Returns the all-gather and reduce-scatter that work on one flat buffer. Torch 2.13 renamed them."""
    dist: Any = torch.distributed
    if hasattr(dist, "all_gather_single"):
        return dist.all_gather_single, dist.reduce_scatter_single
    return dist.all_gather_into_tensor, dist.reduce_scatter_tensor
