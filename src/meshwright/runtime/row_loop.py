"""Runs a chunked loss, a `RowLoop`, on one rank."""

from collections.abc import Sequence

import torch
from torch import Tensor

from meshwright.distributed.rank import Rank
from meshwright.ir.row_loop import CHUNK, PortKind, PortRows, RowLoop, RowSlice
from meshwright.kernels import loss
from meshwright.runtime.compiled import GeneratedFunctions


def run_row_loop(
    loop: RowLoop,
    body: GeneratedFunctions,
    xs: Sequence[Tensor],
    weights: Sequence[Tensor],
    operands: Sequence[Tensor],
    rows: int,
    windows: Sequence[Sequence[Sequence[int]]],
    shapes: Sequence[Sequence[int]],
    sizes: Sequence[int],
    rank: Rank,
) -> list[Tensor]:
    """Computes the projections one chunk of rows at a time, and runs `body` on each chunk's logits.

    The body may hold collectives: ranks that split the classes have the same rows, so they run the same
    number of chunks.
    """
    held = [_Window(rows, [RowSlice(*each) for each in window], rank.device) for window in windows]  # type: ignore[arg-type]
    projections = [
        loss.Projection(held[window].padded(x.flatten(0, -2)), w.T if is_transposed else w, None, wanted)
        for x, w, (is_transposed, window, wanted) in zip(xs, weights, loop.projections)
    ]
    inputs = _inputs(loop, operands, held)
    outputs = [(port.name, place) for port, place in zip(loop.body.outputs, loop.outputs)]
    results = [
        _empty_result(port.name, port.value.dtype, place, shape, rows, rank.device)
        for port, place, shape in zip(loop.body.outputs, loop.outputs, shapes)
    ]
    bound = dict(zip((symbol for symbol in loop.body.sizes if symbol != CHUNK), sizes))
    step = loss.loss_chunk_rows(max(x.shape[-1] for x in xs), len(xs))
    for start in range(0, rows, step):
        chunk = slice(start, min(start + step, rows))
        tensors = [
            _for_chunk(port.name, place, given, projections, chunk, port.value.ndim)
            for port, place, given in zip(loop.body.inputs, loop.inputs, inputs)
        ]
        pieces = body.call("run", rank, bound | {CHUNK: chunk.stop - start}, 0, tensors)
        _store(pieces, outputs, results, projections, chunk)
        del pieces
    finished = [
        _with_row_dims(held[place.window].cut(result), place.dims, shape) if kind == PortKind.ROWS else result
        for (kind, place), result, shape in zip(outputs, results, shapes)
    ]
    for x, projection, (is_transposed, window, _) in zip(xs, projections, loop.projections):
        x_grad, weight_grad = projection.gradients()
        if x_grad is not None:
            finished.append(held[window].cut(x_grad).view(x.shape))
        if weight_grad is not None:
            finished.append(weight_grad.T.contiguous() if is_transposed else weight_grad)
    return finished


class _Window:
    """Converts between a tensor that has all rows in its first dim, and one that has only some."""

    def __init__(self, rows: int, slices: Sequence[RowSlice], device: torch.device) -> None:
        self._rows, self._slices, self._device = rows, slices, device

    def _view(self, full: Tensor) -> Tensor | None:
        """Returns the window's rows as a view, or None if they cannot be one."""
        rest = full.shape[1:]
        for position, each in enumerate(self._slices):
            if position and full.shape[: -len(rest) or None] != tuple(each.shape):
                return None
            full = _sliced(full if position else full.view(*each.shape, *rest), each)
        return full

    def _index(self) -> Tensor:
        index = torch.arange(self._rows, device=self._device)
        for each in self._slices:
            index = _sliced(index.reshape(each.shape), each)
        return index.flatten()

    def padded(self, part: Tensor) -> Tensor:
        """Returns the tensor with zeros for the rows outside the window."""
        if not self._slices:
            return part
        full = part.new_zeros(self._rows, *part.shape[1:])
        if (view := self._view(full)) is None:
            return full.index_copy_(0, self._index(), part)
        view.copy_(part.view(view.shape))
        return full

    def cut(self, full: Tensor) -> Tensor:
        """Returns the rows inside the window, which may keep several dims."""
        view = self._view(full)
        return full[self._index()] if view is None else view.contiguous()

    def outside(self) -> Tensor:
        """Returns a vector that is true for the rows outside the window."""
        mask = torch.ones(self._rows, dtype=torch.bool, device=self._device)
        if (view := self._view(mask)) is None:
            return mask.index_fill_(0, self._index(), False)
        view.fill_(False)
        return mask


