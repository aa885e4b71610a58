"""The communication of ring attention: which positions each rank works on, and how tensors move.

Tensors travel as *rows*: a matrix with one row for each position, which `as_rows` makes.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.ir.sizes import chunk_start

Pieces = list[range]  # Ranges of positions, in ascending order.


def work_pieces(length: int, pieces: int, is_balanced: bool, is_ring: bool) -> list[Pieces]:
    """Splits a sequence into `pieces`, and returns the positions that each rank works on.

    A ring has `pieces // 2` ranks. If `is_balanced`, each gets an early piece and the matching late one.
    Otherwise each gets its own contiguous shard. With no ring, a single rank gets all the pieces.
    """
    edges = [length * piece // pieces for piece in range(pieces + 1)]
    runs = [range(start, stop) for start, stop in itertools.pairwise(edges)]
    size = pieces // 2
    if not is_ring:
        return [runs]
    if is_balanced:
        return [[runs[place], runs[-1 - place]] for place in range(size)]
    starts = [chunk_start(length, size, place) for place in range(size + 1)]
    return [[range(start, stop)] for start, stop in itertools.pairwise(starts)]


class Ring:
    """One rank's view of the ranks along `axes`, which share a sequence.

    Outside attention, each rank holds one contiguous shard of the positions. Under a causal mask late queries
    cost most, so with `is_balanced` each rank works on an early piece and a late one instead. With no `axes`
    the ring is one rank, which holds all the pieces.
    """

    def __init__(self, length: int, pieces: int, is_balanced: bool, axes: Sequence[str], rank: Any) -> None:
        work = work_pieces(length, pieces, is_balanced, bool(axes))
        self._axes, self._rank = tuple(axes), rank
        self.size, self._own = 1, 0
        self._shards = self._work = work
        if axes:
            members = rank.mesh.group(rank.number, axes)
            self.size, self._own = len(members), members.index(rank.number)
            places = [rank.mesh.coordinates(member)[axes[0]] for member in members]
            shards = work_pieces(length, pieces, False, True)
            self._shards = [shards[place] for place in places]
            self._work = [work[place] for place in places] if is_balanced else self._shards

    def pieces(self, step: int = 0) -> Pieces:
        """Returns the positions of the keys that this rank holds at `step`. At step 0 they are its own."""
        return self._work[(self._own - step) % self.size]

    def to_work(self, rows: Tensor) -> Tensor:
        """Redistributes rows from contiguous shards to the pieces that each rank works on."""
        return self._moved(rows, self._shards, self._work)

    def to_shard(self, rows: Tensor) -> Tensor:
        """Undoes `to_work`."""
        return self._moved(rows, self._work, self._shards)

    def passed_on(self, rows: Tensor, step: int) -> Callable[[], Tensor]:
        """Starts sending this step's rows to the next rank, and receiving the next step's from the previous.

        Returns a function that waits for the received rows.
        """
        if not self._axes:
            return lambda: rows
        count = sum(map(len, self.pieces(step + 1)))
        sent, received = [0] * self.size, [0] * self.size
        sent[(self._own + 1) % self.size] = rows.numel()
        received[self._own - 1] = count * rows.shape[1]
        pending = self._rank.transport.all_to_all(rows.view(-1), sent, received, self._axes)
        return lambda: pending().view(count, rows.shape[1])

    def _moved(self, rows: Tensor, source: Sequence[Pieces], target: Sequence[Pieces]) -> Tensor:
        """Redistributes rows by all-to-all, given each rank's pieces before and after."""
        if source is target:
            return rows
        held, width = source[self._own], rows.shape[1]
        leaving = [_overlaps(held, pieces) for pieces in target]
        arriving = [_overlaps(pieces, target[self._own]) for pieces in source]
        buffer = torch.cat([rows[within(run, held)] for runs in leaving for run in runs])
        sent, received = ([width * sum(map(len, runs)) for runs in side] for side in (leaving, arriving))
        buffer = self._rank.transport.all_to_all(buffer.view(-1), sent, received, self._axes)()
        runs = [run for runs in arriving for run in runs]
        parts = buffer.view(sum(map(len, runs)), width).split(list(map(len, runs)))
        return torch.cat([part for _, part in sorted(zip(runs, parts), key=lambda pair: pair[0].start)])


def _overlaps(first: Pieces, second: Pieces) -> Pieces:
    """Returns the intersection of each pair of ranges, including the empty ones."""
    return [range(max(a.start, b.start), min(a.stop, b.stop)) for a in first for b in second]


def within(run: range, pieces: Pieces) -> slice:
    """Returns the slice at which the positions `run` lie in a tensor that holds only `pieces`."""
    start = sum(map(len, _overlaps(pieces, [range(run.start)])))
    return slice(start, start + len(run))


def as_rows(*tensors: Tensor) -> Tensor:
    """Packs tensors `[batch, heads, length, dim]` into one matrix, with a row for each position."""
    return torch.cat([x.permute(2, 0, 1, 3).flatten(1) for x in tensors], 1)


def as_heads(rows: Tensor, *likes: Tensor) -> list[Tensor]:
    """Undoes `as_rows`. Returns views shaped as `likes`, except that their length is the number of rows."""
    shapes = [(x.shape[0], x.shape[1], x.shape[3]) for x in likes]
    parts = rows.split([batch * heads * dim for batch, heads, dim in shapes], 1)
    return [part.view(len(rows), *shape).permute(1, 2, 0, 3) for part, shape in zip(parts, shapes)]
