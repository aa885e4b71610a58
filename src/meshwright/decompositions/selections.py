"""Decompositions of boolean-mask indexing, `unique`, `bincount` and `embedding_bag` into ops of known shapes.

Where a result's size depends on data, `count` reads that size, and the ops that follow take it as an
argument.
"""

import math
from typing import Any

import torch
from torch import Tensor

from meshwright.decompositions.graph import ReadsValues
from meshwright.torch_internals import DynamicOutputShapeException

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)


def count(x: Tensor, op: Any) -> Any:
    """Returns the sum of `x` as a size, for the result of `op`.

    Raises `DynamicOutputShapeException` if capture cannot know it.
    """
    try:
        return x.sum().item()
    except ReadsValues:
        raise DynamicOutputShapeException(op) from None


def _selection_index(mask: Tensor) -> Tensor:
    """Returns, for each true element of `mask`, its index in `x[mask]`. The other entries have no meaning.

    It counts within each row first, so that ranks that shard the rows exchange only the rows' totals.
    """
    within = (mask.flatten(1) if mask.ndim > 1 else mask).cumsum(-1)
    if mask.ndim > 1:
        within = within + (within[:, -1].cumsum(0) - within[:, -1]).unsqueeze(-1)
    return (within - 1).clamp(min=0).reshape(mask.shape)


def _unsqueezed_like(mask: Tensor, like: Tensor) -> Tensor:
    """Appends dims of size 1 to `mask`, so that it broadcasts against `like` from the left."""
    return mask.reshape(*mask.shape, *[1] * (like.ndim - mask.ndim))


def _compacted(x: Tensor, mask: Tensor, rows: Any) -> Tensor:
    """Returns `x[mask]`, with so many `rows`. It is computed as a sum into zeros, so `x` may stay sharded."""
    zeros = x.new_zeros(rows, *x.shape[mask.ndim :])
    if rows == 0 or x.numel() == 0:
        return zeros
    return aten.index_put(zeros, [_selection_index(mask)], x.masked_fill(~_unsqueezed_like(mask, x), 0), True)


def nonzero(x: Tensor) -> Tensor:
    mask = x != 0
    rows = count(mask, aten.nonzero.default)
    places = torch.meshgrid(*(torch.arange(n, device=x.device) for n in x.shape or (1,)), indexing="ij")
    return _compacted(torch.stack(places, -1), torch.atleast_1d(mask), rows)[:, : x.ndim]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def positions(indices: Any) -> list[Any]:
    """Returns `indices`, with each boolean mask replaced by the integer indices of its true elements."""
    return [part for i in indices for part in (nonzero(i).unbind(1) if _is_mask(i) else [i])]


def _is_one_mask(x: Tensor, indices: Any) -> bool:
    """Whether `indices` is one mask over the leading dims of `x`. Comparing symbolic sizes adds a guard."""
    return len(indices) == 1 and indices[0].ndim > 0 and indices[0].shape == x.shape[: indices[0].ndim]


def index(x: Tensor, indices: Any) -> Any:
    """Computes `x[indices]` if some index is a mask, and otherwise returns `NotImplemented`."""
    if not any(map(_is_mask, indices)):
        return NotImplemented
    if not _is_one_mask(x, indices):
        return aten.index(x, positions(indices))
    mask = indices[0].bool()
    return _compacted(x, mask, count(mask, aten.index.Tensor))


def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.atleast_1d(torch.broadcast_tensors(x, mask))
    return _compacted(x, mask, count(mask, aten.masked_select.default))


def index_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Any:
    """Computes `index_put` if some index is a mask, and otherwise returns `NotImplemented`."""
    if not any(map(_is_mask, indices)):
        return NotImplemented
    if not _is_one_mask(x, indices):
        return aten.index_put(x, positions(indices), values, accumulate)
    return put_under_mask(x, indices[0].bool(), values, accumulate)


