"""Decides which GPU each rank takes, and how many ranks a machine has, from all ranks' reports."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from meshwright.errors import UsageError


@dataclass(frozen=True)
class RankReport:
    """What one rank knows of its machine and its GPUs."""

    host: str
    node: int | None = None  # The launcher's number for its machine.
    local_rank: int | None = None
    gpus: tuple[str, ...] = ()  # The UUIDs of those that it sees.
    current_gpu: int = 0


@dataclass(frozen=True)
class Placement:
    """Where the job's ranks run."""

    gpus: tuple[int, ...]  # By rank, an index among the GPUs that the rank sees. Empty for a job on CPUs.
    shares_gpus: bool
    ranks_per_machine: int
    is_regular: bool  # Whether machines really hold that many consecutive ranks each.

    @property
    def backend(self) -> str:
        """The process group's backend: NCCL if each rank has its own GPU, as NCCL demands, or else gloo."""
        return "nccl" if self.gpus and not self.shares_gpus else "gloo"


def place(reports: Sequence[RankReport], needs_own_gpus: bool = True) -> Placement:
    """Returns the placement for the ranks' reports, which are in order of rank.

    It takes the first of `_choices` that gives each rank its own GPU. Without `needs_own_gpus`, a rank leaves
    its current GPU only for that of its local rank.
    """
    machines = [(report.host, report.node) for report in reports]
    runs = [len(list(ranks)) for _, ranks in itertools.groupby(machines)]
    # Planning assumes equal machines of consecutive ranks. It is safe to plan one machine as several.
    ranks_per_machine = math.gcd(*runs)
    is_regular = ranks_per_machine * len(set(machines)) == len(reports)
    without_gpu = [rank for rank, report in enumerate(reports) if not report.gpus]
    if len(without_gpu) == len(reports):
        return Placement((), False, ranks_per_machine, is_regular)
    if without_gpu:
        first = without_gpu[0]
        raise UsageError(
            f"Rank {first}, on {reports[first].host}, has no GPU, and other ranks have. Check its "
            "CUDA_VISIBLE_DEVICES and its driver, or start no more ranks on a machine than it has GPUs."
        )
    choices = list(_choices(reports, needs_own_gpus))
    exclusive = next((gpus for gpus in choices if _are_distinct(reports, gpus)), None)
    return Placement(exclusive or choices[-1], exclusive is None, ranks_per_machine, is_regular)


def _choices(reports: Sequence[RankReport], needs_own_gpus: bool) -> Iterator[tuple[int, ...]]:
    """Yields ways to assign a GPU to each rank, from the most to the least preferred."""
    if any(report.current_gpu for report in reports):  # The script has chosen.
        yield tuple(report.current_gpu for report in reports)
    yield tuple(
        report.current_gpu if report.local_rank is None else report.local_rank % len(report.gpus)
        for report in reports
    )
    if needs_own_gpus:
        yield tuple(_in_turn(reports))


def _in_turn(reports: Sequence[RankReport]) -> Iterator[int]:
    """Yields a GPU for each rank. Ranks that see the same GPUs take them in order."""
    taken: Counter[tuple[str, tuple[str, ...]]] = Counter()
    for report in reports:
        yield taken[report.host, report.gpus] % len(report.gpus)
        taken[report.host, report.gpus] += 1


def _are_distinct(reports: Sequence[RankReport], gpus: Sequence[int]) -> bool:
    """Whether this assignment gives every rank a different physical GPU."""
    return len({(report.host, report.gpus[index]) for report, index in zip(reports, gpus)}) == len(reports)
