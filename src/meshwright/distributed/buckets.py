"""Runs several collectives of one kind as a single one, with as few copies in and out as it can.

The buffer has a row for each rank. Each member of the bucket takes the same columns of every row, padded to
its largest piece. So one kernel fills the buffer and one empties it, however many ranks there are.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from meshwright.distributed.collectives import PairwiseTransport, Transport
from meshwright.distributed.reshard import Pieces, Transfer
from meshwright.ir.program import Reshard
from meshwright.ir.sizes import chunk_size
from meshwright.torch_internals import chunk_cat, foreach_copy

PendingList = Callable[[], list[Tensor]]

_ALONE_BYTES = 1 << 19


def travels_alone(kind: Reshard, nbytes: int) -> bool:
    """Whether CPU ranks send a member by itself, since packing it would cost more than one more message."""
    return kind is not Reshard.ALL_REDUCE and nbytes >= _ALONE_BYTES


def start_bucket(
    members: Sequence[Transfer], tensors: Sequence[Tensor], dtype: torch.dtype, transport: Transport
) -> PendingList:
    """Starts the collectives on tensors cast to `dtype`, and returns a function that waits for them."""
    start = _STARTS[members[0].move.kind]
    if not isinstance(transport, PairwiseTransport):
        return start(members, tensors, dtype, transport)
    alone = {
        i: member.start(x.to(dtype), transport, may_overwrite=False)
        for i, (member, x) in enumerate(zip(members, tensors))
        if travels_alone(member.move.kind, sum(member.sent.counts + member.received.counts) * dtype.itemsize)
    }
    rest = [i for i in range(len(members)) if i not in alone]
    packed: PendingList = list  # With no members left, there are no results.
    if rest:
        packed = start([members[i] for i in rest], [tensors[i] for i in rest], dtype, transport)

    def wait() -> list[Tensor]:
        results = {i: pending() for i, pending in alone.items()} | dict(zip(rest, packed()))
        return [results[i] for i in range(len(members))]

    return wait


def _all_reduce(
    members: Sequence[Transfer], tensors: Sequence[Tensor], dtype: torch.dtype, transport: Transport
) -> PendingList:
    """Starts one all-reduce of the concatenated tensors. The results are views of its buffer."""
    first, sizes = members[0], [x.numel() for x in tensors]
    pending = transport.all_reduce(
        torch.cat([x.reshape(-1) for x in tensors]), first.reduction, first.move.axes
    )
    return lambda: [x.view(member.shape) for x, member in zip(pending().split(sizes), members)]


def _all_gather(
    members: Sequence[Transfer], tensors: Sequence[Tensor], dtype: torch.dtype, transport: Transport
) -> PendingList:
    """Starts one all-gather of the shards, packed into this rank's row of the buffer."""
    ranks, widths = len(members[0].received.counts), [max(member.received.counts) for member in members]
    row = tensors[0].new_empty(sum(widths), dtype=dtype)
    foreach_copy([place[: x.numel()].view(x.shape) for place, x in zip(row.split(widths), tensors)], tensors)
    pending = transport.all_gather(row, [len(row)] * ranks, members[0].move.axes)

    def wait() -> list[Tensor]:
        buffer = pending().view(ranks, sum(widths))
        columns = [buffer.new_empty(ranks, width) for width in widths]
        torch.split_with_sizes_copy(buffer, widths, dim=1, out=columns)
        return [_joined(member.received, rows, member.shape) for member, rows in zip(members, columns)]

    return wait


def _joined(pieces: Pieces, rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Returns a member's gathered tensor, from its padded piece in each rank's row."""
    if _are_chunks(pieces, shape):
        return rows.view(-1)[: math.prod(shape)].view(shape)
    return pieces.join([row[:count] for row, count in zip(rows, pieces.counts)], shape)


def _reduce_scatter(
    members: Sequence[Transfer], tensors: Sequence[Tensor], dtype: torch.dtype, transport: Transport
) -> PendingList:
    """Starts one reduce-scatter of the tensors' pieces. The results are views of one buffer."""
    first, widths = members[0], [max(member.sent.counts) for member in members]
    ranks = len(first.sent.counts)
    buffer = tensors[0].new_empty(ranks, sum(widths), dtype=dtype)
    is_regular = all(_are_chunks(m.sent, x.shape) and x.numel() for m, x in zip(members, tensors))
    if is_regular and len({x.dtype for x in tensors}) == 1:
        chunk_cat(tensors, 0, ranks, out=buffer)
    else:
        for member, x, rows in zip(members, tensors, buffer.split(widths, dim=1)):
            _spread(member.sent, x, rows)
    pending = transport.reduce_scatter(
        buffer.view(-1), [sum(widths)] * ranks, first.reduction, first.move.axes
    )
    return lambda: [x[: math.prod(m.shape)].view(m.shape) for x, m in zip(pending().split(widths), members)]


def _spread(pieces: Pieces, x: Tensor, rows: Tensor) -> None:
    """Copies each rank's piece of `x` into that rank's row, padded with zeros."""
    if pieces.are_in_order and min(pieces.counts) == rows.shape[1]:
        rows.copy_(x.reshape(rows.shape))
        return
    for row, selection in zip(rows.zero_(), pieces.selections):
        row[: selection.elements].view(selection.shape).copy_(x[selection.index])


def _are_chunks(pieces: Pieces, shape: Sequence[int]) -> bool:
    """Whether the pieces are those of `torch.chunk` along dim 0, so that only the last ones are padded."""
    ranks, row = len(pieces.counts), math.prod(shape[1:])
    if not pieces.are_in_order or not shape:
        return False
    is_even = shape[0] % ranks == 0 and pieces.counts.count(shape[0] // ranks * row) == ranks
    return is_even or pieces.counts == [chunk_size(shape[0], ranks, i) * row for i in range(ranks)]


_STARTS = {
    Reshard.ALL_REDUCE: _all_reduce,
    Reshard.ALL_GATHER: _all_gather,
    Reshard.REDUCE_SCATTER: _reduce_scatter,
}
