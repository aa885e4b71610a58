"""What pricing a run of ops finds, op by op. Only a report asks for it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from meshwright.cost.memory import MemoryTracker
from meshwright.cost.pricing import Price
from meshwright.ir.program import Op


@dataclass(frozen=True, eq=False)
class CostLog:
    ops: Sequence[Op]
    prices: Sequence[Price]
    tracker: MemoryTracker
    arrived: Counter[str]  # Bytes that come from outside before the first op, by kind.
    held: list[list[int]] = field(default_factory=list)  # The log of `MemoryTracker.follow`.
