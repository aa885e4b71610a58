"""Ring attention: attention over a sharded sequence, one tile of queries and keys at a time.

Keys and values go round the ring while each rank computes. A query's results from different tiles are merged
by their log-sum-exps. A tile that is fully masked is skipped, and one that is fully visible needs no mask.
With no ring, the same code saves a rank that holds the full sequence from building the full mask.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.distributed.host_copies import to_host
from meshwright.kernels.attention import packed
from meshwright.kernels.attention.mask_form import MaskForm
from meshwright.kernels.attention.masks import MaskRecipe
from meshwright.kernels.attention.packed import Packing
from meshwright.kernels.attention.ring import Pieces, Ring, as_heads, as_rows, within
from meshwright.kernels.attention.sdpa import attention, attention_backward_in_part
from meshwright.kernels.attention.tiles import Shown, all_tile_runs, is_balanced, tile_forms, tile_runs


class _Tile(NamedTuple):
    """One call of an attention kernel, on some of this rank's queries and some keys."""

    queries: tuple[Any, ...]  # An index into this rank's queries.
    keys: tuple[Any, ...]  # An index into the current step's keys and values.
    mask: Tensor | None = None
    causal: bool = False
    packing: Packing | None = None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        operands = q[self.queries], k[self.keys], v[self.keys]
        if self.packing:
            return packed.forward(*operands, self.packing, scale)
        return attention(*operands, self.mask, self.causal, scale)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> tuple[Tensor, ...]:
        operands = grad[self.queries], q[self.queries], k[self.keys], v[self.keys]
        results = out[self.queries], lse[self.queries]
        if self.packing:
            return packed.backward(*operands, *results, self.packing, scale)
        return attention_backward_in_part(*operands, self.mask, *results, self.causal, scale)


class _Tiling:
    """Decides which tiles one attention call computes, and how each is masked.

    `forms` are the results of `tile_forms`. If they are not given, they are computed here, and the host waits
    for the device.
    """

    def __init__(
        self,
        qkv: tuple[Tensor, Tensor, Tensor],
        causal: bool,
        length: int,
        pieces: int,
        is_ring: bool,
        parts: Sequence[Tensor],
        recipe: MaskRecipe | None,
        forms: Sequence[Tensor],
    ) -> None:
        self._causal, self._length, self._parts, self._recipe = causal, length, parts, recipe
        self._rows, self._device = len(qkv[0]), qkv[0].device
        self.single_tile: _Tile | None = None  # Set if there is no ring, and no mask has to be built.
        if recipe is None:
            return
        table, numbers, edges = forms or tile_forms(
            to_host(parts), recipe, self._rows, length, pieces, is_ring, self._device
        )
        self._table = table.numpy()
        self._numbers = {run: i for i, run in enumerate(all_tile_runs(length, pieces, recipe, is_ring))}
        form = MaskForm.of(numbers)
        self._packing = form.packing(edges, *qkv)
        if not is_ring and qkv[0].numel() and (self._packing or not form.is_masked):
            self.single_tile = _Tile((), (), None, form.is_causal, self._packing)

    def tiles(self, ring: Ring, step: int) -> Iterator[_Tile]:
        """Yields the tiles of this rank's queries against the keys that it holds at `step`."""
        for queries, rows in self._runs(ring.pieces()):
            for keys, columns in self._runs(ring.pieces(step)):
                shown = self._shown(queries, keys)
                if shown == Shown.SOME:
                    yield from self._partly_masked(queries, keys, _Tile(rows, columns))
                elif shown != Shown.NOTHING:
                    yield _Tile(rows, columns, causal=shown == Shown.CAUSAL)

    def _partly_masked(self, queries: range, keys: range, tile: _Tile) -> Iterator[_Tile]:
        """Yields the calls that compute a partly masked tile, with no mask if the batch is a packing.

        Off the diagonal, at most one document of each sequence has both queries and keys in the tile. That
        document's part is a smaller tile, which is fully visible.
        """
        assert self._recipe is not None
        if self._packing and queries == keys:
            yield tile._replace(packing=self._packing.within(queries, self._length, self._device))
        elif self._packing and not self._packing.window:
            nearest = keys[-1] if keys.start < queries.start else keys.start
            for row in range(self._rows):
                document = self._packing.document_at(row, nearest, self._length)
                if queries.start < document.stop and document.start < queries.stop:
                    yield _Tile(
                        _narrowed(tile.queries, queries, row, document),
                        _narrowed(tile.keys, keys, row, document),
                    )
        else:
            sides = slice(queries.start, queries.stop), slice(keys.start, keys.stop)
            yield tile._replace(mask=self._recipe.tile(self._parts, *sides))

    def _runs(self, pieces: Pieces) -> list[tuple[range, tuple[Any, ...]]]:
        """Returns each side of a tile in `pieces`: its positions, and its index into the local tensor."""
        runs = tile_runs(pieces) if self._recipe else filter(None, pieces)
        return [(run, (slice(None), slice(None), within(run, pieces))) for run in runs]

    def _shown(self, queries: range, keys: range) -> Shown:
        if self._recipe is not None:
            return Shown(self._table[self._numbers[queries], self._numbers[keys]])
        if not self._causal or keys.start < queries.start:
            return Shown.ALL
        return Shown.CAUSAL if keys == queries else Shown.NOTHING


