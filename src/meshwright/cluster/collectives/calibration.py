"""The default model: NCCL's or gloo's, corrected by whatever was measured."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from meshwright.cluster.collectives.gloo import gloo_time
from meshwright.cluster.collectives.nccl import nccl_time
from meshwright.cluster.collectives.route import NetworkRoute, Ranks

OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send", "identity")

_MIRRORS = {"all_gather", "reduce_scatter"}
_PAIRWISE = {"all_to_all", "send"}


@dataclass(frozen=True)
class Curve:
    """Measured times of one op on one group of ranks."""

    op: str
    ranks: Ranks
    points: tuple[tuple[int, float], ...]  # bytes and seconds, by size


def merge_curves(curves: Sequence[Curve], rows: Iterable[tuple[str, Ranks, int, float]]) -> tuple[Curve, ...]:
    """New rows replace old ones of their size; repeats among the new give their median."""
    repeats: dict[tuple[str, Ranks, int], list[float]] = {}
    for op, ranks, nbytes, seconds in rows:
        repeats.setdefault((op, ranks, nbytes), []).append(seconds)
    points = {(curve.op, curve.ranks): dict(curve.points) for curve in curves}
    for (op, ranks, nbytes), times in repeats.items():
        points.setdefault((op, ranks), {})[nbytes] = statistics.median(times)
    return tuple(Curve(op, ranks, tuple(sorted(points[op, ranks].items()))) for op, ranks in sorted(points))


def modelled_time(route: NetworkRoute, op: str, nbytes: float) -> float:
    return (gloo_time if route.on_cpu else nccl_time)(route, op, nbytes)


class Correction:
    """How a curve departs from the model: in latency, in bandwidth, and then size by size.

    Interpolating the departure, not the time, keeps the model's shape between and beyond the measured sizes.
    """

    def __init__(self, curve: Curve, route: NetworkRoute) -> None:
        self.op, self.route = curve.op, route
        smallest, largest = curve.points[0], curve.points[-1]
        # Each end speaks for latency or for bandwidth only as far as that bounds it.
        ratio, latency_share = self._compare(*smallest)
        self._latency_scale = ratio**latency_share
        ratio, latency_share = self._compare(*largest)
        self._transfer_scale = ratio ** (1 - latency_share)
        self._log_sizes = np.log([nbytes for nbytes, _ in curve.points])
        self._log_ratios = np.log([time / self._scaled(route, self.op, size) for size, time in curve.points])

    def time(self, route: NetworkRoute, op: str, nbytes: float) -> float:
        seconds = self._scaled(route, op, nbytes)
        if _op_distance(op, self.op) > 1:
            return seconds
        return seconds * math.exp(np.interp(math.log(max(nbytes, 1)), self._log_sizes, self._log_ratios))

    def _compare(self, nbytes: int, seconds: float) -> tuple[float, float]:
        modelled = modelled_time(self.route, self.op, nbytes)
        return seconds / modelled, modelled_time(self.route, self.op, 0) / modelled

    def _scaled(self, route: NetworkRoute, op: str, nbytes: float) -> float:
        latency = modelled_time(route, op, 0)
        transfer = modelled_time(route, op, nbytes) - latency
        return latency * self._latency_scale + transfer * self._transfer_scale


def nearest_correction(corrections: Iterable[Correction], route: NetworkRoute, op: str) -> Correction | None:
    """A run inside one machine says nothing of the network, nor one across machines of the links inside."""

    def distance(correction: Correction) -> tuple[float, bool]:
        other = correction.route
        sizes = abs(math.log2(route.machines / other.machines))
        sizes += abs(math.log2(route.per_machine / other.per_machine))
        return _op_distance(op, correction.op) + sizes, other != route

    alike = [
        each
        for each in corrections
        if (each.route.machines > 1, each.route.on_cpu) == (route.machines > 1, route.on_cpu)
    ]
    return min(alike, key=distance, default=None)


def _op_distance(first: str, second: str) -> float:
    """In doublings of the group's size."""
    if first == second:
        return 0.0
    if {first, second} == _MIRRORS:
        return 0.5
    return 2.5 if (first in _PAIRWISE) == (second in _PAIRWISE) else 4.5
