"""Decides which calls of a parallel model run eagerly, and tells the user once."""

import warnings
from collections.abc import Hashable

from meshwright.compiler.eager_fallback import ASKED_FOR
from meshwright.errors import EagerWarning
from meshwright.plans.record import PlanRecord

COST = (
    "It is still split, and gives the same results. But nothing is fused, there are no microbatches, "
    "pipeline stages take turns, and each op costs some tens of microseconds of Python."
)


class Fallback:
    """Remembers the kinds of call that could not be captured."""

    def __init__(self, plan: PlanRecord) -> None:
        self.is_allowed = plan.options.eager is not False
        self.is_always = plan.eager is not None
        self._kinds: set[Hashable] = set()

    def applies_to(self, kind: Hashable) -> bool:
        return self.is_always or kind in self._kinds

    def add(self, kind: Hashable, reason: str) -> None:
        """Makes later calls of this kind run eagerly."""
        if not self._kinds:
            warn_of_fallback("This kind of call", reason)
        self._kinds.add(kind)


def warn_of_fallback(subject: str, reason: str | None) -> None:
    """Warns that something runs eagerly, unless that was asked for."""
    if reason not in (None, ASKED_FOR):
        warnings.warn(
            f"{subject} cannot be captured, so it runs op by op. {COST} Pass eager=True to accept that, or "
            f"eager=False to make it an error.\n{reason}",
            EagerWarning,
            stacklevel=1,
        )
