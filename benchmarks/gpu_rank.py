"""Rank 0 of Llama-3 8B on fsdp=8 beside FSDP2, on one GPU, with communication faked."""

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import click
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing._internal.distributed.fake_pg import FakeStore

import meshwright as mw
from benchmarks import flags, memory
from benchmarks.contest import WARM_UP_STEPS, Result
from benchmarks.modes import fsdp2, ours
from benchmarks.ratios import Ratio, show
from benchmarks.workload import TINY, Batch
from meshwright.cli.shapes import SHAPES
from meshwright.passes import STANDARD

RANKS = 8
MODEL, LENGTH = "llama3-8b", 4096


@contextlib.contextmanager
def as_first_rank() -> Iterator[None]:
    """The fake backend delivers nothing, so where ranks compare checksums, the others echo this one."""

    def echo_object(gathered: list[Any], own: Any) -> None:
        gathered[:] = [own] * RANKS

    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    with (
        mock.patch("torch.distributed.all_gather_object", echo_object),
        mock.patch("meshwright.training.module.gather_numbers", lambda _rank, own: [own] * RANKS),
    ):
        yield
    dist.destroy_process_group()


def workload(quick: bool) -> tuple[nn.Module, Batch]:
    """The whole model is built on the device, and sharding then frees all but this rank's part."""
    if quick:
        return TINY.model(), TINY._replace(batch=RANKS).tokens()
    config = transformers.AutoConfig.for_model(**SHAPES[MODEL] | {"use_cache": False})
    with torch.device("cuda"):
        ids = torch.randint(config.vocab_size, (RANKS, LENGTH))
        return transformers.LlamaForCausalLM(config).train(), {"input_ids": ids, "labels": ids.clone()}


def parallelized(model: nn.Module, batch: Batch, is_ours: bool, compiled: bool) -> tuple[nn.Module, Batch]:
    if is_ours:
        passes = [*STANDARD, "compile"] if compiled else list(STANDARD)
        return ours(mesh=mw.Mesh(fsdp=RANKS), precision="bf16", recompute="none", passes=passes)(model, batch)
    if compiled:
        for layer in model.model.layers:
            layer.compile()
    return fsdp2(model, batch, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))


def measure(is_ours: bool, compiled: bool, steps: int, quick: bool) -> Result:
    with as_first_rank():
        model, batch = parallelized(*workload(quick), is_ours, compiled)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def timed_step() -> float:
            start = time.perf_counter()
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if not quick:
                torch.cuda.synchronize()
            return time.perf_counter() - start

        for _ in range(WARM_UP_STEPS):
            timed_step()
        if quick:
            return Result(timed_step(), memory.peak_of(timed_step, memory.Census([]).survivors()).nbytes)
        torch.cuda.reset_peak_memory_stats()
        seconds = statistics.median(timed_step() for _ in range(steps))
        return Result(seconds, torch.cuda.max_memory_allocated())


def in_new_process(*arguments: Any) -> Result:
    """So that each mode has the GPU's memory to itself."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


@click.command(help=f"{__doc__} --quick runs on the CPU.")
@flags.some_of("--modes", ("eager", "compiled"))
@flags.steps(5)
@flags.quick
@flags.as_json
def main(modes: list[str], steps: int, quick: bool, as_json: bool) -> None:
    if not quick and not torch.cuda.is_available():
        raise click.ClickException(
            "This needs a CUDA GPU of 80 GB or more. --quick is a smoke test on the CPU."
        )
    subject = f"a tiny Llama, {TINY.length}" if quick else f"{MODEL}, {LENGTH}"
    case = f"{subject} tokens a rank, fsdp={RANKS}, on {'the CPU' if quick else torch.cuda.get_device_name()}"
    ratios = []
    for mode in modes:
        own, peer = (in_new_process(is_ours, mode == "compiled", steps, quick) for is_ours in (True, False))
        ratios.append(Ratio(case, mode, f"FSDP2, {mode}", own, peer))
    show(ratios, as_json)


if __name__ == "__main__":
    main()