def put_under_mask(x: Tensor, mask: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    """Returns what `x` would be after `x[mask] = values`. It uses `where`, so it needs no count."""
    rest = x.ndim - mask.ndim
    while values.ndim > rest and values.shape[0] == 1:
        values = values[0]
    if values.ndim > rest:
        values = values[_selection_index(mask)] if values.shape[0] else values.sum(0)
    return torch.where(_unsqueezed_like(mask, x), (x + values if accumulate else values).to(x.dtype), x)


def _row_mask(mask: Tensor, shape: Any, size: Any) -> tuple[Tensor, Any]:
    """Returns a mask with the shape of what each of its elements selects, out of a source of `size` elements.

    A mask that is broadcast over the last dim selects full rows, as that of an image's tokens does. It is
    returned without that dim. Any other mask selects scalars.
    """
    mask = mask.expand(shape)
    if mask.ndim > 1 and mask.stride(-1) == 0 and shape[-1] and size % shape[-1] == 0:
        return mask[..., 0], shape[-1:]
    return mask, ()


def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x = x.expand(torch.broadcast_shapes(x.shape, mask.shape))
    if source.numel() == 0 or x.numel() == 0:
        return x.clone()
    mask, row = _row_mask(mask, x.shape, source.numel())
    picked = source.reshape(-1, *row)[_selection_index(mask)]
    return torch.where(_unsqueezed_like(mask, x), picked, x)


def masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: Any) -> Tensor:
    size = math.prod(sizes)
    if size == 0:
        return grad.new_zeros(sizes)
    mask, row = _row_mask(mask, grad.shape, size)
    return _compacted(grad, mask, size // math.prod(row)).reshape(sizes)


def unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    if (dim is not None and x.ndim != 1) or x.numel() == 0:
        return NotImplemented
    flat = x.reshape(-1)
    starts = (flat != flat.roll(1)) | (torch.arange(flat.shape[0], device=x.device) == 0)
    rows, runs = count(starts, aten.unique_consecutive.default), starts.cumsum(0) - 1
    inverse = runs.reshape(x.shape) if return_inverse else runs.new_empty(0)
    counts = _sum_into_bins(runs, torch.ones_like(runs), rows) if return_counts else runs.new_empty(0)
    return _compacted(flat, starts, rows), inverse, counts


def unique(x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    if x.numel() == 0 or x.dtype == torch.bool:
        return NotImplemented
    values, inverse, counts = unique_consecutive(x.reshape(-1).sort().values, False, return_counts)
    return values, torch.searchsorted(values, x) if return_inverse else inverse, counts


def _sum_into_bins(bins: Tensor, terms: Tensor, length: Any) -> Tensor:
    return aten.index_put(terms.new_zeros(length), [bins.long()], terms, True)


def bincount(x: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    try:
        length = minlength if x.numel() == 0 or (x < minlength).all() else x.max().item() + 1
    except ReadsValues:
        if minlength == 0:
            raise DynamicOutputShapeException(aten.bincount.default) from None
        length = minlength  # Assume that it is the bound, as for experts. A larger value raises in the step.
    if weights is None:
        return _sum_into_bins(x, torch.ones_like(x, dtype=torch.int64), length)
    return _sum_into_bins(x, weights if weights.dtype == torch.float32 else weights.double(), length)


def embedding_bag(
    weight: Tensor,
    indices: Any,
    offsets: Any,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Any,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> Any:
    """Records an embedding and then a reduction, so that the table may be sharded by rows or by features."""
    if scale_grad_by_freq or indices.ndim != 1 or not indices.numel() or not offsets.numel():
        return NotImplemented
    length = None if include_last_offset else _common_length(offsets, indices.shape[0])
    ids = indices if length is None else indices.reshape(-1, length)
    rows = torch.embedding(weight, ids.long(), sparse=sparse)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(*ids.shape, 1)
    counted = None if padding_idx is None else ids != padding_idx % weight.shape[0]
    if length is not None:
        result = _reduce_even_bags(rows, counted, mode)
    else:
        result = _reduce_ragged_bags(rows, counted, mode, offsets, include_last_offset)
    return result, offsets, offsets, offsets  # Only PyTorch's own backward would read the last three.


def _common_length(offsets: Any, total: Any) -> Any:
    """Returns the length of every bag if the offsets are an `arange`, and otherwise None.

    That is how PyTorch passes a 2-D tensor of ids.
    """
    recorder = getattr(offsets, "recorder", None)
    steps = recorder and recorder.graph.made_by(recorder.value_of(offsets), aten.arange.start_step)
    if not steps or steps["start"] != 0:
        return None
    length = offsets.recorder.traced_size(steps["step"])
    return length if offsets.shape[0] * length == total else None


def _reduce_even_bags(rows: Tensor, counted: Tensor | None, mode: int) -> Tensor:
    """Reduces `[bags, length, features]` over each bag. `counted` is false for padding."""
    if counted is None:
        return rows.sum(1) if mode == _SUM else rows.mean(1) if mode == _MEAN else rows.max(1).values
    skipped, counts = ~counted.unsqueeze(-1), counted.sum(1, keepdim=True)
    if mode == _MAX:
        return rows.masked_fill(skipped, -math.inf).max(1).values.masked_fill(counts == 0, 0)
    total = rows.masked_fill(skipped, 0).sum(1)
    return total if mode == _SUM else total / counts.clamp(min=1)


def _reduce_ragged_bags(rows: Tensor, counted: Any, mode: int, offsets: Tensor, has_end: bool) -> Tensor:
    """Reduces `[ids, features]` over the bags that start at `offsets`. `counted` is false for padding."""
    places = torch.arange(rows.shape[0], device=rows.device)
    bags = offsets.shape[0] - 1 if has_end else offsets.shape[0]
    bag = torch.searchsorted(offsets[:bags].long(), places, right=True) - 1
    counted = torch.ones_like(places, dtype=torch.bool) if counted is None else counted
    counts = bag.new_zeros(bags).index_add(0, bag, counted.long()).unsqueeze(-1)
    skipped, zeros = ~counted.unsqueeze(-1), rows.new_zeros(bags, rows.shape[1])
    if mode != _MAX:
        total = zeros.index_add(0, bag, rows.masked_fill(skipped, 0))
        return total if mode == _SUM else total / counts.clamp(min=1)
    # As in PyTorch's kernel, the first of equal rows gets all the gradient.
    owner, scores = bag.unsqueeze(-1).expand(rows.shape), rows.detach().masked_fill(skipped, -math.inf)
    best = zeros.scatter_reduce(0, owner, scores, "amax", include_self=False)
    candidates = torch.where(scores == best[bag], places.unsqueeze(-1), rows.shape[0] - 1)
    first = zeros.long().scatter_reduce(0, owner, candidates, "amin", include_self=False)
    return rows.gather(0, first).masked_fill(counts == 0, 0)
