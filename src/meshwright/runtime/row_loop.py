"""Runs a chunked loss, a `RowLoop`, on one rank. A row is one row of the logits, such as a token's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from meshwright.distributed.rank import Rank
from meshwright.ir.row_loop import (
    CHUNK,
    GRADIENT,
    LOGITS,
    OUTSIDE_WINDOW,
    ROWS,
    SHARED,
    SUM,
    WINDOW_ROWS,
    RowLoop,
    RowWindow,
)
from meshwright.kernels.loss import Projection
from meshwright.runtime.compiled import GeneratedFunctions


def run_row_loop(
    loop: RowLoop,
    body: GeneratedFunctions,
    x: Tensor,
    weight: Tensor,
    operands: Sequence[Tensor],
    shapes: Sequence[Sequence[int]],
    sizes: Sequence[int],
    rank: Rank,
) -> list[Tensor]:
    """Computes `linear(x, weight)` one chunk of rows at a time, and runs `body` on each chunk's logits.

    Returns the body's outputs, concatenated or summed over the chunks, and then the gradients of `x` and
    `weight` that the loop wants. The body may hold collectives: ranks that split the classes have the same
    rows, so they run the same number of chunks.
    """
    projection, rows = Projection(x, weight, None, loop.wanted), _Rows(x, loop.window)
    given = iter(operands)
    inputs = [
        (rows.outside() if port.name == OUTSIDE_WINDOW else rows.flat(next(given), port.name), port.name)
        for port in loop.body.inputs
        if port.name != LOGITS
    ]
    ports = [port for port in loop.body.outputs if port.name != GRADIENT]
    results = [
        x.new_zeros(math.prod(shape), dtype=port.value.dtype)
        if port.name == SUM
        else x.new_empty(rows.count, 1, dtype=port.value.dtype)
        for port, shape in zip(ports, shapes)
    ]
    bound = dict(zip((symbol for symbol in loop.body.sizes if symbol != CHUNK), sizes))
    for chunk in projection.chunks:
        tensors = [projection.logits(chunk)[:, : projection.classes]]
        tensors += [tensor if kind == SHARED else tensor[chunk] for tensor, kind in inputs]
        pieces = body.call("run", rank, bound | {CHUNK: len(tensors[0])}, 0, tensors)
        if any(loop.wanted):
            projection.backward(chunk, pieces.pop())
        for port, result, piece in zip(ports, results, pieces):
            if port.name == SUM:
                result += piece.reshape(-1)
            else:
                result[chunk] = piece
    shaped = [rows.shaped(result, port.name, shape) for port, result, shape in zip(ports, results, shapes)]
    return shaped + [gradient for gradient in projection.gradients() if gradient is not None]


class _Rows:
    """Converts tensors that have one number per row between their own shapes and a `[rows, 1]` column.

    A tensor that covers only the loop's window, such as all tokens but the last, is padded with zeros.
    """

    def __init__(self, x: Tensor, window: RowWindow | None) -> None:
        self._x, self._shape, self.count = x, x.shape[:-1], math.prod(x.shape[:-1])
        self._window = (*[slice(None)] * window.dim, slice(window.start, window.end)) if window else ()

    def flat(self, tensor: Tensor, kind: str) -> Tensor:
        """Returns an operand as the body takes it: a column, or at most one dim if all rows share it."""
        if kind != WINDOW_ROWS:
            return tensor.reshape(self.count, 1) if kind == ROWS else tensor.reshape(tensor.shape[-1:])
        padded = tensor.new_zeros(self._shape)
        padded[self._window] = tensor.reshape(padded[self._window].shape)
        return padded.view(self.count, 1)

    def outside(self) -> Tensor:
        """Returns a column that is true for the rows outside the window."""
        mask = self._x.new_ones(self._shape, dtype=torch.bool)
        mask[self._window].fill_(False)
        return mask.view(self.count, 1)

    def shaped(self, column: Tensor, kind: str, shape: Sequence[int]) -> Tensor:
        """Returns a result of the loop in its own shape, without the padding."""
        return (column.view(self._shape)[self._window] if kind == WINDOW_ROWS else column).reshape(shape)
