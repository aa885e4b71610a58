"""Rank 0 of Llama-3 8B on fsdp=8 beside FSDP2, on one GPU, with communication faked."""

import contextlib
import functools
import timeit
from collections.abc import Iterator

import click
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing._internal.distributed.fake_pg import FakeStore

import meshwright as mw
from benchmarks import flags, memory
from benchmarks.gpu_timing import (
    Outcome,
    compile_blocks,
    device_name,
    in_new_process,
    measure,
    profile_flag,
    ratios_of,
    step_of,
)
from benchmarks.modes import fsdp2, ours
from benchmarks.ratios import show
from benchmarks.timing import Result
from benchmarks.workload import TINY, Batch
from meshwright.cli.launch import run_on_ranks
from meshwright.cli.shapes import SHAPES
from meshwright.distributed.job import Job

RANKS = 8
MODEL, JOB_MODEL, LENGTH = "llama3-8b", "llama3-1b", 4096


@contextlib.contextmanager
def as_first_rank() -> Iterator[None]:
    """The fake backend sends nothing, and answers a gather with copies of this rank's piece."""
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    yield
    dist.destroy_process_group()


def workload(name: str, quick: bool) -> tuple[nn.Module, Batch]:
    """One row for each rank. The whole model is built on the device, and sharding frees the others' parts."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if quick:
        batch = TINY._replace(batch=dist.get_world_size()).tokens()
        return TINY.model().to(device), {key: x.to(device) for key, x in batch.items()}
    config = transformers.AutoConfig.for_model(**SHAPES[name] | {"use_cache": False})
    torch.manual_seed(0)
    with torch.device(device):
        ids = torch.randint(config.vocab_size, (dist.get_world_size(), LENGTH))
        return transformers.LlamaForCausalLM(config).train(), {"input_ids": ids, "labels": ids.clone()}


def parallelized(model: nn.Module, batch: Batch, is_ours: bool, compiled: bool) -> tuple[nn.Module, Batch]:
    if is_ours:
        options = {"precision": "bf16", "recompute": "none", "optimizer": "fused_adamw", "compile": compiled}
        return ours(mesh=mw.Mesh(fsdp=dist.get_world_size()), **options)(model, batch)
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    return fsdp2(compile_blocks(model) if compiled else model, batch, mp_policy=policy)


def run(is_ours: bool, compiled: bool, steps: int, quick: bool, profile: bool) -> Outcome:
    """The prediction leaves out the communication, which is faked."""
    with as_first_rank():
        model, batch = parallelized(*workload(MODEL, quick), is_ours, compiled)
        step, predicted = step_of(model, batch), None
        if is_ours:
            plan = model.plan
            predicted = Result(plan.step_time - plan.prediction.time["communication"], plan.peak_memory)
        if torch.cuda.is_available():
            return measure(step, steps, profile), predicted
        seconds = min(timeit.repeat(step, number=1, repeat=steps))
        return Result(seconds, memory.peak_of(step, memory.Census([]).survivors()).nbytes), predicted


def _rank_of_job(is_ours: bool, steps: int, quick: bool) -> Outcome:
    Job.join()
    model, batch = parallelized(*workload(JOB_MODEL, quick), is_ours, compiled=True)
    predicted = Result(model.plan.step_time, model.plan.peak_memory) if is_ours else None
    return measure(step_of(model, batch), steps, profile=False), predicted


def run_job(is_ours: bool, ranks: int, steps: int, quick: bool) -> Outcome:
    """Rank 0 of a real job over NCCL, with one GPU for each rank. The model is one that fits on two."""
    return run_on_ranks(functools.partial(_rank_of_job, is_ours, steps, quick), ranks)


def describe(name: str, ranks: int, quick: bool) -> str:
    return (
        f"{'a tiny Llama' if quick else name}, {TINY.length if quick else LENGTH} tokens a rank, fsdp={ranks}"
    )


@click.command(help=f"{__doc__} --quick also runs on the CPU.")
@flags.some_of("--modes", ("eager", "compiled"))
@flags.steps(5)
@flags.quick
@profile_flag
@flags.as_json
def main(modes: list[str], steps: int, quick: bool, profile: bool, as_json: bool) -> None:
    if not quick and not torch.cuda.is_available():
        raise click.ClickException(
            "This needs a CUDA GPU of 80 GB or more. --quick is a smoke test on the CPU."
        )
    case, ratios = f"{describe(MODEL, RANKS, quick)}, on {device_name()}", []
    for mode in modes:
        own, peer = (
            in_new_process(run, is_ours, mode == "compiled", steps, quick, profile)
            for is_ours in (True, False)
        )
        ratios += ratios_of(case, own, {f"FSDP2, {mode}": peer}, mode)
    show(ratios, as_json)


if __name__ == "__main__":
    main()
