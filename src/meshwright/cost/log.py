"""The op-by-op record of a priced task, from which a plan's timeline is drawn."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from meshwright.cost.memory import MemoryTracker
from meshwright.cost.pricing import Price
from meshwright.ir.program import Op


@dataclass(frozen=True, eq=False)
class CostLog:
    """A task's ops, their prices, and the memory held at each. Planning keeps none: only a report does."""

    ops: Sequence[Op]
    prices: Sequence[Price]
    tracker: MemoryTracker
    arrived: Counter[str]  # Bytes that come from outside before the first op, by kind.
    held: list[list[int]] = field(default_factory=list)  # The log of `MemoryTracker.follow`.
