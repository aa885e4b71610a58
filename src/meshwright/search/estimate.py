"""A quick estimate of a step from a profile, to rank thousands of candidates."""

import contextlib
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from meshwright.cluster import Device
from meshwright.cost.kernels import STREAM_EFFICIENCY
from meshwright.cost.memory import STATES
from meshwright.cost.prediction import limit_of, stepping_time
from meshwright.errors import PlanError
from meshwright.ir.mesh import BATCH_AXES, DATA_AXES
from meshwright.schedules import Phase, Schedule, make_schedule, simulate
from meshwright.search.links import Links, Shape
from meshwright.search.profile import FULL, NONE, SELECTIVE, Profile
from meshwright.search.tariff import LEAK

_LEVELS = {"none": [NONE], "selective": [SELECTIVE], "full": [FULL], "auto": [NONE, SELECTIVE, FULL]}
_BUCKET_BYTES = 1 << 25  # Smaller weights travel together.
_PHASE_SHARES = {Phase.FORWARD: 1 / 3, Phase.BACKWARD: 2 / 3, Phase.INPUTS: 0.36, Phase.WEIGHTS: 0.92 / 3}
_SMALL_DELAY = 1 / 16
_SHALLOW = 4
_REBALANCINGS = 3


@dataclass(frozen=True)
class Candidate:
    profile: Profile
    shape: Shape
    zero: int
    microbatches: int
    schedule: str
    chunks: int

    def size(self, *axes: str) -> int:
        return math.prod(size for axis, size in self.shape if axis in axes)


class Estimate(NamedTuple):
    candidate: Candidate
    time: float
    memory: float  # On the device that is nearest its limit, or furthest over it.
    limit: float
    in_flight: float  # Microbatches, on the average stage.
    cause: str  # The greatest of its losses.

    @property
    def fits(self) -> bool:
        return self.memory <= self.limit


class Pattern(NamedTuple):
    """What a schedule does with equal stages."""

    homes: np.ndarray
    in_flight: np.ndarray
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
    return Pattern(np.array(schedule.homes), np.where(held == short, count, held), bubble)


def _delays(name: str, depth: int, chunks: int, count: int, ratio: float) -> float:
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
    shallow = min(depth, _SHALLOW)
    pattern = pattern_of(name, shallow, chunks, 2 * shallow + 2) if depth > 1 else None
    return pattern.bubble * (depth - 1) / (shallow - 1) if pattern else 0.0


