"""Moves a tensor from any layout on one mesh to any layout on another, by sends and receives."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.distributed.collectives import Pending, Transport
from meshwright.distributed.slices import Region, Subtensor, region, select
from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.sizes import Bindings, Shape


class Side(NamedTuple):
    """The mesh and the layout of a tensor, before or after a crossing."""

    mesh: Mesh
    layout: Layout


class Crossing:
    """One rank's sends or receives in moving a tensor between two meshes, as between pipeline stages.

    Each element that a rank needs comes from one replica, and the replicas share that work. A partial value
    is not reduced on the way, so both sides must be partial over the same axes.
    """

    def __init__(
        self, shape: Shape, source: Side, target: Side, rank: int, device: torch.device, sizes: Bindings
    ) -> None:
        assert source.layout.partial == target.layout.partial

        def held(side: Side, number: int) -> Region:
            return region(shape, side.layout, side.mesh, side.mesh.coordinates(number), sizes)

        is_sender = rank in source.mesh
        own = held(source if is_sender else target, rank)
        if is_sender:
            peers = {
                peer: held(target, peer) for peer in target.mesh if _supplies(source, rank, target, peer)
            }
        else:
            peers = {
                peer: held(source, peer) for peer in source.mesh if _supplies(source, peer, target, rank)
            }
        pieces = {peer: select(theirs, own, device) for peer, theirs in sorted(peers.items())}
        self._pieces: dict[int, Subtensor] = {peer: part for peer, part in pieces.items() if part.elements}
        self._shape, self._device = tuple(map(len, own)), device

    def send(self, x: Tensor, transport: Transport) -> list[Pending]:
        """Starts sending each receiver its piece of the shard `x`."""
        return [transport.send(x[part.index].contiguous(), peer) for peer, part in self._pieces.items()]

    def receive(self, dtype: torch.dtype, transport: Transport) -> Callable[[], Tensor]:
        """Starts the receives, and returns a function that waits for them and returns this rank's shard."""
        arrivals = [
            (part, transport.receive(torch.empty(part.shape, dtype=dtype, device=self._device), peer))
            for peer, part in self._pieces.items()
        ]
        if len(arrivals) == 1:
            return arrivals[0][1]

        def joined() -> Tensor:
            result = torch.empty(self._shape, dtype=dtype, device=self._device)
            for part, arrival in arrivals:
                result[part.index] = arrival()
            return result

        return joined


def _supplies(source: Side, sender: int, target: Side, receiver: int) -> bool:
    """Whether `sender` is the one among its replicas that sends to `receiver`.

    Along an axis that both meshes have, that is the replica at the receiver's index. Along any other, the
    receivers are dealt to the replicas in turn.
    """
    ours, theirs = source.mesh.coordinates(sender), target.mesh.coordinates(receiver)
    turn = target.mesh.ranks.index(receiver)
    for axis in reversed(source.mesh.axes):
        if axis not in source.layout.cut_axes:
            turn, own_turn = divmod(turn, source.mesh.size(axis))
            if ours[axis] != theirs.get(axis, own_turn) % source.mesh.size(axis):
                return False
    return True
