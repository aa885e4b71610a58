"""The ranks that share a sequence: which positions each works on, and how tensors travel among them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.ir.sizes import chunk_start

Pieces = list[range]  # Ascending runs of positions.


def work_pieces(length: int, pieces: int, is_balanced: bool, is_ring: bool) -> list[Pieces]:
    """What the rank at each place of a ring works on. A ring has a rank for every two pieces."""
    edges = [length * piece // pieces for piece in range(pieces + 1)]
    runs, size = list(itertools.starmap(range, itertools.pairwise(edges))), pieces // 2
    if not is_ring:
        return [runs]
    if is_balanced:
        return [[runs[place], runs[-1 - place]] for place in range(size)]
    return [[range(*(chunk_start(length, size, place + i) for i in (0, 1)))] for place in range(size)]


class Ring:
    """Outside attention a rank holds one run of positions, its *home*.

    Under a causal mask late queries cost most, so with `is_balanced` each rank works on an early piece and a
    late one instead. With no `axes` the ring is one rank, which holds all the pieces.
    """

    def __init__(self, length: int, pieces: int, is_balanced: bool, axes: Sequence[str], rank: Any) -> None:
        work = work_pieces(length, pieces, is_balanced, bool(axes))
        self._axes, self._rank = tuple(axes), rank
        self.size, self._own = 1, 0
        self._homes = self._work = work
        if axes:
            members = rank.mesh.group(rank.number, axes)
            self.size, self._own = len(members), members.index(rank.number)
            places = [rank.mesh.coordinates(member)[axes[0]] for member in members]
            homes = work_pieces(length, pieces, False, True)
            self._homes = [homes[place] for place in places]
            self._work = [work[place] for place in places] if is_balanced else self._homes

    def pieces(self, step: int = 0) -> Pieces:
        """Those of the rank whose keys arrive after so many steps."""
        return self._work[(self._own - step) % self.size]

    def to_work(self, rows: Tensor) -> Tensor:
        return self._moved(rows, self._homes, self._work)

    def to_home(self, rows: Tensor) -> Tensor:
        return self._moved(rows, self._work, self._homes)

    def passed_on(self, rows: Tensor, step: int) -> Callable[[], Tensor]:
        """Starts sending the rows of one step to the next rank, and receiving those of the next step."""
        if not self._axes:
            return lambda: rows
        count, sent, received = sum(map(len, self.pieces(step + 1))), [0] * self.size, [0] * self.size
        sent[(self._own + 1) % self.size], received[self._own - 1] = rows.numel(), count * rows.shape[1]
        pending = self._rank.transport.all_to_all(rows.view(-1), sent, received, self._axes)
        return lambda: pending().view(count, rows.shape[1])

    def _moved(self, rows: Tensor, source: Sequence[Pieces], target: Sequence[Pieces]) -> Tensor:
        if source is target:
            return rows
        held, width = source[self._own], rows.shape[1]
        leaving = [_common(held, pieces) for pieces in target]
        arriving = [_common(pieces, target[self._own]) for pieces in source]
        buffer = torch.cat([rows[within(run, held)] for runs in leaving for run in runs])
        sent, received = ([width * sum(map(len, runs)) for runs in side] for side in (leaving, arriving))
        buffer = self._rank.transport.all_to_all(buffer.view(-1), sent, received, self._axes)()
        runs = [run for runs in arriving for run in runs]
        parts = buffer.view(sum(map(len, runs)), width).split(list(map(len, runs)))
        return torch.cat([part for _, part in sorted(zip(runs, parts), key=lambda pair: pair[0].start)])


def _common(first: Pieces, second: Pieces) -> Pieces:
    return [range(max(a.start, b.start), min(a.stop, b.stop)) for a in first for b in second]


def within(run: range, pieces: Pieces) -> slice:
    """Where a run lies among the rows that hold these pieces."""
    start = sum(map(len, _common(pieces, [range(run.start)])))
    return slice(start, start + len(run))


def as_rows(*tensors: Tensor) -> Tensor:
    """Tensors `[batch, heads, length, dim]` side by side, with a row for each position."""
    return torch.cat([x.permute(2, 0, 1, 3).flatten(1) for x in tensors], 1)


def as_heads(rows: Tensor, *likes: Tensor) -> list[Tensor]:
    """Views that undo `as_rows`, for any number of rows."""
    shapes = [(x.shape[0], x.shape[1], x.shape[3]) for x in likes]
    parts = rows.split([batch * heads * dim for batch, heads, dim in shapes], 1)
    return [part.view(len(rows), *shape).permute(1, 2, 0, 3) for part, shape in zip(parts, shapes)]
