"""Puts a set of passes in an order that obeys their rules, and runs them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from meshwright.errors import PassError
from meshwright.ir.program import Program
from meshwright.passes.base import Context, Kind, NotApplicable, Pass, Programs, as_pass
from meshwright.passes.checks import check_prepared, check_programs
from meshwright.passes.ordering import best_order

Watcher = Callable[[str, Programs, Programs], None]


def obstacle(earlier: Pass, later: Pass) -> str | None:
    """The rule that forbids this order of two passes, if any."""
    first, second = earlier.name, later.name
    if first == second:
        return f"{first} would run twice"
    if first in later.conflicts or second in earlier.conflicts:
        return f"{first} conflicts with {second}"
    if earlier.kind == Kind.FUSION and (
        later.kind != Kind.FUSION or later.fusion_order < earlier.fusion_order
    ):
        return f"the fusion {first} must come after {second}"
    if (
        first in later.runs_before
        or (earlier.may_precede is not None and second not in earlier.may_precede)
        or (later.may_follow is not None and first not in later.may_follow)
    ):
        return f"{first} may not come before {second}"
    return None


class PassManager:
    """With `solve`, runs the largest subset that can be ordered. Without, the given order, or raises.

    The subset keeps the passes named in `required` before any other.
    `watch(name, before, after)` sees the programs around each pass, and they print well.
    """

    def __init__(
        self,
        passes: Iterable[Any],
        *,
        solve: bool = True,
        watch: Watcher | None = None,
        required: Collection[str] = (),
    ) -> None:
        self.passes = tuple(map(as_pass, passes))
        self.solve, self.watch, self.required = solve, watch, required

    def order(self, done: Sequence[Pass] = ()) -> tuple[list[Pass], dict[str, str]]:
        """The passes to run after those `done`, and why each of the others is left out."""
        if not self.solve:
            everything = [*done, *self.passes]
            for position, later in enumerate(self.passes, len(done)):
                for reason in filter(None, (obstacle(earlier, later) for earlier in everything[:position])):
                    raise PassError(
                        f"These passes cannot run as listed: {reason}. Reorder them, or drop one."
                    )
            return list(self.passes), {}
        open_ = [later for later in self.passes if not any(obstacle(earlier, later) for earlier in done)]
        pinned = [position for position, later in enumerate(open_) if later.name in self.required]
        positions = best_order(len(open_), lambda i, j: not obstacle(open_[i], open_[j]), pinned)
        chosen = [open_[position] for position in positions]
        dropped = list(self.passes)
        for kept in chosen:
            dropped.remove(kept)
        return chosen, {left.name: _why_left_out(left, done, chosen) for left in dropped}

    def prepare(self, captured: Program, context: Context) -> Program:
        for chosen in self.order(context.applied)[0]:
            before, captured = captured, chosen.prepare(captured, context)
            if captured is not before:
                check_prepared(captured, chosen.name)
        return captured

    def run(self, programs: Programs, context: Context) -> Programs:
        order, left_out = self.order(context.applied)
        context.skipped.update(left_out)
        context.chosen, checked = order, programs
        for chosen in order:
            if (reason := chosen.why_not(programs, context)) is not None:
                context.skipped[chosen.name] = reason
                continue
            try:
                before, programs = programs, chosen.run(programs, context)
            except NotApplicable as why:
                context.skipped[chosen.name] = str(why)
                continue
            # Checking costs as much as a pass does, so ours are checked together.
            if programs is not before and not _is_ours(chosen):
                check_programs(checked, checked := programs, context, chosen.name)
            context.applied.append(chosen)
            if self.watch is not None:
                self.watch(chosen.name, before, programs)
        if programs is not checked:
            check_programs(checked, programs, context, context.applied[-1].name)
        return programs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PassManager) and self.passes == other.passes

    def __repr__(self) -> str:
        return f"PassManager({[chosen.name for chosen in self.passes]})"


def _is_ours(chosen: Pass) -> bool:
    return (
        type(chosen).__module__.startswith(f"{__package__}.") and "<locals>" not in type(chosen).__qualname__
    )


def _why_left_out(left: Pass, done: Sequence[Pass], chosen: Sequence[Pass]) -> str:
    for earlier in done:
        if reason := obstacle(earlier, left):
            return f"{reason}, and {earlier.name} has run"
    reasons = [obstacle(*pair) for other in chosen for pair in ((left, other), (other, left))]
    both_ways = next((pair for pair in zip(reasons[::2], reasons[1::2]) if all(pair)), reasons)
    return "no order suits it: " + "; ".join(dict.fromkeys(filter(None, both_ways)))
