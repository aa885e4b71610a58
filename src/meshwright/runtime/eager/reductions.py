"""Norms and overflow checks of many tensors, each with one collective for all of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.distributed.calls import meet
from meshwright.runtime.eager.distribution import Distribution
from meshwright.runtime.eager.shard import LocalShard, OpCall, local_of
from meshwright.torch_internals import norm_of_each

_POWER_SUMS = (1, 2)  # Other orders overflow too easily to be added up as powers.


def full_norms(shards: Sequence[LocalShard], order: float, dtype: torch.dtype, call: str) -> Tensor:
    """Returns the norm of each full tensor, as a vector that is the same on all ranks.

    `order` must be positive, and `dtype` is the real type to compute in.
    """
    rank = shards[0].distribution.context.connected().rank
    counted = [
        i for i, shard in enumerate(shards) if _is_first_replica(shard.distribution) and shard.local.numel()
    ]
    counted.sort(key=lambda i: shards[i].local.is_complex())  # The order of `norm_of_each`.
    found = dict(zip(counted, norm_of_each([shards[i].local for i in counted], order, dtype)))
    zero = torch.zeros((), dtype=dtype, device=rank.device)
    own = torch.stack([found[i].to(rank.device) if i in found else zero for i in range(len(shards))])
    meet(f"{call} {list(shards[0].shape)}" if len(shards) == 1 else f"{call} ({len(shards)} tensors)")
    if order in _POWER_SUMS:
        return rank.transport.all_reduce(own.pow_(order), "sum", rank.mesh.axes)().pow_(1 / order)
    count = len(rank.mesh)
    by_rank = rank.transport.all_gather(own, [len(own)] * count, rank.mesh.axes)().view(count, -1)
    return torch.linalg.vector_norm(by_rank, order, dim=0)


def _is_first_replica(distribution: Distribution) -> bool:
    """Whether this is the first of the ranks that hold the same shard."""
    context, split_over = distribution.context, {"pp", *distribution.layout.axes}
    replica = [index for axis, index in context.coordinates.items() if axis not in split_over]
    return context.pp_rank == distribution.holders[0] and not any(replica)


def run_norms(call: OpCall) -> Any:
    """Runs `_foreach_norm`, or `linalg_vector_norm` over all dims. Returns NotImplemented for other calls."""
    named, shards = call.named(), call.operands
    order, dims = named["ord"], named.get("dim")
    is_over_all = not dims or len(dims) == len(shards[0].shape)
    are_inexact = all(each.local.is_floating_point() or each.local.is_complex() for each in shards)
    if not (is_over_all and are_inexact and order > 0 and all(each.distribution.numel for each in shards)):
        return NotImplemented
    dtypes = [(named["dtype"] or shard.local.dtype).to_real() for shard in shards]
    wide = torch.float64 if torch.float64 in dtypes else torch.float32
    norms = full_norms(shards, float(order), wide, call.description)
    shape = [1] * len(shards[0].shape) if named.get("keepdim") else []
    results = [
        LocalShard.replicated(call.context, norm.to(shard.local.device, dtype).view(shape))
        for norm, shard, dtype in zip(norms.unbind(), shards, dtypes)
    ]
    return results[0] if type(named["self"]) is LocalShard else results


def run_overflow_check(call: OpCall) -> None:
    """Runs `GradScaler`'s unscaling. If any rank finds an overflow, all ranks report one."""
    call.run_on(local_of)
    rank, found = call.context.connected().rank, call.named()["found_inf"].local
    meet("GradScaler's check for overflow")
    found.copy_(
        rank.transport.all_reduce(found.to(rank.device).view(1), "max", rank.mesh.axes)().view_as(found)
    )
