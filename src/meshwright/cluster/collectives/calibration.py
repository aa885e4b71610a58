"""The default model of collective times: that of NCCL or gloo, corrected by any measurements."""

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
    """Returns the curves with rows of (op, ranks, nbytes, seconds) added.

    A new row replaces an old point of the same size. Several new rows of one size give their median.
    """
    repeats: dict[tuple[str, Ranks, int], list[float]] = {}
    for op, ranks, nbytes, seconds in rows:
        repeats.setdefault((op, ranks, nbytes), []).append(seconds)
    points = {(curve.op, curve.ranks): dict(curve.points) for curve in curves}
    for (op, ranks, nbytes), times in repeats.items():
        points.setdefault((op, ranks), {})[nbytes] = statistics.median(times)
    return tuple(Curve(op, ranks, tuple(sorted(points[op, ranks].items()))) for op, ranks in sorted(points))


def modelled_time(route: NetworkRoute, op: str, nbytes: float) -> float:
    """Returns the seconds of a collective before any correction."""
    return (gloo_time if route.on_cpu else nccl_time)(route, op, nbytes)


class Correction:
    """Corrects modelled times by one measured curve.

    It scales the model's latency and its transfer time, and then interpolates the ratio that remains at each
    measured size. Interpolating the ratio, and not the time, keeps the model's shape between and beyond them.
    """

    def __init__(self, curve: Curve, route: NetworkRoute) -> None:
        self.op, self.route = curve.op, route
        smallest, largest = curve.points[0], curve.points[-1]
        # The smallest size scales latency and the largest transfer, each by that term's share of its time.
        ratio, latency_share = self._compare(*smallest)
        self._latency_scale = ratio**latency_share
        ratio, latency_share = self._compare(*largest)
        self._transfer_scale = ratio ** (1 - latency_share)
        self._log_sizes = np.log([nbytes for nbytes, _ in curve.points])
        self._log_ratios = np.log([time / self._scaled(route, self.op, size) for size, time in curve.points])

    def time(self, route: NetworkRoute, op: str, nbytes: float) -> float:
        """Returns the corrected seconds. An op unlike the measured one gets only the two scale factors."""
        seconds = self._scaled(route, op, nbytes)
        if _op_distance(op, self.op) > 1:
            return seconds
        return seconds * math.exp(np.interp(math.log(max(nbytes, 1)), self._log_sizes, self._log_ratios))

    def _compare(self, nbytes: int, seconds: float) -> tuple[float, float]:
        """Returns the ratio of measured to modelled time, and latency's share of the modelled time."""
        modelled = modelled_time(self.route, self.op, nbytes)
        return seconds / modelled, modelled_time(self.route, self.op, 0) / modelled

    def _scaled(self, route: NetworkRoute, op: str, nbytes: float) -> float:
        latency = modelled_time(route, op, 0)
        transfer = modelled_time(route, op, nbytes) - latency
        return latency * self._latency_scale + transfer * self._transfer_scale


def nearest_correction(corrections: Iterable[Correction], route: NetworkRoute, op: str) -> Correction | None:
    """Returns the correction whose op and group are most like these, or None.

    A run inside one machine never corrects a group that spans machines, nor the reverse: their links differ.
    """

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
    """Returns how unlike two ops are, on a scale where doubling the group's size counts as 1."""
    if first == second:
        return 0.0
    if {first, second} == _MIRRORS:
        return 0.5
    return 2.5 if (first in _PAIRWISE) == (second in _PAIRWISE) else 4.5
