"""Times training steps on a GPU, each mode in a process of its own."""

import contextlib
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from typing import Any

import click
import psutil
import torch
from torch import nn

from benchmarks.ratios import Ratio
from benchmarks.timing import WARM_UP_STEPS, Result
from benchmarks.workload import Batch
from tests import rig

profile_flag = click.option("--profile", is_flag=True, help="List the dearest kernels on standard error.")
_KERNELS_SHOWN = 22

# What was measured, and what our plan predicted. A peer has no prediction.
Outcome = tuple[Result, Result | None]


def step_of(model: nn.Module, batch: Batch) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def ratios_of(case: str, ours: Outcome, peers: Mapping[str, Outcome], mode: str = "ours") -> list[Ratio]:
    measured, predicted = ours
    against_peers = [Ratio(case, mode, name, measured, outcome[0]) for name, outcome in peers.items()]
    return [*against_peers, Ratio(case, "predicted", mode, predicted, measured)]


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


def compile_blocks(model: nn.Module) -> nn.Module:
    """As an expert would: each repeated block by itself, so that equal ones are compiled once."""
    for blocks in model.modules():
        for block in blocks if isinstance(blocks, nn.ModuleList) else ():
            block.compile()
    return model


def device_name() -> str:
    if not torch.cuda.is_available():
        return "the CPU"
    return "the test rig, which is NOT A GPU" if rig.is_active() else torch.cuda.get_device_name()


def in_new_process(function: Callable[..., Any], *arguments: Any, seconds: float | None = None) -> Any:
    """So that each mode has the GPU's memory to itself. Raises `TimeoutError` after `seconds`."""
    # A server imports once and forks them, so no import may start CUDA by asking whether it is there.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.modes", "transformers.modeling_utils", "meshwright.api"])
    with ProcessPoolExecutor(1, context) as pool:
        worker = pool.submit(os.getpid).result()
        try:
            return pool.submit(function, *arguments).result(seconds)
        except (TimeoutError, KeyboardInterrupt):
            kill_with_children(worker)
            raise


def kill_with_children(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (parent := psutil.Process(pid), *parent.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