def _narrowed(index: tuple[Any, ...], run: range, row: int, document: range) -> tuple[Any, ...]:
    """Narrows `index`, which selects the positions `run`, to one document of the sequence `row`."""
    shift = index[2].start - run.start
    start, stop = max(run.start, document.start), min(run.stop, document.stop)
    return slice(row, row + 1), slice(None), slice(start + shift, stop + shift)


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
    recipe: MaskRecipe | None = None,
    rank: Any = None,
    forms: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    """Returns this rank's shard of the result and of `lse`. Both are zero for a query that sees no key.

    The full sequence has `length` positions, and is split into `pieces`. `axes` has the mesh axis of the
    ring, or is empty if this rank holds the full sequence.
    """
    tiling = _Tiling((q, k, v), causal, length, pieces, bool(axes), parts, recipe, forms)
    if tiling.single_tile:
        out, lse = tiling.single_tile.forward(q, k, v, scale)
        return _by_position(out), lse.contiguous()
    ring = Ring(length, pieces, is_balanced(causal, recipe), axes, rank)
    (queries,) = as_heads(ring.to_work(as_rows(q)), q)
    block = ring.to_work(as_rows(k, v))
    sum_dtype = torch.promote_types(q.dtype, torch.float32)
    lowest = torch.finfo(sum_dtype).min  # Stands for no keys yet, and unlike -inf never gives NaN.
    out = q.new_zeros(*queries.shape[:3], v.shape[3], dtype=sum_dtype)
    lse = q.new_full((*queries.shape[:3], 1), lowest, dtype=sum_dtype)
    for step in range(ring.size):
        next_block = ring.passed_on(block, step) if step + 1 < ring.size else None
        keys, values = as_heads(block, k, v)
        for tile in tiling.tiles(ring, step) if out.numel() else ():
            rows, mask = tile.queries, tile.mask
            part, part_lse = tile.forward(queries, keys, values, scale)
            part_lse = part_lse.unsqueeze(-1)
            if mask is not None:
                sees_no_key = ~mask.any(-1, keepdim=True)
                part, part_lse = part.masked_fill(sees_no_key, 0), part_lse.masked_fill(sees_no_key, lowest)
            total = torch.logaddexp(lse[rows], part_lse)
            out[rows].mul_((lse[rows] - total).exp()).addcmul_(part, (part_lse - total).exp())
            lse[rows] = total
        block = next_block() if next_block else block
    out, lse = (
        as_heads(ring.to_shard(as_rows(x)), x)[0]
        for x in (out.to(q.dtype), lse.masked_fill(lse == lowest, 0))
    )
    return _by_position(out), lse.squeeze(-1).contiguous()


def _by_position(x: Tensor) -> Tensor:
    """Returns `x` with memory order `[batch, length, heads]`, so that merging the heads copies nothing.

    The fused kernels return the same order.
    """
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
    recipe: MaskRecipe | None = None,
    rank: Any = None,
    forms: Sequence[Tensor] = (),
) -> list[Tensor]:
    """Returns this rank's shards of the gradients of `q`, `k` and `v`.

    The gradient of each block of keys and values follows that block round the ring. Each rank adds its term,
    and one more step returns the sum to the block's owner.
    """
    tiling = _Tiling((q, k, v), causal, length, pieces, bool(axes), parts, recipe, forms)
    if tiling.single_tile:
        terms = tiling.single_tile.backward(grad, q, k, v, out, lse, scale)
        return [_by_position(term.to(q.dtype)) for term in terms]
    ring = Ring(length, pieces, is_balanced(causal, recipe), axes, rank)
    grad, queries, out = as_heads(ring.to_work(as_rows(grad, q, out)), grad, q, out)
    lse = lse.unsqueeze(-1)
    lse = as_heads(ring.to_work(as_rows(lse)), lse)[0].squeeze(-1)
    block = ring.to_work(as_rows(k, v))
    q_grad, arriving_grad = torch.zeros_like(queries, dtype=lse.dtype), None
    for step in range(ring.size):
        next_block = ring.passed_on(block, step) if step + 1 < ring.size else None
        block_grad = torch.zeros_like(block, dtype=lse.dtype)
        keys, values = as_heads(block, k, v)
        k_grad, v_grad = as_heads(block_grad, k, v)
        for tile in tiling.tiles(ring, step) if out.numel() else ():
            terms = tile.backward(grad, queries, keys, values, out, lse, scale)
            for total, term in zip((q_grad[tile.queries], k_grad[tile.keys], v_grad[tile.keys]), terms):
                total.add_(term)
        if arriving_grad:
            block_grad.add_(arriving_grad())
        arriving_grad = ring.passed_on(block_grad, step)
        block = next_block() if next_block else block
    assert arriving_grad
    del grad, queries, out, block, keys, values
    grads = as_heads(ring.to_shard(as_rows(q_grad.to(q.dtype))), q)
    grads += as_heads(ring.to_shard(arriving_grad().to(k.dtype)), k, v)
    return list(map(_by_position, grads))


TILED = (tiled_attention, tiled_attention_backward)
