"""An output projection and the ops on its logits, as a loop over chunks of rows."""

from dataclasses import dataclass
from typing import NamedTuple

from meshwright.ir.program import Program
from meshwright.ir.sizes import symbol

CHUNK = symbol("n")  # The number of rows in the chunk at hand.

# What a port of the body holds. Each port's name is one of these.
LOGITS = "logits"  # Input: the chunk's logits, as `[CHUNK, classes]`.
ROWS = "rows"  # Input or output: a number for each row, as `[CHUNK, 1]`.
WINDOW_ROWS = "rows in the window"  # The same, for a tensor that outside the loop has only those rows.
OUTSIDE_WINDOW = "outside the window"  # Input: which rows those are not.
SHARED = "shared"  # Input: a scalar, or a number for each class.
SUM = "sum"  # Output: a term of a sum over all rows.
GRADIENT = "gradient"  # Output: the gradient of the chunk's logits.


class RowWindow(NamedTuple):
    """A slice of the logits' rows, as a loss for the next token takes."""

    dim: int
    start: int | None
    end: int | None


@dataclass(frozen=True, eq=False)
class RowLoop:
    """The target of an op with the arguments `x`, `weight`, `operands`, `shapes`, `sizes` and `rank`.

    For each chunk it computes `linear(x, weight)` and runs `body`, whose `ROWS`, `WINDOW_ROWS` and `SHARED`
    inputs are the `operands`. It returns the body's outputs but `GRADIENT`, in the local `shapes`, and
    then the gradients of `x` and `weight` that are `wanted`. `sizes` gives the body's other symbols.
    """

    body: Program
    window: RowWindow | None
    wanted: tuple[bool, bool]

    __name__ = "chunked_loss"
