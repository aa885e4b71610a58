"""Takes a copy of each token to each of its experts, on whichever rank they are, and brings the results back.

The copies are *rows*, sorted by expert. Only a running rank knows how many it has.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.ir.layout import Cuts, local_size, local_start
from meshwright.ir.mesh import Mesh
from meshwright.ir.sizes import coordinate_symbol, evaluate_shape


@dataclass(frozen=True)
class Placement:
    """How experts are cut. Along `axes` the tokens are cut too, and travel among `peers` ranks.

    Along the other axes of `cuts` every rank has the tokens, and leaves out those of the others' experts.
    """

    total: int
    cuts: Cuts
    axes: tuple[str, ...]
    peers: int


@functools.lru_cache(maxsize=1 << 10)
def _ranges(placement: Placement, mesh: Mesh, number: int) -> list[tuple[int, ...]]:
    """The first expert, and the number of experts, of each rank that this one trades tokens with."""
    bounds = tuple(measure(placement.total, placement.cuts, mesh) for measure in (local_start, local_size))
    return [
        evaluate_shape(bounds, {coordinate_symbol(axis): i for axis, i in mesh.coordinates(peer).items()})
        for peer in mesh.group(number, placement.axes)
    ]


class Routes(NamedTuple):
    """Where the rows go. All are tensors, so that forward can save them for backward."""

    order: Tensor  # For each row that this rank sends, its position among the tokens' choices.
    regroup: Tensor  # Sorts the rows that it receives by expert.
    traffic: Tensor  # On the host: the rows that it sends to each peer, and those that it receives.
    ends: Tensor  # Where the rows of each of its experts end.


def find_routes(index: Tensor, experts: int, placement: Placement | None, rank: Any) -> Routes:
    """For a rank that holds so many `experts`, and whose tokens chose those in `index`."""
    choices = index.flatten().long()
    order = choices.argsort(stable=True)
    counts = choices.new_zeros(placement.total if placement else experts)
    counts.scatter_add_(0, choices, torch.ones_like(choices))
    if placement is None:
        return Routes(order, order.new_empty(0), order.new_empty(0), counts.cumsum(0, dtype=torch.int32))
    ranges = _ranges(placement, rank.mesh, rank.number)
    arriving = torch.cat([counts[first : first + length] for first, length in ranges])
    if placement.axes:
        lengths = [length for _, length in ranges]
        arriving = rank.transport.all_to_all(arriving, lengths, [experts] * len(ranges), placement.axes)()
    by_peer = arriving.view(len(ranges), experts)
    numbers = torch.cat([counts, by_peer.sum(1)]).tolist()  # The one place where the host waits.
    edges, received = [0, *itertools.accumulate(numbers[: placement.total])], numbers[placement.total :]
    leaving = [order[edges[first] : edges[first + length]] for first, length in ranges]
    owners = torch.arange(experts, device=index.device).repeat(len(ranges))
    regroup = owners.repeat_interleave(arriving, output_size=sum(received)).argsort(stable=True)
    traffic = torch.tensor([list(map(len, leaving)), received], device="cpu")
    return Routes(torch.cat(leaving), regroup, traffic, by_peer.sum(0).cumsum(0, dtype=torch.int32))


class Courier:
    """Carries rows along some routes. `choices` is the shape of the index: tokens, and experts for each."""

    def __init__(self, routes: Routes, choices: torch.Size, placement: Placement | None, rank: Any) -> None:
        self._routes, self._choices, self._placement, self._rank = routes, choices, placement, rank
        self._axes = placement.axes if placement else ()

    def _traded(self, rows: Tensor, is_homeward: bool) -> Tensor:
        traffic, width = self._routes.traffic, rows.shape[1]
        sent, received = (traffic * width).tolist()[:: -1 if is_homeward else 1]
        arrived = self._rank.transport.all_to_all(rows.view(-1), sent, received, self._axes)()
        return arrived.view(-1, width)

    def _to_experts(self, rows: Tensor) -> Tensor:
        return self._traded(rows, False).index_select(0, self._routes.regroup) if self._axes else rows

    def copies(self, x: Tensor) -> Tensor:
        """Rows from `[tokens, width]`."""
        return self._to_experts(x.index_select(0, self._routes.order // self._choices[1]))

    def weights(self, weights: Tensor) -> Tensor:
        """Rows of one element from `[tokens, choices]`."""
        return self._to_experts(weights.reshape(-1, 1).index_select(0, self._routes.order))

    def home(self, rows: Tensor) -> Tensor:
        """`[tokens, choices, width]` from rows, with zeros for the choices that no peer holds."""
        order, count, width = self._routes.order, self._choices.numel(), rows.shape[1]
        if self._axes:
            rows = self._traded(torch.empty_like(rows).index_copy_(0, self._routes.regroup, rows), True)
        result = rows.new_empty(count, width) if len(order) == count else rows.new_zeros(count, width)
        return result.index_copy_(0, order, rows).view(*self._choices, width)
