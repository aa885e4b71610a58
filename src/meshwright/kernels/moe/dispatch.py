"""Takes a copy of each token to each of its experts, on whichever rank they are, and brings the results back.

The copies are *rows*, sorted by expert. Only a running rank knows how many it has.

Rows travel in two *waves*, each for half of a rank's experts, so that one wave's matmul runs while the other
is under way. Each expert has a *slot* for each half of a rank's tokens, and a wave takes half of a rank's
slots. An odd number of experts, or just one, therefore splits as evenly as any other.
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
    """How experts are cut. Along `axes` the tokens are cut too, and travel among `peers` ranks.

    Along the other axes of `cuts` every rank has the tokens, and leaves out those of the others' experts.
    """

    total: int
    cuts: Cuts
    axes: tuple[str, ...]
    peers: int


@functools.lru_cache(maxsize=1 << 10)
def _ranges(placement: ExpertPlacement, mesh: Mesh, number: int) -> list[tuple[int, ...]]:
    """The first expert, and the number of experts, of each rank that this one trades tokens with."""
    bounds = tuple(measure(placement.total, placement.cuts, mesh) for measure in (local_start, local_size))
    return [
        evaluate_shape(bounds, {coordinate_symbol(axis): i for axis, i in mesh.coordinates(peer).items()})
        for peer in mesh.group(number, placement.axes)
    ]


class Routes(NamedTuple):
    """Where the rows go. All are tensors, so that forward can save them for backward."""

    order: Tensor  # For each row that this rank sends, by wave and peer: its place among the tokens' choices.
    regroup: Tensor  # Sorts the rows that it receives by expert, within each wave.
    traffic: Tensor  # On the host, `[2, waves, peers]`: the rows that it sends, and those that it receives.
    ends: Tensor  # Where the rows of each of its experts end. On the host if the host loops over them.


def find_routes(
    index: Tensor, experts: int, is_looped: bool, placement: ExpertPlacement | None, rank: Any
) -> Routes:
    """For a rank that holds so many `experts`, and whose tokens chose those in `index`.

    The host waits for the device here, once, if rows travel or it is to loop over the experts.
    """
    waves, slots = WAVES if placement and placement.axes else 1, index.flatten().long()
    if waves > 1:
        slots = slots * waves + torch.arange(len(slots), device=slots.device) * waves // max(len(slots), 1)
    order = slots.argsort(stable=True)
    counts = slots.new_zeros((placement.total if placement else experts) * waves)
    counts.scatter_add_(0, slots, torch.ones_like(slots))
    if placement is None:
        ends = (counts.cpu() if is_looped else counts).cumsum(0, dtype=torch.int32)
        return Routes(order, order.new_empty(0), order.new_empty(0), ends)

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
    sent: list[int]  # Rows, by peer.
    received: list[int]
    order: Tensor
    regroup: Tensor
    rows: slice  # Among all that this rank receives.
    experts: slice


class TokenDispatcher:
    """Carries rows along some routes. `choices` is the shape of the index: tokens, and experts for each."""

    def __init__(
        self, routes: Routes, choices: torch.Size, placement: ExpertPlacement | None, rank: Any
    ) -> None:
        self._routes, self._choices, self._rank = routes, choices, rank
        self._axes = placement.axes if placement else ()
        self._waves: list[_Wave] = []  # Empty if no row travels.
        experts, first_sent, first = len(routes.ends), 0, 0
        for number, (sent, received) in enumerate(zip(*routes.traffic.tolist()) if self._axes else ()):
            order, rows = (
                routes.order[first_sent : first_sent + sum(sent)],
                slice(first, first + sum(received)),
            )
            own = slice(number * experts // WAVES, -(-(number + 1) * experts // WAVES))
            self._waves.append(_Wave(sent, received, order, routes.regroup[rows], rows, own))
            first_sent, first = first_sent + sum(sent), rows.stop

    def product_of_copies(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The rows from `x`, which is `[tokens, width]`, and each times its expert's weight."""
        if not self._axes:
            rows = x.index_select(0, self._routes.order // self._choices[1])
            return rows, grouped_product(rows, weights, self._routes.ends)
        arrivals = [
            self._start(x.index_select(0, wave.order // self._choices[1]), wave.sent, wave.received)
            for wave in self._waves
        ]
        rows, product = (x.new_empty(len(self._routes.regroup), width) for width in weights.shape[1:])
        for wave in self._waves:
            torch.index_select(arrivals.pop(0)(), 0, wave.regroup, out=rows[wave.rows])
            grouped_product(rows[wave.rows], weights[wave.experts], self._ends(wave), out=product[wave.rows])
        return rows, product

    def sum_of_products(self, rows: Tensor, weights: Tensor) -> Tensor:
        """`[tokens, width]`: each row times its expert's weight, brought home and added to its token's."""
        if not self._axes:
            return self._by_choice(grouped_product(rows, weights, self._routes.ends)).sum(1)
        arrivals = []
        for wave in self._waves:
            product = grouped_product(rows[wave.rows], weights[wave.experts], self._ends(wave))
            arrivals.append(self._start(_unsorted(product, wave.regroup), wave.received, wave.sent))
            del product
        result = self._blank(rows, weights.shape[2])
        for wave in self._waves:
            result.index_copy_(0, wave.order, arrivals.pop(0)())
        return result.view(*self._choices, weights.shape[2]).sum(1)

    def start_shares(self, weights: Tensor) -> Pending:
        """Rows of one element from `[tokens, choices]`. They are small, so all waves go together."""
        shares = weights.reshape(-1, 1).index_select(0, self._routes.order)
        if not self._axes:
            return lambda: shares
        arrival = self._start_together(shares, *self._routes.traffic)
        return lambda: torch.cat(
            [x.index_select(0, wave.regroup) for wave, x in zip(self._waves, self._by_wave(arrival()))]
        )

    def start_shares_home(self, shares: Tensor) -> Pending:
        """`[tokens, choices]` from rows of one element."""
        if not self._axes:
            return lambda: self._by_choice(shares).squeeze(2)
        shares = torch.cat([_unsorted(shares[wave.rows], wave.regroup) for wave in self._waves])
        arrival = self._start_together(shares, *self._routes.traffic.flip(0))
        return lambda: self._by_choice(arrival()).squeeze(2)

    def _start(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Pending:
        width = rows.shape[1]
        counts = ([count * width for count in side] for side in (sent, received))
        arrival = self._rank.transport.all_to_all(rows.view(-1), *counts, self._axes)
        return lambda: arrival().view(sum(received), width)

    def _start_together(self, rows: Tensor, sent: Tensor, received: Tensor) -> Pending:
        """One exchange for rows that lie by wave and then by peer, as both counts do."""
        arrival = self._start(_transposed(rows, sent), sent.sum(0).tolist(), received.sum(0).tolist())
        return lambda: _transposed(arrival(), received.T)

    def _by_wave(self, rows: Tensor) -> list[Tensor]:
        return [rows[wave.rows] for wave in self._waves]

    def _ends(self, wave: _Wave) -> Tensor:
        return (self._routes.ends[wave.experts] - wave.rows.start).clamp_(0, len(wave.regroup))

    def _blank(self, like: Tensor, width: int) -> Tensor:
        """A row for each choice, which is zero for those that no peer holds."""
        count = self._choices.numel()
        return (like.new_empty if len(self._routes.order) == count else like.new_zeros)(count, width)

    def _by_choice(self, rows: Tensor) -> Tensor:
        width = rows.shape[1]
        return self._blank(rows, width).index_copy_(0, self._routes.order, rows).view(*self._choices, width)


def _unsorted(rows: Tensor, regroup: Tensor) -> Tensor:
    return torch.empty_like(rows).index_copy_(0, regroup, rows)


def _transposed(rows: Tensor, counts: Tensor) -> Tensor:
    """Runs of rows that lie as the matrix of their `counts` does, in the order of its transpose."""
    runs, columns = rows.split(counts.flatten().tolist()), counts.shape[1]
    return torch.cat([run for column in range(columns) for run in runs[column::columns]])
