"""Puts passes in an order that obeys their ordering rules, and runs them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from meshwright.errors import PassError
from meshwright.ir.program import Program
from meshwright.passes.base import Context, Kind, NotApplicable, Pass, Programs, as_pass
from meshwright.passes.checks import check_prepared, check_programs
from meshwright.passes.ordering import best_order

Watcher = Callable[[str, Programs, Programs], None]


def obstacle(earlier: Pass, later: Pass) -> str | None:
    """Returns the rule that forbids running these two passes in this order, or None."""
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
    """Orders a list of passes, and runs them. Each entry is a pass, a name, or a mapping of name and options.

    With `solve`, it runs the largest subset that has a valid order, and keeps the passes named in `required`
    before any other. Without, it runs them as listed, and raises `PassError` if that breaks a rule.

    `watch(name, before, after)` is called after each pass that runs, with the printable `Programs` around it.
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
        """Returns the passes to run after those `done`, in order, and why each other one is left out."""
        if not self.solve:
            everything = [*done, *self.passes]
            for position, later in enumerate(self.passes, len(done)):
                for reason in filter(None, (obstacle(earlier, later) for earlier in everything[:position])):
                    raise PassError(
                        f"These passes cannot run as listed: {reason}. Reorder them, or drop one."
                    )
            return list(self.passes), {}
        candidates = [later for later in self.passes if not any(obstacle(earlier, later) for earlier in done)]
        pinned = [position for position, later in enumerate(candidates) if later.name in self.required]
        positions = best_order(
            len(candidates), lambda i, j: not obstacle(candidates[i], candidates[j]), pinned
        )
        chosen = [candidates[position] for position in positions]
        dropped = list(self.passes)
        for kept in chosen:
            dropped.remove(kept)
        return chosen, {left.name: _why_left_out(left, done, chosen) for left in dropped}

    def prepare(self, captured: Program, context: Context) -> Program:
        """Returns the captured one-device program after each pass's `prepare`."""
        for chosen in self.order(context.applied)[0]:
            before, captured = captured, chosen.prepare(captured, context)
            if captured is not before:
                check_prepared(captured, chosen.name)
        return captured

    def run(self, programs: Programs, context: Context) -> Programs:
        """Returns the programs after all passes, and records in `context` which ran and which did not."""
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
            # A check takes as long as a pass, so built-in passes are not checked one by one.
            if programs is not before and not _is_built_in(chosen):
                check_programs(checked, programs, context, chosen.name)
                checked = programs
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


def _is_built_in(chosen: Pass) -> bool:
    """Whether the pass is one of this package's. The local class with which `from_fx` wraps one is not."""
    return (
        type(chosen).__module__.startswith(f"{__package__}.") and "<locals>" not in type(chosen).__qualname__
    )


def _why_left_out(left: Pass, done: Sequence[Pass], chosen: Sequence[Pass]) -> str:
    """Returns the rules that keep the pass `left` from running with those `done` and `chosen`."""
    for earlier in done:
        if reason := obstacle(earlier, left):
            return f"{reason}, and {earlier.name} has run"
    reasons = [obstacle(*pair) for other in chosen for pair in ((left, other), (other, left))]
    both_ways = next((pair for pair in zip(reasons[::2], reasons[1::2]) if all(pair)), reasons)
    return "no order suits it: " + "; ".join(dict.fromkeys(filter(None, both_ways)))
