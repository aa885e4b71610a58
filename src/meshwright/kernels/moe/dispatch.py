"""Sends a copy of each token to each expert that it chose, on any rank, and brings the results back.

The copies are called *rows*, and are sorted by expert. Their number on a rank is known only at run time.

Rows travel in two *waves*, each for half of a rank's experts, so that one wave's matmul overlaps with the
other's all-to-all. To make the halves equal, each expert has two *slots*, one for each half of the sender's
tokens, and a wave takes half of the receiver's slots. That also splits an odd number of experts, or just one.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.distributed.collectives import Pending
from meshwright.ir.layout import Cuts, local_size, local_start
from meshwright.ir.mesh import Mesh
from meshwright.ir.sizes import coordinate_symbol, evaluate_shape
from meshwright.kernels.moe.grouped import grouped_product

WAVES = 2


@dataclass(frozen=True)
class ExpertPlacement:
    """How the `total` experts of a layer are sharded: by `cuts`.

    `axes` are those axes of `cuts` that shard the tokens too. Along them, tokens are exchanged among `peers`
    ranks. Along the other axes of `cuts` every rank has the same tokens, and skips those for experts that it
    does not hold.
    """

    total: int
    cuts: Cuts
    axes: tuple[str, ...]
    peers: int


@functools.lru_cache(maxsize=1 << 10)
def _ranges(placement: ExpertPlacement, mesh: Mesh, number: int) -> list[tuple[int, ...]]:
    """Returns the first expert and the number of experts of each rank in the group of rank `number`."""
    bounds = tuple(measure(placement.total, placement.cuts, mesh) for measure in (local_start, local_size))
    return [
        evaluate_shape(bounds, {coordinate_symbol(axis): i for axis, i in mesh.coordinates(peer).items()})
        for peer in mesh.group(number, placement.axes)
    ]


class Routes(NamedTuple):
    """Where the rows go. Every field is a tensor, so that forward can save them for backward."""

    order: Tensor  # For each sent row, by wave and peer: its position in the flattened `[tokens, choices]`.
    regroup: Tensor  # The permutation that sorts each wave's received rows by expert.
    traffic: Tensor  # `[2, waves, peers]` on the host: the numbers of rows sent, and of rows received.
    ends: Tensor  # Where each local expert's rows end. It is on the host if the host loops over experts.


def find_routes(
    index: Tensor, experts: int, is_looped: bool, placement: ExpertPlacement | None, rank: Any
) -> Routes:
    """Returns the routes for a rank that holds so many `experts`, and whose tokens chose those in `index`.

    `is_looped` says that there is no grouped matmul, so the host will loop over the experts. The host waits
    for the device here, once, in that case or if the experts are sharded.
    """
    waves = WAVES if placement and placement.axes else 1
    slots = index.flatten().long()
    if waves > 1:
        slots = slots * waves + torch.arange(len(slots), device=slots.device) * waves // max(len(slots), 1)
    order = slots.argsort(stable=True)
    counts = slots.new_zeros((placement.total if placement else experts) * waves)
    counts.scatter_add_(0, slots, torch.ones_like(slots))
    if placement is None:
        ends = (counts.cpu() if is_looped else counts).cumsum(0, dtype=torch.int32)
        return Routes(order, order.new_empty(0), order.new_empty(0), ends)

    # Each peer's first slot, and its number of slots in one wave.
    ranges = [(first * waves, length) for first, length in _ranges(placement, rank.mesh, rank.number)]
    arriving = torch.cat([counts[first : first + length * waves] for first, length in ranges])
    if placement.axes:
        lengths = [length * waves for _, length in ranges], [experts * waves] * len(ranges)
        arriving = rank.transport.all_to_all(arriving, *lengths, placement.axes)()
    host_counts, host_arriving = torch.cat([counts, arriving]).cpu().split([len(counts), len(arriving)])
    edges = [0, *itertools.accumulate(host_counts.tolist())]
    leaving = [
        order[edges[first + wave * length] : edges[first + (wave + 1) * length]]
        for wave in range(waves)
        for first, length in ranges
    ]
    sent = torch.tensor(list(map(len, leaving)), device="cpu").view(waves, len(ranges))
    received = host_arriving.view(len(ranges), waves, experts).sum(2).T
    own_slots = torch.arange(experts, device=index.device).repeat(len(ranges))
    regroups = [
        own_slots.repeat_interleave(by_slot.flatten(), output_size=total).argsort(stable=True)
        for by_slot, total in zip(
            arriving.view(len(ranges), waves, experts).unbind(1), received.sum(1).tolist()
        )
    ]
    by_peer = (host_arriving if is_looped else arriving).view(len(ranges), experts, waves)
    ends = by_peer.sum((0, 2)).cumsum(0, dtype=torch.int32)
    return Routes(torch.cat(leaving), torch.cat(regroups), torch.stack([sent, received]), ends)


class _Wave(NamedTuple):
    """One wave's part of the `Routes`."""

    sent: list[int]  # The number of rows for each peer.
    received: list[int]
    order: Tensor
    regroup: Tensor
    rows: slice  # Where its rows lie among all that this rank receives.
    experts: slice  # The local experts that get its rows.


