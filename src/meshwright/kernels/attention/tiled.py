"""Attention over a sequence that several ranks share, one tile of queries and keys at a time.

Keys and values go round the ring while each rank computes. The tiles of a query are merged by their
log-sum-exps. A tile that the mask hides is skipped, and one that it leaves whole needs no mask.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.kernels.attention.masks import QUERY, Recipe
from meshwright.kernels.attention.ring import Pieces, Ring, as_heads, as_rows, within
from meshwright.kernels.attention.sdpa import attention, attention_backward_in_part

MASK_TILE = 8192  # The most queries, and keys, for which a mask is built at once.


class _Tile(NamedTuple):
    queries: tuple[Any, ...]  # An index into this rank's queries.
    keys: tuple[Any, ...]
    mask: Tensor | None
    causal: bool


def _tiles(
    ring: Ring, step: int, causal: bool, parts: Sequence[Tensor], recipe: Recipe | None
) -> Iterator[_Tile]:
    def runs(pieces: Pieces) -> list[tuple[range, tuple[Any, ...]]]:
        longest = MASK_TILE if recipe else max(1, *map(len, pieces))
        cut = (piece[start : start + longest] for piece in pieces for start in range(0, len(piece), longest))
        return [(run, (slice(None), slice(None), within(run, pieces))) for run in cut]

    for queries, rows in runs(ring.pieces()):
        for keys, columns in runs(ring.pieces(step)):
            if recipe is None:
                if not causal or keys.start <= queries.start:
                    yield _Tile(rows, columns, None, causal and keys == queries)
                continue
            mask = recipe.tile(parts, slice(queries.start, queries.stop), slice(keys.start, keys.stop))
            shows_any, shows_all = torch.stack([mask.any(), mask.all()]).tolist()
            if shows_all or (shows_any and keys == queries and _is_causal(mask, len(keys))):
                yield _Tile(rows, columns, None, not shows_all)
            elif shows_any:
                yield _Tile(rows, columns, mask, False)


def _is_causal(mask: Tensor, length: int) -> bool:
    return bool((mask == mask.new_ones(length, length).tril_()).all())


def is_balanced(causal: bool, recipe: Recipe | None) -> bool:
    """Whether some queries may cost more than others, so that ranks trade them first."""
    return causal or (recipe is not None and recipe.varies_along(QUERY))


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
) -> tuple[Tensor, Tensor]:
    """The result and each row's log-sum-exp. Both are zero for a row that sees no key."""
    ring = Ring(length, pieces, is_balanced(causal, recipe), axes, rank)
    (queries,), block = as_heads(ring.to_work(as_rows(q)), q), ring.to_work(as_rows(k, v))
    wide = torch.promote_types(q.dtype, torch.float32)
    lowest = torch.finfo(wide).min  # Stands for no keys yet, and unlike -inf never gives NaN.
    out = q.new_zeros(*queries.shape[:3], v.shape[3], dtype=wide)
    lse = q.new_full((*queries.shape[:3], 1), lowest, dtype=wide)
    for step in range(ring.size):
        next_block = ring.passed_on(block, step) if step + 1 < ring.size else None
        keys, values = as_heads(block, k, v)
        for rows, columns, mask, is_causal in (
            _tiles(ring, step, causal, parts, recipe) if out.numel() else ()
        ):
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
) -> list[Tensor]:
    """The gradient of each block of keys and values follows it round the ring, and then home."""
    ring = Ring(length, pieces, is_balanced(causal, recipe), axes, rank)
    grad, queries, out = as_heads(ring.to_work(as_rows(grad, q, out)), grad, q, out)
    lse = lse.unsqueeze(-1)
    lse, block = as_heads(ring.to_work(as_rows(lse)), lse)[0].squeeze(-1), ring.to_work(as_rows(k, v))
    q_grad, earlier = torch.zeros_like(queries, dtype=lse.dtype), None
    for step in range(ring.size):
        next_block = ring.passed_on(block, step) if step + 1 < ring.size else None
        block_grad = torch.zeros_like(block, dtype=lse.dtype)
        (keys, values), (k_grad, v_grad) = as_heads(block, k, v), as_heads(block_grad, k, v)
        for rows, columns, mask, is_causal in (
            _tiles(ring, step, causal, parts, recipe) if out.numel() else ()
        ):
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
