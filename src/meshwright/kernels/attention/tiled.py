"""Attention over a sequence that several ranks share, one tile of queries and keys at a time.

Keys and values go round the ring while each rank computes. The tiles of a query are merged by their
log-sum-exps. A tile that the mask hides is skipped, and one that it leaves whole needs no mask.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.distributed.host_copies import to_host
from meshwright.kernels.attention import packed
from meshwright.kernels.attention.mask_form import Form
from meshwright.kernels.attention.masks import Recipe
from meshwright.kernels.attention.ring import Pieces, Ring, as_heads, as_rows, within
from meshwright.kernels.attention.sdpa import attention, attention_backward, attention_backward_in_part
from meshwright.kernels.attention.tiles import Shown, all_tile_runs, is_balanced, tile_forms, tile_runs


class _Tile(NamedTuple):
    queries: tuple[Any, ...]  # An index into this rank's queries.
    keys: tuple[Any, ...]
    mask: Tensor | None
    causal: bool


class _Tiling:
    """The tiles that one call computes. Without a table from `tile_forms` it waits to make one."""

    def __init__(
        self,
        causal: bool,
        length: int,
        pieces: int,
        is_ring: bool,
        parts: Sequence[Tensor],
        recipe: Recipe | None,
        table: Tensor | None,
    ) -> None:
        self._causal, self._parts, self._recipe = causal, parts, recipe
        if recipe is not None:
            if table is None:
                table = tile_forms(to_host(parts), recipe, length, pieces, is_ring, parts[0].device)
            self._table = table.numpy()
            self._numbers = {run: i for i, run in enumerate(all_tile_runs(length, pieces, recipe, is_ring))}

    def tiles(self, ring: Ring, step: int) -> Iterator[_Tile]:
        for queries, rows in self._runs(ring.pieces()):
            for keys, columns in self._runs(ring.pieces(step)):
                shown = self._shown(queries, keys)
                if shown == Shown.SOME:
                    assert self._recipe is not None
                    sides = slice(queries.start, queries.stop), slice(keys.start, keys.stop)
                    yield _Tile(rows, columns, self._recipe.tile(self._parts, *sides), False)
                elif shown != Shown.NOTHING:
                    yield _Tile(rows, columns, None, shown == Shown.CAUSAL)

    def _runs(self, pieces: Pieces) -> list[tuple[range, tuple[Any, ...]]]:
        runs = tile_runs(pieces) if self._recipe else filter(None, pieces)
        return [(run, (slice(None), slice(None), within(run, pieces))) for run in runs]

    def _shown(self, queries: range, keys: range) -> Shown:
        if self._recipe is not None:
            return Shown(self._table[self._numbers[queries], self._numbers[keys]])
        if not self._causal or keys.start < queries.start:
            return Shown.ALL
        return Shown.CAUSAL if keys == queries else Shown.NOTHING


def tiled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float,
    length: int,
    pieces: int,
    axes: tuple[str, ...],
    parts: Sequence[Tensor] = (),
    recipe: Recipe | None = None,
    rank: Any = None,
    table: Tensor | None = None,
    form: Tensor | None = None,
    edges: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The result and each row's log-sum-exp. Both are zero for a row that sees no key.

    A rank that has the whole sequence also gets the results of `mask_form`, which may spare it the tiles.
    """
    if form is not None and edges is not None and q.numel():
        known = Form.of(form)
        if (packing := known.packing(edges, q, k, v)) or not known.is_masked:
            out, lse = (
                packed.forward(q, k, v, packing, scale)
                if packing
                else attention(q, k, v, None, known.is_causal, scale)
            )
            return _by_position(out), lse.contiguous()
    tiling = _Tiling(causal, length, pieces, bool(axes), parts, recipe, table)
    ring = Ring(length, pieces, is_balanced(causal, recipe), axes, rank)
    (queries,), block = as_heads(ring.to_work(as_rows(q)), q), ring.to_work(as_rows(k, v))
    wide = torch.promote_types(q.dtype, torch.float32)
    lowest = torch.finfo(wide).min  # Stands for no keys yet, and unlike -inf never gives NaN.
    out = q.new_zeros(*queries.shape[:3], v.shape[3], dtype=wide)
    lse = q.new_full((*queries.shape[:3], 1), lowest, dtype=wide)
    for step in range(ring.size):
        next_block = ring.passed_on(block, step) if step + 1 < ring.size else None
        keys, values = as_heads(block, k, v)
        for rows, columns, mask, is_causal in tiling.tiles(ring, step) if out.numel() else ():
            part, part_lse = attention(queries[rows], keys[columns], values[columns], mask, is_causal, scale)
            part_lse = part_lse.unsqueeze(-1)
            if mask is not None:
                is_blind = ~mask.any(-1, keepdim=True)
                part, part_lse = part.masked_fill(is_blind, 0), part_lse.masked_fill(is_blind, lowest)
            total = torch.logaddexp(lse[rows], part_lse)
            out[rows].mul_((lse[rows] - total).exp()).addcmul_(part, (part_lse - total).exp())
            lse[rows] = total
        block = next_block() if next_block else block
    out, lse = (
        as_heads(ring.to_home(as_rows(x)), x)[0] for x in (out.to(q.dtype), lse.masked_fill(lse == lowest, 0))
    )
    return _by_position(out), lse.squeeze(-1).contiguous()


