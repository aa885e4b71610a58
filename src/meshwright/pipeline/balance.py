"""Cuts a row of units into stages, by dynamic programming over their time and memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# A stage that is over its memory by a whole device counts as this many times slower.
_OVERFLOW_PENALTY = 1e3


@dataclass(frozen=True)
class Demands:
    """What each unit asks of the device that runs it, for one microbatch."""

    forward: np.ndarray  # Seconds.
    backward: np.ndarray
    state: np.ndarray  # Bytes of weights, gradients and optimizer state.
    saved: np.ndarray  # Bytes that forward leaves for backward.
    least_saved: np.ndarray  # The same, with all the recomputation that the plan allows.
    crossing: np.ndarray  # Bytes that a cut before the unit sends on.


@dataclass(frozen=True)
class StageDevice:
    """Where a stage runs."""

    demands: Demands
    memory: float  # Its share of the device's.
    in_flight: int  # The most microbatches whose activations it holds.
    seconds_per_byte: float  # On the link by which its input comes.


def balance(
    seats: Sequence[StageDevice], allowed: np.ndarray, may_be_empty: bool = False
) -> list[int] | None:
    """The stage of each unit, or None if there is none. `allowed[stage, unit]` holds the hints.

    The slowest stage sets the pace, so first make that as fast as it can be, and then even out the others.
    """
    count = allowed.shape[1]

    def costs(stage: int) -> np.ndarray:
        times = _times(seats[stage])
        empty_or_reversed = np.tri(count + 1, k=-may_be_empty, dtype=bool)
        return np.where(empty_or_reversed | (_spans(~allowed[stage]) > 0), np.inf, times)

    first = np.where(np.arange(count + 1), np.inf, 0.0)
    slowest = first
    for stage in range(len(seats)):
        slowest = np.maximum(slowest[:, None], costs(stage)).min(axis=0)
    if slowest[-1] == np.inf:
        return None
    total, starts = first, []
    for stage in range(len(seats)):
        times = costs(stage)
        options = total[:, None] + np.where(times <= slowest[-1], times**2, np.inf)
        starts.append(options.argmin(axis=0))
        total = options.min(axis=0)
    stages, end = [0] * count, count
    for stage in reversed(range(len(seats))):
        start = int(starts[stage][end])
        stages[start:end], end = [stage] * (end - start), start
    return stages


def _spans(values: np.ndarray) -> np.ndarray:
    """At `[i, j]`, the sum of `values[i:j]`."""
    sums = np.concatenate([[0.0], np.cumsum(values)])
    return sums - sums[:, None]


def _times(seat: StageDevice) -> np.ndarray:
    """For every run of units: its time, with as much of forward run again as its memory requires."""
    demands = seat.demands
    forward, saved = _spans(demands.forward), seat.in_flight * _spans(demands.saved)
    excess = np.maximum(_spans(demands.state) + saved - seat.memory, 0)
    droppable = np.maximum(saved - seat.in_flight * _spans(demands.least_saved), 0)
    recomputed = np.minimum(excess / np.maximum(droppable, 1), droppable > 0)
    receiving = np.append(demands.crossing, 0)[:, None] * seat.seconds_per_byte
    time = forward * (1 + recomputed) + _spans(demands.backward) + receiving
    return time * (1 + _OVERFLOW_PENALTY * np.maximum(excess - droppable, 0) / seat.memory)
