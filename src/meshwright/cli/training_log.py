"""What `meshwright train` measures and prints, beside the plan's predictions."""

import contextlib
import math
import statistics
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from rich import progress
from rich.console import Console

from meshwright.distributed.job import Job
from meshwright.formatting import size
from meshwright.report.plan import Plan

_LINES_SHOWN, _LONGEST_GAP = 20, 100


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


class Log:
    """The progress bar and the log of a run. Every rank makes each call, and rank 0 prints.

    `tokens` is the number in a step. `idle_bytes` is the process's memory without the model, which a CPU's
    figure leaves out.
    """

    def __init__(self, job: Job, plan: Plan, steps: int, tokens: int, idle_bytes: int) -> None:
        self._job = job
        self._device, self._plan, self._steps, self._tokens = job.device, plan, steps, tokens
        self._console = Console(
            stderr=True, quiet=job.rank != 0, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        columns = (
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(True, True),
        )
        self._bar = progress.Progress(
            *columns, "{task.description}", console=self._console, refresh_per_second=2
        )
        self._task = self._bar.add_task("", total=steps)
        self._idle_bytes, self._peak = idle_bytes, 0
        self._seconds: list[float] = []
        self._shown = 0  # How many of those steps earlier lines have covered.

    def say(self, text: str) -> None:
        self._console.print(text)

    @contextlib.contextmanager
    def running(self, done: int) -> Iterator[None]:
        """Shows the progress bar, starting from `done` steps."""
        self._bar.reset(self._task, completed=done)
        with self._bar:
            yield

    def step(self, step: int, loss: float, rate: float, seconds: float) -> None:
        """Records a step. For the first, the last and every few steps, it also prints a line."""
        self._seconds.append(seconds)
        self._bar.update(self._task, advance=1, description=f"loss {loss:.4f}")
        gap = min(math.ceil(self._steps / _LINES_SHOWN), _LONGEST_GAP)
        if self._shown and step != self._steps and step % gap:
            return
        speed = self._tokens / statistics.fmean(self._seconds[self._shown :])
        self._shown = len(self._seconds)
        self._peak = max(self._peak, *self._job.all_gather_object(self._memory()))
        self.say(
            f"{self._label(step)}  loss {loss:.4f}  lr {rate:.2e}  "
            f"{speed:,.0f} tokens/s (predicted {self._tokens / self._plan.step_time:,.0f})  "
            f"memory {size(self._peak)} (predicted {size(self._plan.peak_memory)})"
        )

    def evaluation(self, step: int, loss: float) -> None:
        self.say(f"{self._label(step)}  evaluation loss {loss:.4f}")

    def figures(self) -> dict[str, Any]:
        """Returns the measured and predicted figures of `--json`.

        The first step is a warm-up, and counts only if it is the only one. If no step ran, the measured
        figures are None.
        """
        seconds = statistics.fmean(self._seconds[1:] or self._seconds) if self._seconds else None
        predicted = self._plan.step_time if self._plan.is_predicted else None
        return {
            "step_time": seconds,
            "tokens_per_second": seconds and self._tokens / seconds,
            "peak_memory": self._peak if seconds else None,
            "predicted": {
                "step_time": predicted,
                "tokens_per_second": predicted and self._tokens / predicted,
                "peak_memory": self._plan.peak_memory,
            },
        }

    def _label(self, step: int) -> str:
        return f"step {step:>{len(str(self._steps))}}"

    def _memory(self) -> int:
        """Returns this rank's peak memory so far."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resident_bytes() - self._idle_bytes  # The allocator keeps what is freed, so this is a peak.
