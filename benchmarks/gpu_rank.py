"""Rank 0 of Llama-3 8B on fsdp=8 beside FSDP2, on one GPU, with communication faked."""

import contextlib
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
from benchmarks.contest import Result
from benchmarks.gpu_timing import in_new_process, measure, profile_flag, step_of
from benchmarks.modes import fsdp2, ours
from benchmarks.ratios import Ratio, show
from benchmarks.workload import TINY, Batch
from meshwright.cli.shapes import SHAPES
from meshwright.passes import STANDARD

RANKS = 8
MODEL, LENGTH = "llama3-8b", 4096


@contextlib.contextmanager
def as_first_rank() -> Iterator[None]:
    """The fake backend sends nothing, and answers a gather with copies of this rank's piece."""
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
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
        return ours(
            mesh=mw.Mesh(fsdp=RANKS),
            precision="bf16",
            recompute="none",
            optimizer="fused_adamw",
            passes=passes,
        )(model, batch)
    if compiled:
        for layer in model.model.layers:
            layer.compile()
    return fsdp2(model, batch, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))


def run(
    is_ours: bool, compiled: bool, steps: int, quick: bool, profile: bool
) -> tuple[Result, Result | None]:
    """What was measured, and what our plan predicted, less the communication that is faked."""
    with as_first_rank():
        model, batch = parallelized(*workload(quick), is_ours, compiled)
        step, predicted = step_of(model, batch), None
        if is_ours:
            plan = model.plan
            predicted = Result(plan.step_time - plan.prediction.time["communication"], plan.peak_memory)
        if not quick:
            return measure(step, steps, profile), predicted
        seconds = min(timeit.repeat(step, number=1, repeat=steps))
        return Result(seconds, memory.peak_of(step, memory.Census([]).survivors()).nbytes), predicted


@click.command(help=f"{__doc__} --quick runs on the CPU.")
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
    subject = f"a tiny Llama, {TINY.length}" if quick else f"{MODEL}, {LENGTH}"
    case = f"{subject} tokens a rank, fsdp={RANKS}, on {'the CPU' if quick else torch.cuda.get_device_name()}"
    ratios = []
    for mode in modes:
        (own, predicted), (peer, _) = (
            in_new_process(run, is_ours, mode == "compiled", steps, quick, profile)
            for is_ours in (True, False)
        )
        ratios.append(Ratio(case, mode, f"FSDP2, {mode}", own, peer))
        ratios.append(Ratio(case, f"{mode}, predicted", mode, predicted, own))
    show(ratios, as_json)


if __name__ == "__main__":
    main()
