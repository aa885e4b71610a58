"""Errors of predictions from a calibrated cluster, against real steps on two gloo ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from benchmarks.modes import LAYOUTS, ours
from benchmarks.ratios import MIB
from benchmarks.tables import by_cause, markdown
from benchmarks.timing import Effort, Trainer, check_losses, medians, on_gloo_ranks
from benchmarks.workload import STEP_SHAPES, TINY, Shape
from meshwright.cluster import Cluster
from meshwright.distributed.job import Job
from meshwright.training.calibration import calibrate

TIME_BAR, MEMORY_BAR = 0.25, 0.10
# Rounds of one run can agree by luck more closely than two runs do.
LEAST_NOISE = 0.05


@dataclass(frozen=True)
class Comparison:
    shape: Shape
    layout: str
    medians: list[float]  # Seconds, one for each round.
    peak_bytes: int
    predicted_time: dict[str, float]
    predicted_bytes: int

    @property
    def seconds(self) -> float:
        return min(self.medians)

    @property
    def predicted_seconds(self) -> float:
        return sum(self.predicted_time.values())

    @property
    def time_error(self) -> float:
        return self.predicted_seconds / self.seconds - 1

    @property
    def memory_error(self) -> float:
        return self.predicted_bytes / self.peak_bytes - 1

    def clearly_beats(self, other: "Comparison") -> bool:
        """Even in its slowest round, and by more than the least noise."""
        return max(*self.medians, self.seconds * (1 + LEAST_NOISE)) < other.seconds


def compare(quick: bool) -> list[Comparison]:
    return on_gloo_ranks(_calibrate_and_measure, quick)


def _calibrate_and_measure(quick: bool) -> list[Comparison]:
    cluster = calibrate(Job.join(), seconds=0) if quick else calibrate(Job.join())
    shapes, effort = ([TINY], Effort(1, 1)) if quick else (STEP_SHAPES, Effort(3, 3))
    return [each for shape in shapes for each in _measure(shape, cluster, effort)]


def _measure(shape: Shape, cluster: Cluster, effort: Effort) -> list[Comparison]:
    trainers = {name: Trainer(ours(**options, cluster=cluster), shape) for name, options in LAYOUTS.items()}
    check_losses(trainers)
    times, found = medians(trainers, effort), []
    for name, trainer in trainers.items():
        plan = trainer.model.plan
        found.append(
            Comparison(shape, name, times[name], trainer.peak_bytes, plan.prediction.time, plan.peak_memory)
        )
    return found


def rows(comparisons: Sequence[Comparison]) -> list[tuple[str, float, float]]:
    """What was compared, the relative error, and the bar."""
    pairs = [
        (fast, slow)
        for fast, slow in combinations(sorted(comparisons, key=lambda each: each.seconds), 2)
        if fast.shape == slow.shape and fast.clearly_beats(slow)
    ]
    wrong = sum(fast.predicted_seconds >= slow.predicted_seconds for fast, slow in pairs)
    return [
        ("Gloo steps after calibration, time, worst", max(abs(x.time_error) for x in comparisons), TIME_BAR),
        (
            f"Gloo layouts misordered, of {len(pairs)} pairs that clearly differ",
            wrong / max(len(pairs), 1),
            0,
        ),
        ("Gloo steps, memory, worst", max(abs(x.memory_error) for x in comparisons), MEMORY_BAR),
    ]


def listing(comparisons: Sequence[Comparison]) -> str:
    return markdown(
        {
            "Shape": str(each.shape),
            "Layout": each.layout,
            "Measured ms, by round": ", ".join(f"{seconds * 1e3:.0f}" for seconds in each.medians),
            "Time error": f"{each.time_error:+.1%}",
            "Predicted ms": by_cause(each.predicted_time),
            "Measured MiB": f"{each.peak_bytes / MIB:.0f}",
            "Memory error": f"{each.memory_error:+.1%}",
        }
        for each in comparisons
    )
