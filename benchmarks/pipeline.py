"""Our pipelined step beside `torch.distributed.pipelining`, with the same cut and schedule."""

from types import SimpleNamespace
from typing import Any

import click
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import meshwright as mw
from benchmarks import flags
from benchmarks.modes import RANKS, Mode, ours
from benchmarks.ratios import Ratio, show
from benchmarks.timing import Effort, Trainer, check_losses, on_gloo_ranks, race
from benchmarks.workload import TINY, Batch, Shape
from meshwright.schedules import default_chunks, make_schedule

MICROBATCHES = 4
PEERS = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zero-bubble-v": pipelining.ScheduleZBVZeroBubble,
}


class HandCut(nn.Module):
    """One stage of a Llama, as a user of the peer writes it."""

    def __init__(self, llama: Any, stage: int, stages: int) -> None:
        super().__init__()
        inner, each = llama.model, len(llama.model.layers) // stages
        self.rotary, self.layers = inner.rotary_emb, inner.layers[stage * each : (stage + 1) * each]
        self.embed = inner.embed_tokens if stage == 0 else nn.Identity()
        self.head = nn.Sequential(inner.norm, llama.lm_head) if stage == stages - 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(x)
        angles = self.rotary(hidden, torch.arange(hidden.shape[1])[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=angles)
        return self.head(hidden)


def _loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    shifted = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    return nn.functional.cross_entropy(logits.flatten(0, 1), shifted.flatten())


class Peer(nn.Module):
    def __init__(self, llama: nn.Module, name: str) -> None:
        super().__init__()
        homes = make_schedule(name, RANKS, default_chunks(name), MICROBATCHES).homes
        own = [stage for stage, home in enumerate(homes) if home == dist.get_rank()]
        self._is_first, self._is_last = 0 in own, len(homes) - 1 in own
        self.parts = nn.ModuleList(HandCut(llama, stage, len(homes)) for stage in own)
        stages = [
            pipelining.PipelineStage(part, stage, len(homes), torch.device("cpu"))
            for part, stage in zip(self.parts, own)
        ]
        takes_one = issubclass(PEERS[name], pipelining.schedules.PipelineScheduleSingle)
        self._schedule = PEERS[name](stages[0] if takes_one else stages, MICROBATCHES, loss_fn=_loss)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> SimpleNamespace:
        losses: list[torch.Tensor] = []
        wanted = {"target": labels, "losses": losses} if self._is_last else {}
        self._schedule.step(*[input_ids] * self._is_first, return_outputs=False, **wanted)
        # The trainer averages the ranks' losses, and only the last stage has any.
        loss = RANKS * sum(each.item() for each in losses) / MICROBATCHES
        return SimpleNamespace(loss=torch.tensor(loss, requires_grad=True))


def peer(name: str) -> Mode:
    def build(model: nn.Module, batch: Batch) -> tuple[nn.Module, Batch]:
        return Peer(model, name), batch

    return build


def pipelined(name: str, shape: Shape, microbatches: int = MICROBATCHES) -> Mode:
    count = RANKS * default_chunks(name)
    stages = {f"model.layers.{layer}": layer * count // shape.layers for layer in range(shape.layers)}
    return ours(
        mesh=mw.Mesh(pp=RANKS), schedule=name, microbatches=microbatches, stages=stages, compile=False
    )


def compare(shape: Shape, names: list[str], effort: Effort) -> list[Ratio]:
    ratios = []
    for name in names:
        trainers = {"ours": Trainer(pipelined(name, shape), shape), "peer": Trainer(peer(name), shape)}
        check_losses(trainers)
        results = race(trainers, effort)
        ratios.append(Ratio(str(shape), name, PEERS[name].__name__, results["ours"], results["peer"]))
    return ratios


def growth(shape: Shape) -> list[Ratio]:
    """Microbatches of one row each, so that only their number changes."""
    ratios = []
    for name in ("1f1b", "gpipe"):
        sizes = {count: shape._replace(batch=count) for count in (4, 16)}
        trainers = {str(count): Trainer(pipelined(name, own, count), own) for count, own in sizes.items()}
        results = race(trainers, Effort(1, 1))
        ratios.append(Ratio("more microbatches", f"{name}, 16", f"{name}, 4", results["16"], results["4"]))
    return ratios


def _run(shape: Shape, names: list[str], effort: Effort, is_quick: bool) -> list[Ratio]:
    return compare(shape, names, effort) + growth(shape if is_quick else Shape(128, 512, 4, vocabulary=512))


@click.command(help=__doc__)
@flags.some_of("--schedules", PEERS)
@flags.rounds(3)
@flags.steps(3)
@flags.quick
@flags.as_json
def main(schedules: list[str], rounds: int, steps: int, quick: bool, as_json: bool) -> None:
    shape, effort = (
        (TINY._replace(layers=4), Effort(1, 1)) if quick else (Shape(512, 128, 8), Effort(rounds, steps))
    )
    show(on_gloo_ranks(_run, shape, schedules, effort, quick), as_json)


if __name__ == "__main__":
    main()