class TokenDispatcher:
    """Moves rows along `routes`, and overlaps that with the experts' matmuls.

    `choices` is the shape of the router's index: `[tokens, experts per token]`. A row's *share* is its
    routing weight.
    """

    def __init__(
        self, routes: Routes, choices: torch.Size, placement: ExpertPlacement | None, rank: Any
    ) -> None:
        self._routes, self._choices, self._rank = routes, choices, rank
        self._axes = placement.axes if placement else ()
        self._waves: list[_Wave] = []  # Empty if no row travels.
        if not self._axes:
            return
        experts, first_sent, first = len(routes.ends), 0, 0
        for number, (sent, received) in enumerate(zip(*routes.traffic.tolist())):
            order = routes.order[first_sent : first_sent + sum(sent)]
            rows = slice(first, first + sum(received))
            own = slice(number * experts // WAVES, -(-(number + 1) * experts // WAVES))
            self._waves.append(_Wave(sent, received, order, routes.regroup[rows], rows, own))
            first_sent, first = first_sent + sum(sent), rows.stop

    def dispatch_and_matmul(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Sends the tokens `x`, which are `[tokens, width]`, to their experts.

        Returns the rows that this rank receives, and each of them times its expert's weight.
        """
        if not self._axes:
            rows = x.index_select(0, self._routes.order // self._choices[1])
            return rows, grouped_product(rows, weights, self._routes.ends)
        arrivals = [
            self._start(x.index_select(0, wave.order // self._choices[1]), wave.sent, wave.received)
            for wave in self._waves
        ]
        rows, output = (x.new_empty(len(self._routes.regroup), width) for width in weights.shape[1:])
        for wave in self._waves:
            torch.index_select(arrivals.pop(0)(), 0, wave.regroup, out=rows[wave.rows])
            grouped_product(rows[wave.rows], weights[wave.experts], self._ends(wave), out=output[wave.rows])
        return rows, output

    def matmul_and_combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Multiplies each row by its expert's weight, and sends it back to its token's rank.

        Returns `[tokens, width]`: the sum of each token's rows.
        """
        if not self._axes:
            return self._by_choice(grouped_product(rows, weights, self._routes.ends)).sum(1)
        arrivals = []
        for wave in self._waves:
            output = grouped_product(rows[wave.rows], weights[wave.experts], self._ends(wave))
            arrivals.append(self._start(_unsorted(output, wave.regroup), wave.received, wave.sent))
            del output
        result = self._blank(rows, weights.shape[2])
        for wave in self._waves:
            result.index_copy_(0, wave.order, arrivals.pop(0)())
        return result.view(*self._choices, weights.shape[2]).sum(1)

    def start_shares(self, weights: Tensor) -> Pending:
        """Starts sending the routing weights `[tokens, choices]` to the experts, to arrive as `[rows, 1]`.

        They are small, so all waves go in one all-to-all.
        """
        shares = weights.reshape(-1, 1).index_select(0, self._routes.order)
        if not self._axes:
            return lambda: shares
        arrival = self._start_together(shares, *self._routes.traffic)
        return lambda: torch.cat(
            [x.index_select(0, wave.regroup) for wave, x in zip(self._waves, self._by_wave(arrival()))]
        )

    def start_returning_shares(self, shares: Tensor) -> Pending:
        """Starts the reverse of `start_shares`, which takes `[rows, 1]` back to `[tokens, choices]`."""
        if not self._axes:
            return lambda: self._by_choice(shares).squeeze(2)
        shares = torch.cat([_unsorted(shares[wave.rows], wave.regroup) for wave in self._waves])
        arrival = self._start_together(shares, *self._routes.traffic.flip(0))
        return lambda: self._by_choice(arrival()).squeeze(2)

    def _start(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Pending:
        """Starts an all-to-all. `sent` and `received` count the rows for each peer."""
        width = rows.shape[1]
        counts = ([count * width for count in side] for side in (sent, received))
        arrival = self._rank.transport.all_to_all(rows.view(-1), *counts, self._axes)
        return lambda: arrival().view(sum(received), width)

    def _start_together(self, rows: Tensor, sent: Tensor, received: Tensor) -> Pending:
        """Starts one all-to-all for all waves. The rows and both counts are ordered by wave, then by peer."""
        arrival = self._start(_transposed(rows, sent), sent.sum(0).tolist(), received.sum(0).tolist())
        return lambda: _transposed(arrival(), received.T)

    def _by_wave(self, rows: Tensor) -> list[Tensor]:
        return [rows[wave.rows] for wave in self._waves]

    def _ends(self, wave: _Wave) -> Tensor:
        """Returns where each expert's rows end, counted within one wave."""
        return (self._routes.ends[wave.experts] - wave.rows.start).clamp_(0, len(wave.regroup))

    def _blank(self, like: Tensor, width: int) -> Tensor:
        """Returns a buffer with a row for each choice. It is zeroed if some choices have no route."""
        count = self._choices.numel()
        return (like.new_empty if len(self._routes.order) == count else like.new_zeros)(count, width)

    def _by_choice(self, rows: Tensor) -> Tensor:
        """Rearranges rows from the order in which they were sent to `[tokens, choices, width]`."""
        width = rows.shape[1]
        return self._blank(rows, width).index_copy_(0, self._routes.order, rows).view(*self._choices, width)


def _unsorted(rows: Tensor, regroup: Tensor) -> Tensor:
    """Undoes `rows.index_select(0, regroup)`."""
    return torch.empty_like(rows).index_copy_(0, regroup, rows)


def _transposed(rows: Tensor, counts: Tensor) -> Tensor:
    """Reorders groups of rows, whose sizes are the matrix `counts`, from row-major to column-major order."""
    runs, columns = rows.split(counts.flatten().tolist()), counts.shape[1]
    return torch.cat([run for column in range(columns) for run in runs[column::columns]])
