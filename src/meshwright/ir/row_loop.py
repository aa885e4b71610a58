"""The op target for a chunked loss: output projections and their loss, run on a few rows at a time.

A *row* is one index into the leading dims of the logits, such as a token. The loop numbers all rows from 0.
"""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from meshwright.ir.program import Program
from meshwright.ir.sizes import Shape, Size, symbol

CHUNK = symbol("n")  # The number of rows in the current chunk.


class RowSlice(NamedTuple):
    """A slice of rows, such as `[:, :-1]`. `shape` is that of the row dims before it. Sizes are local."""

    shape: Shape
    dim: int
    start: Size
    length: Size
    step: int


Window = tuple[RowSlice, ...]  # Applied in order to all rows, these give the rows that a tensor has.


class PortKind(enum.StrEnum):
    """What a port of the loop's body holds. Each port is named by its kind."""

    LOGITS = "logits"  # Input: a projection's result for the chunk.
    ROWS = "rows"  # Input or output: the chunk's part of a tensor that has rows.
    OUTSIDE = "outside"  # Input: a mask of the chunk's rows that lie outside a window.
    SHARED = "shared"  # Input: a tensor that has no rows, such as a bias.
    SUM = "sum"  # Output: a term of a sum over all rows.
    X_GRADIENT = "x gradient"  # Output: the gradient of the logits from which a projection's input gets its.
    WEIGHT_GRADIENT = "weight gradient"  # Output: the same for its weight.


class PortRows(NamedTuple):
    """How the tensor of a port is divided into chunks."""

    dims: tuple[int, ...] = ()  # Those that index rows, outermost first. In the body, the last has `CHUNK`.
    window: int = 0  # An index into the op's `windows`.
    projection: int = 0  # For logits and their gradients, an index into the loop's projections.


class LoopProjection(NamedTuple):
    """One projection of a loop."""

    is_transposed: bool  # Whether it is `x @ weight`, and not `linear(x, weight)`.
    window: int
    wanted: tuple[bool, bool]  # Whether the loop computes the gradients of `x` and of `weight`.


@dataclass(frozen=True, eq=False)
class RowLoop:
    """The target of an op that computes logits and their loss in chunks, so that the full logits never exist.

    Its arguments are each projection's `xs` and `weights`, the `operands` for the body's `ROWS` and `SHARED`
    inputs, the local number of `rows`, the `windows`, the values of the body's symbols in `sizes`, and
    `rank`.

    It returns the body's `ROWS` and `SUM` outputs, with the local `shapes`. Then come the gradients that are
    wanted of each projection.

    Every op of the body runs on all rows. A tensor that lacks some is padded with zeros on its way in, and
    cut to its window on its way out.
    """

    body: Program
    projections: tuple[LoopProjection, ...]
    inputs: tuple[PortRows, ...]  # For each input of the body.
    outputs: tuple[PortRows, ...]

    __name__ = "chunked_loss"
