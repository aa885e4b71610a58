"""State that the model's code changes outside tensors and outside the model, such as a global counter.

A program does not change it, so capture puts it back and reports it.
"""

from collections.abc import Sequence

from meshwright.capture.watching.locations import is_same
from meshwright.capture.watching.watch import Change
from meshwright.ir.program import Program
from meshwright.kernels.user import Opaque


def put_back(changes: Sequence[Change], keeps_stand_ins: bool) -> None:
    """Undoes a capture's changes, but for those that any first call makes once, such as loading a kernel.

    A cache of the capture's tensors is emptied, with the flags set beside it, so that the next capture fills
    it again. With `keeps_stand_ins`, such a tensor stays where the model only leaves it for others. Using it
    then raises, where an empty list would give a wrong sum.
    """
    caching = {change.line.code.co_filename for change in changes if change.holds_stand_in}
    for change in reversed(changes):
        is_kept = keeps_stand_ins and change.holds_stand_in and change.recurs and not change.is_read
        if not is_kept and (change.recurs or change.line.code.co_filename in caching):
            undo(change)


def undo(change: Change) -> None:
    """Puts the earlier value back, where that is possible."""
    if change.location.write is not None and not is_same(change.location.read(), change.before):
        change.location.write(change.before)


def frozen_by(program: Program, changes: Sequence[Change]) -> tuple[Change, ...]:
    """Returns the changes that each step would make on one device, and that the program does not make.

    A function that the program calls as one op does run on each step.
    """
    called = {
        getattr(getattr(op.target.function, method, None), "__code__", None)
        for op in program.ops
        if isinstance(op.target, Opaque)
        for method in (("backward",) if op.target.is_backward else ("forward", "setup_context"))
    }
    return tuple(change for change in changes if change.recurs and change.line.code not in called)
