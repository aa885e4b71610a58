"""A pipeline schedule's bubble and memory with equal stages, found by simulating a few microbatches.

Nothing here knows a schedule by name, so a user's own is estimated as the built-in ones are.
"""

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
    """What a schedule does. The arrays have an entry for each stage."""

    pp_ranks: np.ndarray
    in_flight: np.ndarray  # The most microbatches whose activations the stage holds at once.
    waiting: np.ndarray  # Those that wait for their weights' gradients, and so hold what was recomputed too.
    bubble: float  # Idle time, in microbatches.


@functools.lru_cache(maxsize=1 << 8)
def _short_schedule(name: str, pp_size: int, chunks: int, count: int) -> Schedule | None:
    """Returns the schedule for a few microbatches, or None if it cannot be had.

    After its warm-up a schedule only repeats, so a short one shows all that it does.
    """
    for tried in (min(count, 2 * pp_size + 2), count):
        with contextlib.suppress(PlanError):
            return make_schedule(name, pp_size, chunks, tried)
    return None


@functools.lru_cache(maxsize=1 << 10)
def _span(name: str, pp_size: int, chunks: int, count: int, delay: float) -> float:
    """Returns the simulated step's length, where each send takes `delay`.

    Both are in units of one stage's work on one microbatch.
    """
    schedule = _short_schedule(name, pp_size, chunks, count)
    assert schedule is not None
    routes = {
        route: delay
        for stage in range(1, schedule.stages)
        for route in ((stage - 1, stage), (stage, stage - 1))
    }
    return max(own[-1].end for own in simulate(schedule, lambda action: _PHASE_SHARES[action.phase], routes))


@functools.lru_cache(maxsize=1 << 10)
def pattern_of(name: str, pp_size: int, chunks: int, count: int) -> Pattern | None:
    """Returns the pattern of a schedule for `count` microbatches, or None if it cannot be had."""
    if (schedule := _short_schedule(name, pp_size, chunks, count)) is None:
        return None
    short = schedule.microbatches
    if short < count and (pattern := pattern_of(name, pp_size, chunks, short)):
        return pattern._replace(in_flight=np.where(pattern.in_flight == short, count, pattern.in_flight))
    in_flight = np.array(list(map(schedule.in_flight, range(schedule.stages))))
    bubble = _span(name, pp_size, chunks, short, 0.0) / chunks - short
    return Pattern(np.array(schedule.homes), in_flight, _waiting(schedule), bubble)


def _waiting(schedule: Schedule) -> np.ndarray:
    """Returns, for each stage, the most microbatches between their inputs' and their weights' gradients."""
    changes = {Phase.FORWARD: 0, Phase.INPUTS: 1, Phase.WEIGHTS: -1}
    now, most = [0] * schedule.stages, [0] * schedule.stages
    for phase, stage, _ in itertools.chain.from_iterable(schedule.orders) if schedule.splits_backward else ():
        now[stage] += changes[phase]
        if now[stage] > most[stage]:
            most[stage] = now[stage]
    return np.array(most)


def delays_felt(name: str, pp_size: int, chunks: int, count: int, ratio: float) -> float:
    """Returns how many sends' times add to the step, when one send takes `ratio` of a stage's work."""
    schedule = _short_schedule(name, pp_size, chunks, count)
    if schedule is None or pp_size == 1:
        return 0.0
    short, delay = schedule.microbatches, 4.0 ** round(math.log(max(ratio, _SMALL_DELAY), 4))
    added = (_span(name, pp_size, chunks, short, delay) - _span(name, pp_size, chunks, short, 0.0)) / delay
    filling = min(added, 2 * schedule.stages)
    return filling + (added - filling) * count / short


def least_bubble(name: str, pp_size: int, chunks: int) -> float:
    """Returns a lower bound on the bubble, in microbatches.

    The bubble grows linearly with the pp size, so it is scaled from a short pipeline's.
    """
    pattern, shallow = _shallow_pattern(name, pp_size, chunks)
    return pattern.bubble * (pp_size - 1) / (shallow - 1) if pattern else 0.0


def least_delays_felt(name: str, pp_size: int, chunks: int, count: int, ratio: float) -> float:
    """Returns a lower bound on `delays_felt`, from a short pipeline.

    Each further pp rank adds at least the send that brings it its first microbatch.
    """
    shallow = min(pp_size, _SHALLOW)
    return delays_felt(name, shallow, chunks, count, ratio) + pp_size - shallow


def least_in_flight(name: str, pp_size: int, chunks: int, count: int) -> float:
    """Returns a lower bound on the microbatches that the average stage holds.

    That too grows linearly with the pp size, until it reaches the number of microbatches.
    """
    pattern, shallow = _shallow_pattern(name, pp_size, chunks)
    if pattern is None:
        return 0.0
    most = min(pp_size, count)
    return 1 + min((pattern.in_flight.mean() - 1) / (shallow - 1), 0.5) * (most - 1)


def _shallow_pattern(name: str, pp_size: int, chunks: int) -> tuple[Pattern | None, int]:
    shallow = min(pp_size, _SHALLOW)
    return pattern_of(name, shallow, chunks, 2 * shallow + 2) if pp_size > 1 else None, shallow