def _by_position(x: Tensor) -> Tensor:
    """As the fused kernels lay out their results, so that joining the heads copies nothing."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def tiled_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
    length: int,
    pieces: int,
    axes: tuple[str, ...],
    parts: Sequence[Tensor] = (),
    recipe: Recipe | None = None,
    rank: Any = None,
    table: Tensor | None = None,
    form: Tensor | None = None,
    edges: Tensor | None = None,
) -> list[Tensor]:
    """The gradient of each block of keys and values follows it round the ring, and then home."""
    if form is not None and edges is not None and q.numel():
        known = Form.of(form)
        if (packing := known.packing(edges, q, k, v)) or not known.is_masked:
            terms = (
                packed.backward(grad, q, k, v, out, lse, packing, scale)
                if packing
                else attention_backward(grad, q, k, v, None, out, lse, known.is_causal, scale, False)
            )
            return list(map(_by_position, terms))
    tiling = _Tiling(causal, length, pieces, bool(axes), parts, recipe, table)
    ring = Ring(length, pieces, is_balanced(causal, recipe), axes, rank)
    grad, queries, out = as_heads(ring.to_work(as_rows(grad, q, out)), grad, q, out)
    lse = lse.unsqueeze(-1)
    lse, block = as_heads(ring.to_work(as_rows(lse)), lse)[0].squeeze(-1), ring.to_work(as_rows(k, v))
    q_grad, earlier = torch.zeros_like(queries, dtype=lse.dtype), None
    for step in range(ring.size):
        next_block = ring.passed_on(block, step) if step + 1 < ring.size else None
        block_grad = torch.zeros_like(block, dtype=lse.dtype)
        (keys, values), (k_grad, v_grad) = as_heads(block, k, v), as_heads(block_grad, k, v)
        for rows, columns, mask, is_causal in tiling.tiles(ring, step) if out.numel() else ():
            operands = grad[rows], queries[rows], keys[columns], values[columns], mask, out[rows], lse[rows]
            terms = attention_backward_in_part(*operands, is_causal, scale)
            for total, term in zip((q_grad[rows], k_grad[columns], v_grad[columns]), terms):
                total.add_(term)
        earlier = ring.passed_on(block_grad.add_(earlier()) if earlier else block_grad, step)
        block = next_block() if next_block else block
    assert earlier
    del grad, queries, out, block, keys, values
    grads = as_heads(ring.to_home(as_rows(q_grad.to(q.dtype))), q)
    grads += as_heads(ring.to_home(earlier().to(k.dtype)), k, v)
    return list(map(_by_position, grads))


TILED = (tiled_attention, tiled_attention_backward)
