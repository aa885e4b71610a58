"""Decides which calls of a parallel model run eagerly, and tells the user once."""

import enum
import warnings
from collections.abc import Hashable

from meshwright.compiler.eager_fallback import ASKED_FOR
from meshwright.errors import EagerWarning
from meshwright.plans.record import PlanRecord

_COST = (
    "It is still split, and gives the same results. Where the cause lies within a module, the rest is "
    "compiled from the second call on. What runs op by op is not fused, and each op costs some tens of "
    "microseconds of Python. There are no microbatches, and pipeline stages take turns."
)


class Way(enum.Enum):
    """How the calls of one kind run."""

    CAPTURED = "by a compiled step, which may call some modules eagerly"
    EXAMPLE = "eagerly this once, to see what each module takes and returns"
    ONCE = "eagerly this once, since a single call is not worth a capture"
    EAGER = "eagerly"


class Fallback:
    """Remembers how each kind of call runs."""

    def __init__(self, plan: PlanRecord) -> None:
        self.is_allowed = plan.options.eager is not False
        # A module's eager collectives need all ranks at once, which a pipeline's stages are not.
        self._may_capture_part = (
            plan.options.eager == "auto" and plan.mesh.pp_size == 1 and plan.options.microbatches == 1
        )
        self.is_captured, self._has_warned = plan.eager is None, plan.eager is not None
        self._first_way = Way.CAPTURED if plan.eager is None else self._after_failure()
        self._ways: dict[Hashable, Way] = {}
        self._has_example: set[Hashable] = set()

    @property
    def is_always(self) -> bool:
        """Whether every call runs eagerly."""
        return self._first_way is Way.EAGER

    def way(self, kind: Hashable) -> Way:
        return self._ways.get(kind, self._first_way)

    def way_after_failure(self, kind: Hashable) -> Way:
        """Returns how to run a call whose capture has just failed."""
        return Way.EAGER if kind in self._has_example else self._after_failure()

    def _after_failure(self) -> Way:
        return Way.EXAMPLE if self._may_capture_part else Way.EAGER

    def has_example(self, kind: Hashable) -> None:
        """Makes the next call of this kind try capture again."""
        self._has_example.add(kind)
        self._ways[kind] = Way.CAPTURED

    def run_eagerly(self, kind: Hashable, reason: str | None = None) -> None:
        """Makes later calls of this kind run eagerly."""
        self.warn(reason)
        self._ways[kind] = Way.EAGER

    def warn(self, reason: str | None) -> None:
        if reason is not None and not self._has_warned:
            self._has_warned = True
            warn_of_fallback("This kind of call", reason)


class SubmoduleFallback(Fallback):
    """For direct calls of a submodule, which are captured from the second of a kind on, and never warn."""

    def __init__(self, plan: PlanRecord) -> None:
        super().__init__(plan)
        self.is_allowed, self._has_warned, self._may_capture_part = True, True, False
        self._seen: set[Hashable] = set()

    def way(self, kind: Hashable) -> Way:
        if kind in self._seen:
            return super().way(kind)
        self._seen.add(kind)
        return Way.ONCE


def warn_of_fallback(subject: str, reason: str) -> None:
    """Warns that something runs eagerly, unless that was asked for."""
    if reason != ASKED_FOR:
        warnings.warn(
            f"{subject} cannot be captured, so it runs op by op. {_COST} Pass eager=True to run all of it "
            f"so, with no warning, or eager=False to make this an error.\n{reason}",
            EagerWarning,
            stacklevel=1,
        )