def _sliced(x: Tensor, part: RowSlice) -> Tensor:
    return x[(*[slice(None)] * part.dim, slice(part.start, None, part.step))].narrow(part.dim, 0, part.length)


def _inputs(loop: RowLoop, operands: Sequence[Tensor], windows: Sequence[_Window]) -> list[Tensor | None]:
    """Returns the tensor for each input of the body but the logits. One that has rows has all, in dim 0."""
    given, inputs = iter(operands), list[Tensor | None]()
    for port, place in zip(loop.body.inputs, loop.inputs):
        if port.name == PortKind.ROWS:
            inputs.append(windows[place.window].padded(_rows_first(next(given), place.dims)))
        elif port.name == PortKind.OUTSIDE:
            inputs.append(
                windows[place.window].outside().view(-1, *[1] * (port.value.ndim - len(place.dims)))
            )
        else:
            inputs.append(next(given) if port.name == PortKind.SHARED else None)
    return inputs


def _rows_first(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Returns the tensor with its row dims merged into a new first dim."""
    return x.movedim(dims, tuple(range(len(dims)))).flatten(0, len(dims) - 1)


def _with_row_dims(x: Tensor, dims: tuple[int, ...], shape: Sequence[int]) -> Tensor:
    """Undoes `_rows_first`, for a tensor that is to have this shape."""
    others = [size for dim, size in enumerate(shape) if dim not in dims]
    return x.view(*(shape[dim] for dim in dims), *others).movedim(tuple(range(len(dims))), dims).contiguous()


def _empty_result(
    kind: str, dtype: torch.dtype, place: PortRows, shape: Sequence[int], rows: int, device: torch.device
) -> Tensor:
    if kind == PortKind.SUM:
        return torch.zeros(shape, dtype=dtype, device=device)
    others = [size for dim, size in enumerate(shape) if dim not in place.dims]
    return torch.empty(rows, *others, dtype=dtype, device=device)


def _for_chunk(
    kind: str,
    place: PortRows,
    given: Tensor | None,
    projections: Sequence[loss.Projection],
    chunk: slice,
    ndim: int,
) -> Tensor:
    """Returns one input of the body, which has `ndim` dims."""
    if given is None:
        projection = projections[place.projection]
        logits = projection.logits(chunk)[:, : projection.classes]
        part = logits.view(len(logits), *[1] * (ndim - len(place.dims) - 1), projection.classes)
    elif kind == PortKind.SHARED:
        return given
    else:
        part = given[chunk]
    count = len(place.dims)
    return part[(None,) * (count - 1)].movedim(tuple(range(count)), place.dims)


def _store(
    pieces: Sequence[Tensor],
    outputs: Sequence[tuple[str, PortRows]],
    results: Sequence[Tensor],
    projections: Sequence[loss.Projection],
    chunk: slice,
) -> None:
    """Adds one chunk's outputs to the results and to the projections' gradients."""
    for position, (piece, (kind, place)) in enumerate(zip(pieces, outputs)):
        if kind == PortKind.SUM:
            results[position].add_(piece.view(results[position].shape))
        elif kind == PortKind.ROWS:
            results[position][chunk] = _rows_first(piece, place.dims)
        elif kind == PortKind.X_GRADIENT:
            projections[place.projection].add_x_gradient(chunk, piece.flatten(0, -2))
        else:
            projections[place.projection].add_weight_gradient(chunk, piece.flatten(0, -2))
