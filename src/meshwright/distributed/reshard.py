"""Carries out one reshard on one rank: packs the pieces, runs the collective and unpacks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from meshwright.distributed.collectives import Pending, Transport
from meshwright.distributed.slices import Subtensor, region, select
from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op, Reshard
from meshwright.ir.sizes import Bindings, Shape


@dataclass(frozen=True)
class Move:
    """A reshard, apart from its place in a program, so that equal ones share their bookkeeping."""

    kind: Reshard
    axes: tuple[str, ...]
    shape: Shape
    source: Layout
    target: Layout

    @classmethod
    def of(cls, op: Op, member: int = 0) -> "Move":
        source, target = op.inputs[member], op.outputs[member]
        return cls(op.target, op["axes"], target.shape, source.layout, target.layout)


class Transfer:
    """A move, for one rank and one set of sizes."""

    def __init__(self, move: Move, mesh: Mesh, rank: int, device: torch.device, sizes: Bindings) -> None:
        self.move = move
        own = mesh.coordinates(rank)
        self._is_first = not any(own[axis] for axis in move.axes)
        self.reduction = dict(move.source.partial + move.target.partial).get(move.axes[0], "sum")
        source, target = (
            region(move.shape, layout, mesh, own, sizes) for layout in (move.source, move.target)
        )
        self.shape = tuple(map(len, target))
        peers = (
            [own]
            if move.kind is Reshard.SLICE
            else [mesh.coordinates(peer) for peer in mesh.group(rank, move.axes)]
        )
        sends = move.kind in (Reshard.SLICE, Reshard.REDUCE_SCATTER, Reshard.ALL_TO_ALL)
        receives = move.kind in (Reshard.ALL_GATHER, Reshard.ALL_TO_ALL)
        self.sent = Pieces(
            [select(region(move.shape, move.target, mesh, p, sizes), source, device) for p in peers if sends]
        )
        self.received = Pieces(
            [
                select(region(move.shape, move.source, mesh, p, sizes), target, device)
                for p in peers
                if receives
            ]
        )

    def apply(self, x: Tensor) -> Tensor:
        """A move that needs no communication."""
        if self.move.kind is Reshard.SLICE:
            return x[self.sent.selections[0].index]
        return x.clone() if self._is_first or self.reduction != "sum" else torch.zeros_like(x)

    def start(self, x: Tensor, transport: Transport, may_overwrite: bool) -> Pending:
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
        if self.are_in_order:
            return x.contiguous().view(-1)
        buffer = x.new_empty(sum(self.counts))
        for place, selection in zip(buffer.split(self.counts), self.selections):
            place.view(selection.shape).copy_(x[selection.index])
        return buffer

    def unpack(self, buffer: Tensor, shape: tuple[int, ...]) -> Tensor:
        return buffer.view(shape) if self.are_in_order else self.join(buffer.split(self.counts), shape)

    def join(self, pieces: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
        if self.are_in_order:
            return torch.cat(list(pieces)).view(shape)
        result = pieces[0].new_empty(shape)
        for piece, selection in zip(pieces, self.selections):
            result[selection.index] = piece.view(selection.shape)
        return result


def _lie_in_order(selections: Sequence[Subtensor]) -> bool:
    """Whether the pieces are consecutive rows, so that packing them copies nothing."""
    pieces = [selection for selection in selections if selection.elements]
    row = 0
    for piece in pieces:
        if not all(isinstance(pick, slice) for pick in piece.index) or piece.index[0].start != row:
            return False
        row = piece.index[0].stop
    return True
