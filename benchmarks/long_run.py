"""Memory and captures over 500 steps of random lengths, on two ranks.

python -m benchmarks.long_run
"""

import statistics
import time
from unittest import mock

import click
import psutil
import torch
import torch.distributed as dist

import meshwright as mw
from benchmarks.tables import markdown
from benchmarks.workload import Shape
from meshwright.cli.launch import run_on_ranks
from meshwright.training import step_cache as step_cache

RANKS, STEPS, SETTLED = 2, 500, 100
SHAPE = Shape(hidden=64, length=96, batch=4, layers=2, vocabulary=64)


def random_batch() -> dict[str, torch.Tensor]:
    lengths = torch.randint(2, SHAPE.length + 1, (SHAPE.batch, 1))
    mask = torch.arange(lengths.max()) < lengths
    ids = torch.randint(SHAPE.vocabulary, mask.shape)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def measure(axis: str) -> dict[str, str]:
    model = mw.parallelize(SHAPE.model(), random_batch(), mesh=mw.Mesh(**{axis: RANKS}), search=False)
    optimizer, resident, seconds, captures = torch.optim.AdamW(model.parameters()), [], [], []
    with mock.patch.object(step_cache, "capture_step", wraps=step_cache.capture_step) as capture:
        for step in range(1, STEPS + 1):
            before, start = capture.call_count, time.process_time()
            model(**random_batch()).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.process_time() - start)
            resident.append(psutil.Process().memory_info().rss)
            captures += [step] * (capture.call_count - before)
    growths = [0.0] * RANKS
    dist.all_gather_object(growths, max(resident) - max(resident[:SETTLED]))
    # Steps 4, 8, 16 and so on also trace the model again.
    checked = [took for step, took in enumerate(seconds, 1) if step > 3 and step.bit_count() == 1]
    others = [took for step, took in enumerate(seconds, 1) if step > 3 and step.bit_count() > 1]
    return {
        "Mesh": f"`{axis}={RANKS}`",
        f"Resident after {SETTLED} steps": f"{max(resident[:SETTLED]) / 2**20:.0f} MiB",
        f"Most growth by step {STEPS}": f"{max(growths) / 2**20:.1f} MiB",
        "Steps that captured": ", ".join(map(str, captures)) or "None",
        "Slowest step that traces again": f"{max(checked):.2f} s",
        "Slowest other after the third, to the median": f"{max(others) / statistics.median(seconds):.1f}",
    }


def measure_all() -> list[dict[str, str]]:
    return [measure(axis) for axis in ("fsdp", "pp")]


@click.command(help=__doc__)
def main() -> None:
    print(markdown(run_on_ranks(measure_all, RANKS)))


if __name__ == "__main__":
    main()
