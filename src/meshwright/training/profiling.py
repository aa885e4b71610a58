"""A real step's time beside the plan's prediction, module by module."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from meshwright.distributed.rank import Activity
from meshwright.errors import UsageError
from meshwright.formatting import by_fold, seconds, table
from meshwright.plans.details import ModuleFigures
from meshwright.training.module import as_parallel, sharded_state

_ROWS_SHOWN = 25


class Times(NamedTuple):
    """Seconds of one step. Communication is the time for which collectives hold up compute."""

    compute: float
    communication: float


class ProfileEntry(NamedTuple):
    measured: Times
    predicted: Times


@dataclass(frozen=True)
class Profile:
    rank: int
    step_time: float
    predicted_step_time: float
    modules: dict[str, ProfileEntry]  # Each module's own ops, without its children's.

    def __str__(self) -> str:
        groups = {name: _summed([self.modules[n] for n in alike]) for name, alike in by_fold(self.modules)}
        ordered = sorted(groups.items(), key=lambda item: -sum(item[1].measured))
        rest = ordered[_ROWS_SHOWN:]
        shown = ordered[:_ROWS_SHOWN] + (
            [(f"{len(rest)} more", _summed([e for _, e in rest]))] if rest else []
        )
        inside = _summed(list(self.modules.values()))
        outside = self.step_time - sum(inside.measured), self.predicted_step_time - sum(inside.predicted)
        rows = [
            (name, *_pair(m.compute, p.compute), *_pair(m.communication, p.communication))
            for name, (m, p) in (*shown, ("all modules", inside))
        ]
        head = "Module", "Compute", "predicted", "ratio", "Communication", "predicted", "ratio"
        title = "A step on rank {} takes {}. The plan predicts {}: a ratio of {}."
        rest_of_step = "The optimizer, waits for other stages and all else take {}. The plan predicts {}."
        return "\n".join(
            [
                title.format(self.rank, *_pair(self.step_time, self.predicted_step_time)),
                *table([head, *rows]),
                rest_of_step.format(*(seconds(max(part, 0)) for part in outside)),
            ]
        )


def _summed(entries: list[ProfileEntry]) -> ProfileEntry:
    return ProfileEntry(*(Times(*map(sum, zip(*side))) for side in zip(*entries)))


def _pair(measured: float, predicted: float) -> tuple[str, str, str]:
    ratio = f"{measured / predicted:.2f}" if measured and predicted else ""
    return seconds(measured) if measured else "-", seconds(predicted) if predicted else "-", ratio


class _Stopwatch:
    """On a GPU it records events, so that the host is never held up."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._laps: list[tuple[Activity | None, Any]] = []

    def __call__(self, activity: Activity | None) -> None:
        moment: Any = time.perf_counter()
        if self._device.type == "cuda":
            moment = torch.cuda.Event(enable_timing=True)
            moment.record(torch.cuda.current_stream(self._device))
        self._laps.append((activity, moment))

    def laps(self) -> Iterator[tuple[Activity | None, float]]:
        if is_gpu := self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        for (activity, start), (_, end) in itertools.pairwise(self._laps):
            yield activity, start.elapsed_time(end) / 1000 if is_gpu else end - start


def profile(model: nn.Module, step: Callable[[], object], steps: int = 3) -> Profile:
    """Call `step` once to warm up and then `steps` times, and time this rank's ops. Call it on every rank.

    `step` is one step of your own loop, on a batch of the size that was planned.
    """
    model = as_parallel(model, "profile")
    if not callable(step) or type(steps) is not int or steps < 1:
        raise UsageError("mw.profile takes a function that runs one training step, and steps from 1 up.")
    if (details := model.plan.details) is None:
        raise UsageError("The plan's file is of version 1, which kept no figures by module. Plan again.")
    rank = sharded_state(model, "profile").rank
    for count in (1, steps):
        rank.stopwatches.append(stopwatch := _Stopwatch(rank.device))
        try:
            stopwatch(None)
            for _ in range(count):
                step()
            stopwatch(None)
        finally:
            rank.stopwatches.pop()
    spent: dict[Activity | None, float] = defaultdict(float)
    for activity, length in stopwatch.laps():
        spent[activity] += length / steps
    if not (ran := [activity[0] for activity in spent if activity]):
        raise UsageError("The step never called the model. Give mw.profile a function that does.")
    predicted, modules = details.tracks[rank.home].modules, {}
    for name in dict.fromkeys([*ran, *predicted]):
        figures = predicted.get(name, ModuleFigures())
        measured = Times(spent[name, False], spent[name, True])
        modules[name] = ProfileEntry(measured, Times(figures.compute, figures.exposed))
    return Profile(rank.number, sum(spent.values()), model.plan.step_time, modules)
