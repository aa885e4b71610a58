"""Moves a tensor from one distribution to another: between pipeline stages, and between layouts."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.distributed.calls import meet
from meshwright.distributed.reshard import Move, Transfer
from meshwright.distributed.slices import Subtensor, select
from meshwright.ir.layout import Layout
from meshwright.ir.program import Value
from meshwright.runtime.eager.distribution import Connection, Distribution, dense_strides
from meshwright.runtime.eager.shard import LocalShard, absent_local


def local_under(shard: LocalShard, target: Distribution, call: str) -> Tensor:
    """Returns this rank's part of a tensor under another distribution. It may be a view of `shard.local`.

    If that takes communication, all ranks must be making the same `call`.
    """
    source, local = shard.distribution, shard.local
    if source is target or source == target:
        return local
    if source.is_replicated:
        return own_part(local, target)
    if source.context is not target.context:
        return own_part(gather(shard, call), target)
    changes_stage = not set(target.holders) <= set(source.holders)
    route = route_between(source, source.layout, target.layout, local.dtype)
    if changes_stage or route.communicates:
        meet(f"{call} {list(source.shape)}")
    if changes_stage:
        local = to_stages(local, source, target.holders)
    return route.run(local) if target.is_held else absent_local(local.ndim, local.dtype, local.device)


def gather(shard: LocalShard, call: str) -> Tensor:
    """Returns the full tensor on every rank, with its dims in the order that they have on one device.

    It may be `shard.local` itself.
    """
    if shard.distribution.is_replicated:
        return shard.local
    full = local_under(shard, shard.distribution.context.replicated(shard.shape), call)
    strides = dense_strides(shard.shape, shard.strides)
    return full if full.stride() == strides else full.new_empty_strided(shard.shape, strides).copy_(full)


def resharded(shard: LocalShard, target: Distribution, call: str) -> LocalShard:
    """Returns a copy of a tensor under another distribution."""
    local = local_under(shard, target, call).clone()
    return LocalShard.of(target, local, dense_strides(shard.shape, shard.strides), shard.name)


def own_part(full: Tensor, distribution: Distribution) -> Tensor:
    """Returns this rank's part of a full tensor. It may be a view."""
    if not distribution.is_held:
        return absent_local(full.ndim, full.dtype, full.device)
    return full[_place(distribution, full.device).index] if distribution.layout.cut_axes else full


@functools.lru_cache(maxsize=1 << 12)
def _place(distribution: Distribution, device: torch.device) -> Subtensor:
    return select(distribution.region, tuple(map(range, distribution.shape)), device)


def to_stages(local: Tensor, source: Distribution, holders: tuple[int, ...]) -> Tensor:
    """Sends a shard from the first stage that has it to those of `holders` that do not, and returns it."""
    rank = source.context.connected().rank
    receivers = [pp_rank for pp_rank in holders if pp_rank not in source.holders]
    if rank.pp_rank in receivers:
        buffer = local.new_empty(tuple(map(len, source.region)), device=rank.device)
        if buffer.numel():
            rank.transport.receive(_as_bytes(buffer), rank.peers[source.holders[0]])()
        return buffer.to(local.device)
    if rank.pp_rank == source.holders[0] and local.numel():
        buffer = _as_bytes(local.to(rank.device).contiguous())
        for wait in [rank.transport.send(buffer, rank.peers[pp_rank]) for pp_rank in receivers]:
            wait()
    return local


def _as_bytes(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided([contiguous.numel()], [1]).view(torch.uint8)


class LayoutRoute(NamedTuple):
    """The steps by which the ranks of a stage take a tensor from one layout to another."""

    connection: Connection | None
    transfers: tuple[Transfer, ...]
    communicates: bool

    def run(self, local: Tensor, may_overwrite: bool = False) -> Tensor:
        if self.connection is None:
            return local
        rank, device = self.connection.rank, local.device
        local = local.to(rank.device)
        for transfer in self.transfers:
            if transfer.move.kind.communicates:
                local = transfer.start(local, rank.transport, may_overwrite)()
            else:
                local = transfer.apply(local)
        return local.to(device)


def route_between(
    of: Distribution, source: Layout, target: Layout, dtype: torch.dtype, in_bucket: bool = False
) -> LayoutRoute:
    """Returns the fastest route for a tensor with the shape and mesh of `of`. `source` may be partial."""
    if source == target:
        return LayoutRoute(None, (), False)
    return _route(of.context.connected(), of.shape, source, target, dtype, in_bucket)


@functools.lru_cache(maxsize=1 << 12)
def _route(
    connection: Connection,
    shape: tuple[int, ...],
    source: Layout,
    target: Layout,
    dtype: torch.dtype,
    in_bucket: bool,
) -> LayoutRoute:
    router = connection.bucket_router if in_bucket else connection.router
    rank, hops = connection.rank, router(Value(shape, dtype, source), target)
    moves = [Move(hop.kind, hop.axes, shape, hop.source, hop.target) for hop in hops]
    transfers = tuple(Transfer(move, rank.mesh, rank.number, rank.device, {}) for move in moves)
    return LayoutRoute(connection, transfers, any(hop.kind.communicates for hop in hops))
