"""Counts kernels, collectives and host waits on the test rig, with default options. These are not timings."""

import json
import os
import sys
from collections.abc import Callable

import click
import torch
import transformers
from torch import nn

import meshwright as mw
from benchmarks import flags
from benchmarks.gpu_rank import RANKS, as_first_rank
from benchmarks.tables import markdown
from benchmarks.workload import TINY, Batch
from meshwright.cli.launch import run_on_ranks
from meshwright.cli.shapes import SHAPES
from tests import rig
from tests.rig import Counts, counting

VOCABULARY, LENGTH, DEPTHS = 256, 16, (2, 3)
WAITING_AXES = ("fsdp", "pp", "cp")

# A measure's name, its value, and what it is made of.
Figure = tuple[str, float, dict[str, int]]


def counts_of_step(model: nn.Module, batch: Batch) -> Counts:
    """Counts a forward and backward, after two in which everything is compiled and cached."""
    for _ in range(3):
        model.zero_grad()
        with counting() as counts:
            model(**batch).loss.backward()
    return counts


def llama_layer() -> list[Figure]:
    """What one more layer adds. It has its true width, since bucket sizes depend on that."""
    from tests.rig.inductor import without_values

    def counts(layers: int) -> Counts:
        sizes = {"num_hidden_layers": layers, "vocab_size": VOCABULARY, "use_cache": False}
        model = transformers.LlamaForCausalLM(
            transformers.AutoConfig.for_model(**SHAPES["llama3-1b"] | sizes)
        )
        ids = torch.randint(VOCABULARY, (RANKS, LENGTH), device="cuda")
        batch, mesh = {"input_ids": ids, "labels": ids.clone()}, mw.Mesh(fsdp=RANKS)
        model = mw.parallelize(model.cuda(), batch, mesh=mesh, precision="bf16", search=False)
        return counts_of_step(model, batch)

    with as_first_rank(), without_values():
        shallow, deep = map(counts, DEPTHS)
    figures = []
    for kind in ("kernels", "collectives"):
        added = getattr(deep, kind)
        added.subtract(getattr(shallow, kind))
        parts = {name: count for name, count in added.items() if count}
        figures.append((f"{kind.capitalize()} for a Llama layer under fsdp", added.total(), parts))
    return figures


def _host_waits_on_this_rank() -> list[Figure]:
    batch = TINY.tokens()
    mask = torch.arange(TINY.length) < TINY.length - 2 * torch.arange(TINY.batch)[:, None]
    batch |= {"attention_mask": mask.long(), "labels": batch["labels"].masked_fill(~mask, -100)}
    figures = []
    for axis in WAITING_AXES:
        model = mw.parallelize(TINY.model(), batch, mesh=mw.Mesh(**{axis: 2}), search=False)
        own, everyones = counts_of_step(model, batch).host_waits, [None, None]
        torch.distributed.all_gather_object(everyones, own)
        most = max(everyones, key=lambda waits: waits.total())
        figures.append((f"Host waits a step under {axis}", most.total(), dict(most)))
    return figures


def host_waits() -> list[Figure]:
    """On the rank that waits most of two, with a padded batch on the host."""
    return run_on_ranks(_host_waits_on_this_rank, 2)


def resnet() -> list[Figure]:
    from tests.rig.inductor import without_values

    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)).cuda()
    batch = {"pixel_values": torch.randn(2, 3, 64, 64).cuda(), "labels": torch.randint(1000, (2,)).cuda()}
    eager = counts_of_step(model.train(), batch).kernels.total()
    with without_values():
        ours = counts_of_step(mw.parallelize(model, batch, search=False), batch).kernels
    parts = {"ours": ours.total(), "eager": eager, **dict(ours.most_common())}
    return [("ResNet-50's kernels over eager's", round(ours.total() / eager, 2), parts)]


MEASURES: dict[str, Callable[[], list[Figure]]] = {
    "layer": llama_layer,
    "waits": host_waits,
    "resnet": resnet,
}


@click.command(help=__doc__)
@flags.some_of("--measures", MEASURES)
@click.option("--parts", is_flag=True, help="List each count's ops, or the lines that wait.")
@flags.as_json
def main(measures: list[str], parts: bool, as_json: bool) -> None:
    if not rig.is_active():
        os.execve(sys.executable, sys.orig_argv, rig.environment())
    figures = [figure for name in measures for figure in MEASURES[name]()]
    if as_json:
        click.echo(json.dumps({name: {"count": count, "parts": of} for name, count, of in figures}, indent=2))
        return
    click.echo(
        markdown({"On the rig, which is no GPU": name, "Count": str(count)} for name, count, _ in figures)
    )
    for name, _, of in figures if parts else ():
        click.echo(f"\n{name}:\n" + "\n".join(f"{count:6} {part}" for part, count in of.items()))


if __name__ == "__main__":
    main()
