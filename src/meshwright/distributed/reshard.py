"""Carries out one reshard on one rank: packs the pieces, runs the collective and unpacks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from meshwright.distributed.collectives import Pending, Transport
from meshwright.distributed.slices import Region, Subtensor, region, select
from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op, Reshard
from meshwright.ir.sizes import Bindings, Shape


@dataclass(frozen=True)
class Move:
    """What a reshard does, without its place in a program, so that equal ones can share a `Transfer`."""

    kind: Reshard
    axes: tuple[str, ...]
    shape: Shape
    source: Layout
    target: Layout

    @classmethod
    def of(cls, op: Op, member: int = 0) -> "Move":
        """Returns the move of a reshard op, or of one member of a bucket."""
        source, target = op.inputs[member], op.outputs[member]
        return cls(op.target, op["axes"], target.shape, source.layout, target.layout)


class Transfer:
    """A move worked out for one rank and one set of sizes: the pieces that it sends and receives."""

    def __init__(self, move: Move, mesh: Mesh, rank: int, device: torch.device, sizes: Bindings) -> None:
        self.move = move
        own = mesh.coordinates(rank)
        self._is_first = not any(own[axis] for axis in move.axes)
        self.reduction = dict(move.source.partial + move.target.partial).get(move.axes[0], "sum")
        source, target = (
            region(move.shape, layout, mesh, own, sizes) for layout in (move.source, move.target)
        )
        self.shape = tuple(map(len, target))
        if move.kind is Reshard.SLICE:
            peers = [own]
        else:
            peers = [mesh.coordinates(peer) for peer in mesh.group(rank, move.axes)]

        def overlaps(layout: Layout, held: Region) -> Pieces:
            """Returns the part of `held` that each peer has under `layout`."""
            return Pieces([select(region(move.shape, layout, mesh, p, sizes), held, device) for p in peers])

        sends = move.kind in (Reshard.SLICE, Reshard.REDUCE_SCATTER, Reshard.ALL_TO_ALL)
        receives = move.kind in (Reshard.ALL_GATHER, Reshard.ALL_TO_ALL)
        self.sent = overlaps(move.target, source) if sends else Pieces([])
        self.received = overlaps(move.source, target) if receives else Pieces([])

    def apply(self, x: Tensor) -> Tensor:
        """Runs a move that needs no communication: a slice, or making a replicated value partial.

        For a partial sum, the first rank keeps the value and the others hold zeros.
        """
        if self.move.kind is Reshard.SLICE:
            return x[self.sent.selections[0].index]
        return x.clone() if self._is_first or self.reduction != "sum" else torch.zeros_like(x)

    def start(self, x: Tensor, transport: Transport, may_overwrite: bool) -> Pending:
        """Starts the move's collective on the shard `x`, and returns a function that waits for the result."""
        kind, axes, sent, received = self.move.kind, self.move.axes, self.sent, self.received
        if kind is Reshard.ALL_REDUCE:
            buffer = x.contiguous() if may_overwrite else x.clone(memory_format=torch.contiguous_format)
            pending = transport.all_reduce(buffer.view(-1), self.reduction, axes)
        elif kind is Reshard.ALL_GATHER:
            pending = transport.all_gather(x.contiguous().view(-1), received.counts, axes)
        elif kind is Reshard.REDUCE_SCATTER:
            pending = transport.reduce_scatter(sent.pack(x), sent.counts, self.reduction, axes)
        else:
            pending = transport.all_to_all(sent.pack(x), sent.counts, received.counts, axes)
        return lambda: received.unpack(pending(), self.shape)


class Pieces:
    """The parts of a tensor that go to, or come from, each peer."""

    def __init__(self, selections: Sequence[Subtensor]) -> None:
        self.selections = selections
        self.counts = [selection.elements for selection in selections]
        self.are_in_order = _lie_in_order(selections)

    def pack(self, x: Tensor) -> Tensor:
        """Returns the pieces of `x` end to end, in a flat buffer."""
        if self.are_in_order:
            return x.contiguous().view(-1)
        buffer = x.new_empty(sum(self.counts))
        for place, selection in zip(buffer.split(self.counts), self.selections):
            place.view(selection.shape).copy_(x[selection.index])
        return buffer

    def unpack(self, buffer: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Returns the tensor whose pieces lie end to end in a flat buffer."""
        return buffer.view(shape) if self.are_in_order else self.join(buffer.split(self.counts), shape)

    def join(self, pieces: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
        """Returns a new tensor with each flat piece in its place."""
        if self.are_in_order:
            return torch.cat(list(pieces)).view(shape)
        result = pieces[0].new_empty(shape)
        for piece, selection in zip(pieces, self.selections):
            result[selection.index] = piece.view(selection.shape)
        return result


def _lie_in_order(selections: Sequence[Subtensor]) -> bool:
    """Whether the pieces are consecutive slices along dim 0, so that packing them copies nothing."""
    pieces = [selection for selection in selections if selection.elements]
    row = 0
    for piece in pieces:
        if not all(isinstance(pick, slice) for pick in piece.index) or piece.index[0].start != row:
            return False
        row = piece.index[0].stop
    return True
