"""Times modes against one another on two gloo ranks of one thread."""

import functools
import math
import os
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import memory
from benchmarks.modes import RANKS, Mode
from benchmarks.workload import Shape
from meshwright.cli.launch import run_on_ranks

# Adam makes its state in the first step, and DDP rebuilds its buckets in the second.
WARM_UP_STEPS = 2
MEMORY_ATTEMPTS = 4
LOSS_TOLERANCE, LOW_PRECISION_LOSS_TOLERANCE = 1e-4, 2e-2


@dataclass(frozen=True)
class Effort:
    rounds: int
    steps: int  # Timed in each round.


@dataclass(frozen=True)
class Result:
    seconds: float
    peak_bytes: int


def on_gloo_ranks(work: Callable[..., Any], *arguments: Any) -> Any:
    """Rank 0's result."""
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    return run_on_ranks(functools.partial(_join_and_run, work, *arguments), RANKS)


def _join_and_run(work: Callable[..., Any], *arguments: Any) -> Any:
    dist.init_process_group("gloo")
    return work(*arguments)


def _over_ranks(values: list[float], reduction: Any) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, reduction)
    return tensor.tolist()


def adamw(model: torch.nn.Module, fused: bool) -> torch.optim.AdamW:
    """The fused kernel cannot take DTensors and plain tensors together, so each kind is a group."""
    kinds = dict.fromkeys(map(type, model.parameters()))
    groups = [{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds]
    return torch.optim.AdamW(groups, fused=fused or None)


class Trainer:
    """One mode, warmed up, with its first losses and the fuller rank's peak memory."""

    def __init__(self, mode: Mode, shape: Shape, fused: bool = False) -> None:
        memory.ignore_existing_tensors()
        self.model, self._batch = mode(shape.model(), shape.tokens())
        self._optimizer = adamw(self.model, fused)
        self._warm_up()

    def _warm_up(self) -> None:
        losses = []
        for _ in range(WARM_UP_STEPS):
            self._optimizer.zero_grad()
            losses.append(self._update())
        # Under DDP and FSDP2, each rank has the loss of its own rows.
        self.losses = [total / RANKS for total in _over_ranks(losses, dist.ReduceOp.SUM)]
        self.peak_bytes = self._measure_memory()

    def _measure_memory(self) -> int:
        """Starts with gradients in place, and ends without them."""
        peaks = []
        for attempt in range(MEMORY_ATTEMPTS):
            if attempt:
                self._update()
            census = memory.Census(self.model.parameters())
            self._optimizer.zero_grad()
            peaks.append(memory.peak_of(self.step, census.survivors()))
            if all(_over_ranks([any(peak.is_exact for peak in peaks)], dist.ReduceOp.MIN)):
                break
        else:
            warnings.warn(
                "Memory was released unseen in every step, so a peak may be overstated.", stacklevel=1
            )
        return int(_over_ranks([min(peaks).nbytes], dist.ReduceOp.MAX)[0])

    def _update(self) -> float:
        loss = self.model(**self._batch).loss
        loss.backward()
        self._optimizer.step()
        return loss.item()

    def step(self) -> None:
        self._update()
        self._optimizer.zero_grad()

    def timed_step(self) -> float:
        """A step lasts as long as its slower rank."""
        dist.barrier()
        start = time.perf_counter()
        self.step()
        return _over_ranks([time.perf_counter() - start], dist.ReduceOp.MAX)[0]


def check_losses(trainers: Mapping[str, Trainer], low_precision: frozenset[str] = frozenset()) -> None:
    """The second loss follows an update, so it checks the gradients too."""
    (first_name, first), *others = trainers.items()
    for name, other in others:
        tolerance = LOW_PRECISION_LOSS_TOLERANCE if name in low_precision else LOSS_TOLERANCE
        if not all(math.isclose(a, b, rel_tol=tolerance) for a, b in zip(first.losses, other.losses)):
            raise AssertionError(
                f"The losses of {name} are {other.losses}, and of {first_name} {first.losses}."
            )


def medians(trainers: Mapping[str, Trainer], effort: Effort) -> dict[str, list[float]]:
    """One for each round. The modes take turns step by step, so that noise falls on all alike.

    Our calls 4, 8, 16 and so on also trace the model again. They stay on, and a median leaves them out.
    """
    found: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(effort.rounds):
        turns = [[trainer.timed_step() for trainer in trainers.values()] for _ in range(effort.steps)]
        for name, times in zip(trainers, zip(*turns)):
            found[name].append(statistics.median(times))
    return found


def race(trainers: Mapping[str, Trainer], effort: Effort) -> dict[str, Result]:
    times = medians(trainers, effort)
    return {name: Result(min(times[name]), trainer.peak_bytes) for name, trainer in trainers.items()}
