"""The form in which a shard is pickled, which says whose shard it is. It is plain data, and has a version."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from meshwright.errors import DataError
from meshwright.ir.layout import Cut, Layout
from meshwright.ir.mesh import Mesh
from meshwright.runtime.eager.distribution import Distribution, context_of, dense_strides, distribution_of
from meshwright.runtime.eager.shard import LocalShard, absent_local
from meshwright.runtime.eager.stock_dtensors import another_ranks_shard

_VERSION = 1


def describe_shard(shard: LocalShard) -> dict[str, Any]:
    """Returns all that is known of a shard but its values."""
    distribution, mesh = shard.distribution, shard.distribution.context.mesh
    return {
        "version": _VERSION,
        "name": shard.name,
        "mesh": dict(zip(mesh.axes, mesh.shape)),
        "ranks": list(mesh.ranks),
        "rank": distribution.context.number,
        "shape": list(shard.shape),
        "strides": list(shard.strides),
        "cuts": [[list(cut) for cut in cuts] for cuts in distribution.layout.dims],
        "holders": list(distribution.holders),
    }


def described_shard(local: Tensor, record: dict[str, Any]) -> LocalShard:
    """Returns the shard that `describe_shard` described.

    If it has all that this rank should hold, it becomes this rank's. Otherwise it stays the other rank's,
    and only `to_local()` can read it.
    """
    if record["version"] > _VERSION:
        raise DataError("This shard was saved by a later version of Meshwright. Upgrade to read it.")
    mesh, shape = Mesh(ranks=record["ranks"], **record["mesh"]), tuple(record["shape"])
    layout = Layout(tuple(tuple(Cut(*cut) for cut in cuts) for cuts in record["cuts"]))
    distribution = distribution_of(context_of(mesh, record["rank"]), shape, layout, tuple(record["holders"]))
    if dist.is_initialized() and dist.get_rank() in mesh:
        own = distribution_of(context_of(mesh, dist.get_rank()), shape, layout, distribution.holders)
        if not own.is_held:
            distribution, local = own, absent_local(local.ndim, local.dtype, local.device)
        elif distribution.is_held and _hold_the_same(own, distribution):
            distribution = own
    return LocalShard.of(distribution, local, dense_strides(shape, record["strides"]), record["name"])


def _hold_the_same(first: Distribution, second: Distribution) -> bool:
    axes = first.layout.cut_axes
    return all(first.context.coordinates[axis] == second.context.coordinates[axis] for axis in axes)


def check_own(shard: LocalShard) -> None:
    """Raises if a shard was read from another rank's file."""
    context = shard.distribution.context
    if context.connection is None and not (dist.is_initialized() and dist.get_rank() == context.number):
        raise another_ranks_shard(context.number, shard.name or "a tensor")
