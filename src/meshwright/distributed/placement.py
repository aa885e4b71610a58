"""Which GPU each rank takes and how the ranks fill machines, decided from what all of them report."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from meshwright.errors import UsageError


@dataclass(frozen=True)
class RankReport:
    """What one rank knows of its surroundings."""

    host: str
    node: int | None = None  # The launcher's number for its machine.
    local_rank: int | None = None
    gpus: tuple[str, ...] = ()  # The UUIDs of those that it sees.
    current_gpu: int = 0


@dataclass(frozen=True)
class Placement:
    gpus: tuple[int, ...]  # By rank, an index among the GPUs that the rank sees. Empty for a job on CPUs.
    shares_gpus: bool
    ranks_per_machine: int
    is_regular: bool  # Whether machines really hold that many consecutive ranks each.

    @property
    def backend(self) -> str:
        """NCCL refuses two ranks on one GPU."""
        return "nccl" if self.gpus and not self.shares_gpus else "gloo"


def place(reports: Sequence[RankReport], needs_own_gpus: bool = True) -> Placement:
    """`reports` are in order of rank. Without `needs_own_gpus`, no rank moves unless a local rank says so."""
    machines = [(report.host, report.node) for report in reports]
    runs = [len(list(ranks)) for _, ranks in itertools.groupby(machines)]
    # Planning takes equal machines of consecutive ranks. A part of a machine is safe to plan as one.
    each = math.gcd(*runs)
    is_regular = each * len(set(machines)) == len(reports)
    without = [rank for rank, report in enumerate(reports) if not report.gpus]
    if len(without) == len(reports):
        return Placement((), False, each, is_regular)
    if without:
        raise UsageError(
            f"Rank {without[0]}, on {reports[without[0]].host}, has no GPU, and other ranks have. Check its "
            "CUDA_VISIBLE_DEVICES and its driver, or start no more ranks on a machine than it has GPUs."
        )
    choices = list(_choices(reports, needs_own_gpus))
    exclusive = next((gpus for gpus in choices if _are_distinct(reports, gpus)), None)
    return Placement(exclusive or choices[-1], exclusive is None, each, is_regular)


def _choices(reports: Sequence[RankReport], needs_own_gpus: bool) -> Iterator[tuple[int, ...]]:
    """Ways to give out GPUs, from the most to the least preferred."""
    if any(report.current_gpu for report in reports):  # The script has chosen.
        yield tuple(report.current_gpu for report in reports)
    yield tuple(
        report.current_gpu if report.local_rank is None else report.local_rank % len(report.gpus)
        for report in reports
    )
    if needs_own_gpus:
        yield tuple(_in_turn(reports))


def _in_turn(reports: Sequence[RankReport]) -> Iterator[int]:
    """Ranks that see the same GPUs take them in order."""
    taken: Counter[tuple[str, tuple[str, ...]]] = Counter()
    for report in reports:
        yield taken[report.host, report.gpus] % len(report.gpus)
        taken[report.host, report.gpus] += 1


def _are_distinct(reports: Sequence[RankReport], gpus: Sequence[int]) -> bool:
    return len({(report.host, report.gpus[index]) for report, index in zip(reports, gpus)}) == len(reports)
