"""The op target for a chunked loss: the output projection and the loss, run on a few rows at a time."""

from dataclasses import dataclass
from typing import NamedTuple

from meshwright.ir.program import Program
from meshwright.ir.sizes import symbol

CHUNK = symbol("n")  # The number of rows in the current chunk.

# What a port of the body holds. Each port's name is one of these.
LOGITS = "logits"  # Input: the chunk's logits, as `[CHUNK, classes]`.
ROWS = "rows"  # Input or output: a number for each row, as `[CHUNK, 1]`.
WINDOW_ROWS = "rows in the window"  # Like `ROWS`, but the full tensor has only the window's rows.
OUTSIDE_WINDOW = "outside the window"  # Input: a mask of the chunk's rows that lie outside the window.
SHARED = "shared"  # Input: a scalar, or a number for each class.
SUM = "sum"  # Output: a term of a sum over all rows.
GRADIENT = "gradient"  # Output: the gradient of the chunk's logits.


class RowWindow(NamedTuple):
    """The slice of the logits that the loss reads, such as `logits[:, :-1]` for next-token prediction."""

    dim: int
    start: int | None
    end: int | None


@dataclass(frozen=True, eq=False)
class RowLoop:
    """The target of an op that computes logits and their loss in chunks, so that the full logits never exist.

    The op's arguments are `x`, `weight`, `operands`, `shapes`, `sizes` and `rank`. For each chunk of rows it
    computes `linear(x, weight)` and runs `body`. The `operands` are the body's `ROWS`, `WINDOW_ROWS` and
    `SHARED` inputs, and `sizes` gives the values of its symbols other than `CHUNK`.

    The op returns the body's outputs except `GRADIENT`, with the local `shapes`. Then come the gradients of
    `x` and of `weight`, each if `wanted` says so.
    """

    body: Program
    window: RowWindow | None
    wanted: tuple[bool, bool]

    __name__ = "chunked_loss"