class Estimator:
    """For one profile, mesh and ZeRO stage. Arrays have an entry for each unit of the profile."""

    def __init__(
        self, profile: Profile, shape: Shape, zero: int, rows: int, links: Links, itemsize: int
    ) -> None:
        self._profile, self._shape, self._zero, self._links = profile, shape, zero, links
        options, self._sizes = profile.options, dict(shape)
        self._depth, self.device = self._size("pp"), links.kinds[0]
        self.rounds = -(-rows // self._size(*BATCH_AXES))
        self._overlaps = self.device.type != "cpu" and any(p.name == "overlap" for p in options.passes.passes)
        narrow, wide, replicas = (
            itemsize,
            4 if options.precision else itemsize,
            self._size("dp") if zero else 1,
        )
        self._dtype = {2: torch.bfloat16, 4: torch.float32}.get(wide, torch.float64)
        # Bytes streamed and seconds on the wire: in a phase of each microbatch, and once in a step.
        self._casts, self._widening, self._summing, self._gathers, self._scatters, self._first, self._last = (
            np.zeros((7, len(profile)))
        )
        (
            self._resting,
            self._gradients,
            self._whole_gradients,
            self._gathered,
            self._stepped,
            self._tensors,
        ) = np.zeros((6, len(profile)))
        self._tied = 0.0  # Bytes of the gradients that two stages exchange.
        for in_use, weights in profile.weights.items():
            data = [axis for axis in DATA_AXES if axis not in in_use and self._size(axis) > 1]
            stored = [axis for axis in data if axis != "dp"] if "fsdp" in self._sizes else []
            shards, trained, used = self._size(*stored), weights.trained, weights.trained + weights.frozen
            own = trained / shards * (1 if self._depth > 1 else weights.first_use)
            gathers = self._wire("all_gather", used * narrow, weights.tensors, stored)
            scatters = self._wire("reduce_scatter", trained * wide, weights.tensors, stored)
            rest = [axis for axis in data if axis not in stored]
            if replicas > 1:
                self._first += self._wire("all_gather", own * narrow, weights.tensors, ["dp"])
                summed = self._wire("reduce_scatter", own * wide, weights.tensors, rest)
                scatters, summed = (scatters + summed, summed * 0) if zero == 2 else (scatters, summed)
            else:
                summed = self._wire("all_reduce", own * wide, weights.tensors, rest)
            self._gathers += gathers
            self._scatters += scatters
            self._last += summed
            self._casts += (wide + narrow) * trained / shards * (wide != narrow and replicas == 1)
            self._widening += (wide + narrow) * trained * (wide != narrow)
            self._summing += 3 * wide * own / (replicas if zero == 2 else 1)
            self._resting += own * (
                wide * (1 + STATES[options.optimizer]) / replicas + narrow * (replicas > 1)
            )
            self._resting += weights.frozen * weights.first_use * narrow / shards
            self._gradients += own * wide / replicas
            self._whole_gradients += own * wide / (replicas if zero == 2 else 1)
            is_moved = shards > 1 or replicas > 1 or wide != narrow
            self._gathered += is_moved * (
                weights.largest * (narrow + wide) + used * (narrow + wide) * (shards > 1)
            )
            self._tied += (own * (1 - weights.first_use)).sum() * wide / replicas
            self._stepped += own / replicas
            self._tensors += weights.tensors
        self._times = functools.cache(self._time_units)
        self._is_sharded = replicas > 1 or self._size("fsdp", "tp", "ep") > 1
        self._limits = np.array(
            [min(limit_of(d, options.memory_limit) for d in kinds) for kinds in links.devices(shape)]
        )

    def _size(self, *axes: str) -> int:
        return math.prod(self._sizes.get(axis, 1) for axis in axes)

    def _wire(self, op: str, nbytes: np.ndarray, tensors: np.ndarray, axes: list[str]) -> np.ndarray:
        if not axes or not nbytes.any():
            return nbytes * 0
        count = (
            np.maximum(np.minimum(nbytes / _BUCKET_BYTES, np.maximum(tensors, 1)), nbytes / nbytes.sum())
            + 1e-12
        )
        return count * self._links.time(op, nbytes / count, self._shape, axes)  # type: ignore[no-any-return]

    @property
    def least_memory(self) -> float:
        """As a share of what the devices have."""
        return float((self._resting + self._gradients).sum() / self._limits.sum())

    def _beside(self, compute: np.ndarray, wire: np.ndarray) -> np.ndarray:
        """Only a block's weights are small enough to be fetched ahead."""
        leak = np.where(self._profile.is_block & self._overlaps, LEAK, 1)
        return np.maximum(compute, wire) + leak * np.minimum(compute, wire)  # type: ignore[no-any-return]

    def _time_units(self, count: int, level: int, device: Device) -> tuple[np.ndarray, np.ndarray]:
        """Of each microbatch, and what the first and the last take beyond that."""
        figures = self._profile.at(-(-self.rounds // count), level, device)
        rate = device.memory_bandwidth * STREAM_EFFICIENCY
        forward = figures.forward + self._casts / rate
        backward = figures.backward + (self._casts + self._widening + self._summing * (count > 1)) / rate
        returning = self._gathers + self._scatters
        each = self._beside(forward, self._gathers) + self._beside(backward, returning)
        ends = self._beside(forward, self._gathers + self._first) + self._beside(
            backward, returning + self._last
        )
        return each, ends - each

    def least_time(self, count: int, slowing: float) -> float:
        """With equal stages, and no more recomputation than is asked for."""
        level = _LEVELS[self._profile.options.recompute][0]
        each, once = min(
            (self._times(count, level, kind) for kind in self._links.kinds), key=lambda t: t[0].sum()
        )
        return float((self._fullness(count) * count * each.sum() * slowing + once.sum()) / self._depth)

    def _fullness(self, count: int) -> float:
        """Microbatches are priced at the size of the largest."""
        return self.rounds / (count * -(-self.rounds // count))

    def estimate(self, count: int, schedule: str, chunks: int) -> Estimate | None:
        """Each sub-mesh's share of the units is adjusted a few times, to its speed and its memory."""
        pattern, units = pattern_of(schedule, self._depth, chunks, count), len(self._profile)
        if pattern is None or len(pattern.homes) > units:
            return None
        level = _LEVELS[self._profile.options.recompute][0]
        work = np.cumsum([0, *self._times(count, level, self.device)[0]])
        candidate = Candidate(self._profile, self._shape, self._zero, count, schedule, chunks)
        shares, best = np.ones(self._depth), None
        for _ in range(_REBALANCINGS if self._depth > 1 else 1):
            targets = np.cumsum(shares[pattern.homes]) / shares[pattern.homes].sum() * work[-1]
            ends = np.abs(work[:, None] - targets).argmin(axis=0)
            steps = np.arange(len(ends))
            ends = np.minimum(np.maximum.accumulate(np.maximum(ends - steps, 1)), units - steps[-1]) + steps
            times, held, found = self._with_cuts(candidate, pattern, np.append(0, ends[:-1]))
            best = min(best or found, found, key=rank)
            shares *= (
                np.minimum(times.mean() / times, self._limits / held)
                if not found.fits
                else times.mean() / times
            )
        return best

    def _with_cuts(
        self, candidate: Candidate, pattern: Pattern, starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Estimate]:
        count = candidate.microbatches
        profile, options, rows = self._profile, self._profile.options, -(-self.rounds // count)
        lengths = np.diff(starts, append=len(profile))
        homes, in_flight = np.repeat(pattern.homes, lengths), np.repeat(pattern.in_flight, lengths)
        kinds = self._links.devices(self._shape)

        def summed(values: np.ndarray) -> np.ndarray:
            return np.bincount(homes, values, self._depth)

        def on_slowest(level: int, part: int) -> np.ndarray:
            times = {kind: summed(self._times(count, level, kind)[part]) for kind in self._links.kinds}
            return (
                times[self.device]
                if len(times) == 1
                else np.array([max(times[k][home] for k in own) for home, own in enumerate(kinds)])
            )

        def memory(level: int) -> np.ndarray:
            figures, extra = profile.at(rows, level, self.device), np.zeros(self._depth)
            if count * len(starts) == 1:  # Backward frees activations as it makes gradients.
                passing = np.cumsum(figures.saved) + np.cumsum(self._gradients[::-1])[::-1]
                return np.array([self._resting.sum() + (passing + figures.transient + self._gathered).max()])
            np.maximum.at(extra, homes, figures.transient + self._gathered)
            return summed(self._resting + self._whole_gradients + in_flight * figures.saved) + extra

        first, *others = _LEVELS[options.recompute]
        each, held = on_slowest(first, 0), memory(first)
        for level in others:  # Blocks take the next level in turn, until the rest fits.
            if (held > self._limits).any():
                less = memory(level)
                share = np.clip((held - self._limits) / np.maximum(held - less, 1), 0, 1) * (less < held)
                each, held = (
                    each + share * (on_slowest(level, 0) - each),
                    np.floor(held + share * (less - held)),
                )
        crossing = profile.at(rows, first, self.device).crossing[starts[1:] - 1].max(initial=0)
        delay = self._links.time("send", crossing / self._size("tp"), self._shape, ["pp"])
        delay = delay + self._links.time("all_gather", crossing, self._shape, ["tp"]) * (self._depth > 1)
        delay *= _delays(
            candidate.schedule, self._depth, candidate.chunks, count, delay * candidate.chunks / each.mean()
        )
        if pattern.homes[0] != pattern.homes[-1]:
            delay += self._links.time("send", self._tied, self._shape, ["pp"])
        elements, tensors = (int(summed(values).max()) for values in (self._stepped, self._tensors))
        figures, runs = profile.at(rows, first, self.device), self._fullness(count) * count
        useful, unrepeated = (
            (figures.forward + figures.backward).sum() / self._depth,
            on_slowest(first, 0).mean(),
        )
        # Only one stage of a rank hides what it does once in a step.
        once = on_slowest(first, 1).max()
        once += (summed(self._first + self._last).max() - once) * (1 - self._depth / len(starts))
        losses = {
            "communication": runs * (unrepeated - useful) + once + delay,
            "recomputation": runs * (each.mean() - unrepeated),
            "pipeline bubble": runs * (each.max() - each.mean() * (1 - pattern.bubble / count)),
            "optimizer": stepping_time(
                self.device, options.optimizer, self._dtype, elements, tensors, self._is_sharded
            ),
        }
        time, cause = runs * useful + sum(losses.values()), max(losses, key=losses.__getitem__)
        fullest = int((held - self._limits).argmax())
        return (
            each,
            held,
            Estimate(
                candidate, float(time), held[fullest], self._limits[fullest], float(in_flight.mean()), cause
            ),
        )


def rank(estimate: Estimate) -> tuple[bool, float]:
    """The fastest that fits comes first, and then the nearest to fitting."""
    return not estimate.fits, estimate.time if estimate.fits else estimate.memory / estimate.limit
