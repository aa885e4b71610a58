"""CPU time and memory to plan in bf16, in a new process with a cold cache, and the gain over the recipes."""

import concurrent.futures
import multiprocessing
import os
import resource
import tempfile
import time
from typing import NamedTuple

import click
import torch
import transformers

import meshwright as mw
import meshwright.api
from benchmarks import flags
from benchmarks.tables import markdown
from meshwright.cli.shapes import SHAPES


class Job(NamedTuple):
    shape: str
    rows: int
    cluster: str
    length: int = 8192
    mesh: dict[str, int] | None = None
    layers: int | None = None


JOBS = {
    "8b-given": Job("llama3-8b", 16, "8x8xH100", mesh={"a": 8, "b": 8}),
    "8b": Job("llama3-8b", 128, "8x8xH100"),
    "70b": Job("llama3-70b", 512, "64x8xH100"),
    "405b": Job("llama3-405b", 2048, "2048x8xH100"),
    "8b-devices": Job("llama3-8b", 1280, "80x8xH100"),
    "8b-few-layers": Job("llama3-8b", 128, "8x8xH100", layers=8),
    "8b-many-layers": Job("llama3-8b", 128, "8x8xH100", layers=80),
    "8b-320-layers": Job("llama3-8b", 128, "8x8xH100", layers=320),
    "8b-given-320-layers": Job("llama3-8b", 16, "8x8xH100", mesh={"a": 8, "b": 8}, layers=320),
    "mixtral": Job("mixtral-8x7b", 256, "8x8xH100", 4096),
    "deepseek": Job("deepseek-v3", 4096, "256x8xH100", 4096),
    "long": Job("llama3-8b", 8, "8x8xH100", 131072),
    "1b-pcie": Job("llama3-1b", 48, "1x6xRTX4090", 2048),
    "3b-ethernet": Job("llama3-3b", 96, "6x8xA100@100", 2048),
    "gpt2": Job("gpt2-small", 56, "1x7xA100", 1024),
}


def plan_once(job: Job) -> dict[str, str]:
    config = SHAPES[job.shape] | ({"num_hidden_layers": job.layers} if job.layers else {})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
        ids = torch.zeros(job.rows, job.length, dtype=torch.long)
    with tempfile.TemporaryDirectory() as os.environ["MESHWRIGHT_CACHE"]:
        start = time.process_time()
        mesh = job.mesh and mw.Mesh(**job.mesh)
        plan = mw.plan(
            model, {"input_ids": ids, "labels": ids}, cluster=job.cluster, mesh=mesh, precision="bf16"
        )
        seconds = time.process_time() - start
    fitting = [baseline for baseline in plan.rivals if baseline.fits]
    best = min(fitting, key=lambda baseline: baseline.step_time, default=None)
    layers = f", {job.layers} layers" if job.layers else ""
    return {
        "Job": f"{job.shape}{layers}, {job.rows} x {job.length}, {job.cluster}",
        "CPU s": f"{seconds:.1f}",
        "GB": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f}",
        "Plan": described(plan),
        "Step": f"{plan.step_time:.3g} s",
        "Ratio to the best recipe": f"{plan.step_time / best.step_time:.2f} ({best.name})"
        if best
        else "None fits",
    }


def described(plan: mw.Plan) -> str:
    options = plan.options
    parts = [f"{axis}={size}" for axis, size in zip(plan.mesh.axes, plan.mesh.shape)]
    if options.zero:
        parts.append(f"zero={options.zero}")
    if plan.mesh.pp_size > 1:
        parts.append(options.schedule)
    if options.microbatches > 1:
        parts.append(f"{options.microbatches} microbatches")
    if "keep_gathered" in plan.passes:
        parts.append("weights kept gathered")
    return ", ".join(parts)


@click.command(help=__doc__)
@flags.some_of("--jobs", JOBS)
def main(jobs: list[str]) -> None:
    context, rows = multiprocessing.get_context("fork"), []
    for name in jobs:
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            rows.append(pool.submit(plan_once, JOBS[name]).result())
        click.echo(rows[-1], err=True)
    print(markdown(rows))


if __name__ == "__main__":
    main()
