"""Splits the attention scores of a sharded sequence into tiles, and finds how much of each is masked.

A *run* is the range of positions along one side of a tile.
"""

import enum
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from meshwright.ir.sizes import Size, chunk, normal
from meshwright.kernels.attention.mask_form import form_tensors
from meshwright.kernels.attention.masks import QUERY, MaskRecipe
from meshwright.kernels.attention.ring import Pieces, work_pieces
from meshwright.kernels.attention.spans import KeySpans, spans_of_recipe

MASK_TILE = 8192  # The most queries, and keys, for which a mask is built at once.


class Shown(enum.IntEnum):
    """Which scores of a tile the mask leaves visible."""

    NOTHING = 0
    ALL = 1
    CAUSAL = 2
    SOME = 3


def is_balanced(causal: bool, recipe: MaskRecipe | None) -> bool:
    """Whether some queries may cost more than others, so that a ring redistributes them first."""
    return causal or (recipe is not None and recipe.varies_along(QUERY))


def tile_runs(pieces: Pieces) -> Pieces:
    """Splits the pieces into runs of at most `MASK_TILE` positions."""
    return [piece[at : at + MASK_TILE] for piece in pieces for at in range(0, len(piece), MASK_TILE)]


def all_tile_runs(length: int, pieces: int, recipe: MaskRecipe, is_ring: bool) -> Pieces:
    """Returns the runs of all the ranks, in order of position."""
    ranks = work_pieces(length, pieces, is_balanced(False, recipe), is_ring)
    return tile_runs(sorted(itertools.chain(*ranks), key=lambda piece: piece.start))


def most_tile_runs(length: Size, pieces: int) -> Size:
    """Returns an upper bound on the length of `all_tile_runs`. `length` may be symbolic."""
    return normal(pieces + chunk(length, MASK_TILE, 0)[1])


def tile_forms(
    parts: Sequence[Tensor],
    recipe: MaskRecipe,
    rows: int,
    length: int,
    pieces: int,
    is_ring: bool,
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor]:
    """Classifies every tile of a mask, from `parts` on the host.

    Returns a host table with a `Shown` for each run of queries and run of keys, followed by the two results
    of `mask_form`. For a ring the documents' edges stay on the host, where they are cut down to each tile.
    """
    side, spans = most_tile_runs(length, pieces), None
    table = torch.full((side, side), Shown.NOTHING, dtype=torch.int8, device="cpu")
    if rows and length and all(part.numel() for part in parts):
        spans = spans_of_recipe(parts, recipe, range(length), length, device)
        _fill(table, spans, all_tile_runs(length, pieces, recipe, is_ring))
    return table, *form_tensors(spans, rows, length, table.device if is_ring else device)


def _fill(table: Tensor, spans: KeySpans, runs: Pieces) -> None:
    """Writes each tile's `Shown` into `table`, which starts as all `NOTHING`."""
    length = runs[-1].stop
    starts, stops = torch.tensor([(run.start, run.stop) for run in runs], device="cpu").T
    for number, run in enumerate(runs):
        first, end, is_exact = (x[..., run.start : run.stop] for x in torch.broadcast_tensors(*spans))
        # For each sequence and head, the range that holds every key that some query of this run sees.
        least = first.masked_fill(end == 0, length).amin(2).view(-1, 1)
        most = end.amax(2).view(-1, 1)
        row = table[number, : len(runs)]
        row.masked_fill_(((least < stops) & (starts < most)).any(0), Shown.SOME)
        if is_exact.all():
            positions = torch.arange(run.start, run.stop, device="cpu")
            if first.max() <= run.start and (end.clamp(max=run.stop) == positions + 1).all():
                row[number] = Shown.CAUSAL
            row.masked_fill_((first.max() <= starts) & (stops <= end.min()), Shown.ALL)
