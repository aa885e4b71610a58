"""Times training steps on a GPU, each mode in a process of its own."""

import multiprocessing
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from typing import Any

import click
import torch
from torch import nn

from benchmarks.contest import WARM_UP_STEPS, Result
from benchmarks.workload import Batch

profile_flag = click.option("--profile", is_flag=True, help="List the dearest kernels on standard error.")
_KERNELS_SHOWN = 22


def step_of(model: nn.Module, batch: Batch) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(step: Callable[[], None], steps: int, profile: bool) -> Result:
    """The host may run ahead, as it does in a training loop, so a step that waits for the GPU pays for it."""
    for _ in range(WARM_UP_STEPS):
        step()
    torch.cuda.reset_peak_memory_stats()
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(steps + 1)]
    for end in ends:
        step()
        end.record()
    torch.cuda.synchronize()
    seconds = statistics.median(start.elapsed_time(end) for start, end in pairwise(ends)) / 1e3
    result = Result(seconds, torch.cuda.max_memory_allocated())
    if profile:
        _list_kernels(step, result)
    return result


def _list_kernels(step: Callable[[], None], result: Result) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    busy = sum(kernel.self_device_time_total for kernel in kernels)
    print(f"{result}: kernels take {busy / 1e3:.1f} ms", file=sys.stderr)
    for kernel in kernels[:_KERNELS_SHOWN]:
        name = kernel.key.replace("at::native::", "").replace("(anonymous namespace)::", "")
        print(f"{kernel.self_device_time_total / 1e3:8.1f} ms {kernel.count:5} {name[:150]}", file=sys.stderr)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that each mode has the GPU's memory to itself. The server that forks them imports once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.modes", "transformers.modeling_utils", "meshwright.api"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()
