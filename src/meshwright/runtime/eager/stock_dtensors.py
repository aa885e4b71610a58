"""Converts between our distributions and the placements of PyTorch's own `DTensor`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from meshwright import torch_internals as internals
from meshwright.errors import UsageError
from meshwright.ir.layout import Cut, Layout, cuts_over
from meshwright.runtime.eager.distribution import Distribution, MeshContext, Strides, distribution_of
from meshwright.runtime.eager.shard import LocalShard, Memory

SHARD_ADVICE = (
    "For a checkpoint, call mw.save on every rank. For the weights, call mw.full_state_dict(model) on every "
    "rank, and save its result on one."
)


@functools.lru_cache(maxsize=1 << 12)
def spec_for(distribution: Distribution, strides: Strides, dtype: torch.dtype, device_mesh: Any) -> Any:
    """Returns what a `DTensor` keeps of its mesh, placements and shape."""
    placements = {
        cut.axis: internals.strided_shard(dim, cut.blocks)
        if len(cuts) == 1 and cut.blocks != 1
        else Shard(dim)
        for dim, cuts in enumerate(distribution.layout.dims)
        for cut in cuts
    }
    by_axis = tuple(placements.get(axis, Replicate()) for axis in device_mesh.mesh_dim_names)
    return internals.dtensor_spec(device_mesh, by_axis, distribution.shape, strides, dtype)


def layout_of(placements: Sequence[Any], shape: Sequence[int], context: MeshContext) -> Layout:
    """Returns the layout that placements on a context's `DeviceMesh` describe."""
    axes = context.connected().device_mesh.mesh_dim_names
    if len(placements) != len(axes) or any(placement.is_partial() for placement in placements):
        raise UsageError(f"Give one Shard or Replicate for each of the axes {axes}, not {placements}.")
    dims = []
    for dim, size in enumerate(shape):
        along = {
            axis: getattr(placement, "split_factor", 1)
            for axis, placement in zip(axes, placements)
            if not placement.is_replicate() and placement.dim % len(shape) == dim and axis in context.mesh
        }
        if len(along) == 1 and (blocks := max(along.values())) > 1:
            dims.append(tuple(Cut(axis, blocks, context.mesh.size(axis)) for axis in along))
        else:
            dims.append(cuts_over(list(along), 1, size, context.mesh))
    return Layout(tuple(dims))


def shard_of_stock(tensor: DTensor, context: MeshContext, holders: tuple[int, ...]) -> LocalShard:
    """Returns the shard of a stock `DTensor`. They share their memory if it is on the context's mesh.

    A `DeviceMesh` does not say which pipeline stages have the tensor, so `holders` must.
    """
    check_own_stock(tensor)
    local, placements = internals.local_part(tensor), tensor.placements
    is_on_mesh = torch.equal(tensor.device_mesh.mesh, context.connected().device_mesh.mesh)
    if is_on_mesh and not any(placement.is_partial() for placement in placements):
        layout = layout_of(placements, tensor.shape, context)
        distribution = distribution_of(context, tuple(tensor.shape), layout, holders)
        if distribution.local_shape == local.shape:
            return LocalShard(distribution, local, tensor.stride(), 0, Memory(local), "")
    return LocalShard.replicated(context, internals.completed(tensor.full_tensor()))


def check_own_stock(tensor: DTensor) -> None:
    """Raises if a stock `DTensor` was read from another rank's file, and holds other elements than ours."""
    grid, saved = tensor.device_mesh.mesh, tensor.device_mesh.get_coordinate()
    own = (grid == torch.distributed.get_rank()).nonzero().flatten().tolist()
    is_split = [not placement.is_replicate() for placement in tensor.placements]
    if saved is not None and (not own or any(a != b and cut for a, b, cut in zip(own, saved, is_split))):
        raise another_ranks_shard(int(grid[tuple(saved)]), "a tensor")


def another_ranks_shard(saved_by: int, name: str) -> UsageError:
    return UsageError(
        f"This is rank {saved_by}'s shard of {name}, not the whole tensor, and lacks this rank's part. "
        f"A state_dict() of a split model has only one rank's shards. {SHARD_ADVICE}"
    )
