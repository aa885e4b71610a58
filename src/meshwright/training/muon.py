"""The step of `torch.optim.Muon` on split matrices, which the ranks of a stage share out among themselves.

Muon orthogonalises each update as a whole matrix. In each round, every rank collects one matrix, does that
work, and sends the shards back. So no rank repeats another's work, and the numbers are one device's.
"""

import functools
import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.distributed.calls import meet
from meshwright.distributed.rank import Rank
from meshwright.distributed.slices import Subtensor, own_part
from meshwright.runtime.eager.distribution import Distribution
from meshwright.runtime.eager.tensor import ShardedTensor, sharded_like
from meshwright.torch_internals import muon_rate, orthogonalized


def step_muon(group: Mapping[str, Any], parameters: list[Any], grads: list[Any], momenta: list[Any]) -> None:
    """Updates the sharded parameters of a group, and takes them off the lists that PyTorch then updates."""
    rows = list(zip(parameters, grads, momenta))
    ours = [row for row in rows if all(type(x) is ShardedTensor for x in row)]
    if not ours:
        return
    theirs = [row for row in rows if not all(type(x) is ShardedTensor for x in row)]
    for position, column in enumerate((parameters, grads, momenta)):
        column[:] = [row[position] for row in theirs]
    order = zlib.crc32(" ".join(parameter.shard.name for parameter, _, _ in ours).encode())
    meet(f"Muon's step, on {len(ours)} parameters whose order has the checksum {order}")
    # Matrices of like size share a round, since it lasts as long as its largest.
    ours.sort(key=lambda row: (row[0].shard.distribution.holders, -row[0].numel()))
    for _, on_stage in itertools.groupby(ours, lambda row: row[0].shard.distribution.holders):
        remaining = list(on_stage)
        ranks = len(remaining[0][0].shard.distribution.context.mesh.stage(0))
        for start in range(0, len(remaining), ranks):
            _update(group, remaining[start : start + ranks])


def _update(group: Mapping[str, Any], rows: Sequence[tuple[Any, Any, Any]]) -> None:
    """Updates one round of parameters, each given with its gradient and its momentum."""
    updates: list[Any] = []
    for parameter, grad, momentum in rows:
        momentum.lerp_(grad, 1 - group["momentum"])
        update = grad.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
        updates.append(torch.empty_like(parameter, dtype=torch.bfloat16).copy_(update))
    if updates[0].shard.distribution.is_held:
        updates = _orthogonalize(updates, group)
    for (parameter, _, _), update in zip(rows, updates):
        parameter.mul_(1 - float(group["lr"]) * group["weight_decay"])
        parameter.add_(update, alpha=-muon_rate(group, parameter.shape))


def _orthogonalize(updates: Sequence[Any], group: Mapping[str, Any]) -> list[Tensor]:
    """Returns the orthogonalised matrices. The stage's rank number i computes matrix number i."""
    distributions = [update.shard.distribution for update in updates]
    rank = distributions[0].context.connected().rank
    axes, members = _stage_of(rank)
    own, nothing = members.index(rank.number), updates[0].shard.local.new_empty(0)
    shards = [update.shard.local.reshape(-1) for update in updates]
    shards += [nothing] * (len(members) - len(shards))

    def exchange(sent: Sequence[Tensor], counts: Sequence[int]) -> Sequence[Tensor]:
        if len(members) == 1:
            return sent
        arrived = rank.transport.all_to_all(torch.cat(list(sent)), [len(x) for x in sent], counts, axes)()
        return arrived.split(list(counts))

    sent = [
        shards[i] if i < len(updates) and _in_one_replica(distributions[i], rank)[i] else nothing
        for i in range(len(members))
    ]
    if own < len(updates):
        places, senders = _places(distributions[own], rank), _in_one_replica(distributions[own], rank)
        pieces = exchange(sent, [place.elements if sends else 0 for place, sends in zip(places, senders)])
        matrix = nothing.new_empty(distributions[own].shape)
        for place, piece in itertools.compress(zip(places, pieces), senders):
            matrix[place.index] = piece.view(place.shape)
        matrix = orthogonalized(matrix, group)
        results = [matrix[place.index].reshape(-1) for place in places]
    else:
        exchange(sent, [0] * len(members))
        results = [nothing] * len(members)
    returned = exchange(results, [len(shard) for shard in shards])
    return [sharded_like(like, x.view(like.shard.local.shape)) for like, x in zip(updates, returned)]


@functools.lru_cache(maxsize=16)
def _stage_of(rank: Rank) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Returns the axes within a pipeline stage, and the ranks of this rank's stage."""
    axes = tuple(axis for axis in rank.mesh.axes if axis != "pp")
    return axes, rank.mesh.group(rank.number, axes)


@functools.lru_cache(maxsize=1 << 10)
def _places(distribution: Distribution, rank: Rank) -> list[Subtensor]:
    """Returns where the shard of each rank of the stage lies in the full matrix."""
    shape, layout = distribution.shape, distribution.layout
    return [own_part(shape, layout, rank.mesh, peer, rank.device, {}) for peer in _stage_of(rank)[1]]


@functools.lru_cache(maxsize=1 << 10)
def _in_one_replica(distribution: Distribution, rank: Rank) -> list[bool]:
    """Returns, for each rank of the stage, whether it and this rank hold parts of one copy of the matrix."""
    replica = set(rank.mesh.group(rank.number, distribution.layout.cut_axes))
    return [peer in replica for peer in _stage_of(rank)[1]]
