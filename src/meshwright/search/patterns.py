"""What a schedule does with equal stages, found by simulating a short one. A user's own is treated alike."""

import contextlib
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from meshwright.errors import PlanError
from meshwright.schedules import Phase, Schedule, make_schedule, simulate

_PHASE_SHARES = {Phase.FORWARD: 1 / 3, Phase.BACKWARD: 2 / 3, Phase.INPUTS: 0.36, Phase.WEIGHTS: 2 / 3 - 0.36}
_SMALL_DELAY = 1 / 16
_SHALLOW = 4


class Pattern(NamedTuple):
    homes: np.ndarray
    in_flight: np.ndarray
    waiting: np.ndarray  # Those of them that wait for their weights' gradients, with all that was recomputed.
    bubble: float  # In microbatches.


@functools.lru_cache(maxsize=1 << 8)
def _short_schedule(name: str, depth: int, chunks: int, count: int) -> Schedule | None:
    """None if it cannot be had. Past its warm-up a schedule only repeats, so a short one tells."""
    for tried in (min(count, 2 * depth + 2), count):
        with contextlib.suppress(PlanError):
            return make_schedule(name, depth, chunks, tried)
    return None


@functools.lru_cache(maxsize=1 << 10)
def _span(name: str, depth: int, chunks: int, count: int, delay: float) -> float:
    """In units of one stage's work on one microbatch, as `delay` is."""
    schedule = make_schedule(name, depth, chunks, count)
    routes = {
        route: delay
        for stage in range(1, schedule.stages)
        for route in ((stage - 1, stage), (stage, stage - 1))
    }
    return max(own[-1].end for own in simulate(schedule, lambda action: _PHASE_SHARES[action.phase], routes))


@functools.lru_cache(maxsize=1 << 10)
def pattern_of(name: str, depth: int, chunks: int, count: int) -> Pattern | None:
    if (schedule := _short_schedule(name, depth, chunks, count)) is None:
        return None
    short, held = schedule.microbatches, np.array(list(map(schedule.in_flight, range(schedule.stages))))
    bubble = _span(name, depth, chunks, short, 0.0) / chunks - short
    return Pattern(np.array(schedule.homes), np.where(held == short, count, held), _waiting(schedule), bubble)


def _waiting(schedule: Schedule) -> np.ndarray:
    now, most = [0] * schedule.stages, [0] * schedule.stages
    for phase, stage, _ in itertools.chain.from_iterable(schedule.orders):
        now[stage] += (phase is Phase.INPUTS) - (phase is Phase.WEIGHTS)
        most[stage] = max(most[stage], now[stage])
    return np.array(most)


def delays_felt(name: str, depth: int, chunks: int, count: int, ratio: float) -> float:
    """How many messages' times add to the step, when one takes `ratio` of a stage's work."""
    schedule = _short_schedule(name, depth, chunks, count)
    if schedule is None or depth == 1:
        return 0.0
    short, delay = schedule.microbatches, 4.0 ** round(math.log(max(ratio, _SMALL_DELAY), 4))
    added = (_span(name, depth, chunks, short, delay) - _span(name, depth, chunks, short, 0.0)) / delay
    filling = min(added, 2 * schedule.stages)
    return filling + (added - filling) * count / short


def least_bubble(name: str, depth: int, chunks: int) -> float:
    """In microbatches, from a shallow pipeline's, since it grows by the rank."""
    pattern, shallow = _shallow_pattern(name, depth, chunks)
    return pattern.bubble * (depth - 1) / (shallow - 1) if pattern else 0.0


def least_in_flight(name: str, depth: int, chunks: int, count: int) -> float:
    """On the average stage. That too grows by the rank, while there are microbatches to be had."""
    pattern, shallow = _shallow_pattern(name, depth, chunks)
    if pattern is None:
        return 0.0
    most = min(depth, count)
    return 1 + min((pattern.in_flight.mean() - 1) / (shallow - 1), 0.5) * (most - 1)


def _shallow_pattern(name: str, depth: int, chunks: int) -> tuple[Pattern | None, int]:
    shallow = min(depth, _SHALLOW)
    return pattern_of(name, shallow, chunks, 2 * shallow + 2) if depth > 1 else None, shallow
