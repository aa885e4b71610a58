"""A DPO step and a distillation step, each captured as one module, beside the same code under FSDP2."""

from types import SimpleNamespace
from typing import NamedTuple

import click
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks import flags
from benchmarks.modes import LAYOUTS, ours, own_rows
from benchmarks.ratios import Ratio, show
from benchmarks.timing import Effort, Trainer, check_losses, on_gloo_ranks, race
from benchmarks.workload import TINY, Batch, Shape

WORKS = ("dpo", "distillation")
BETA = 0.01  # With a larger one, the second loss is too near zero to compare.
SHAPE = Shape(hidden=256, length=256, batch=8, layers=2, vocabulary=128_000)


def log_probability(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
    logits = model(input_ids=ids).logits[:, :-1]
    return logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2))


class TwoModels(nn.Module):
    def __init__(self, policy: nn.Module, reference: nn.Module, work: str) -> None:
        super().__init__()
        self.policy, self.reference, self.work = policy, reference.requires_grad_(False), work

    def forward(self, pairs: torch.Tensor) -> SimpleNamespace:
        """`pairs` is `[pair, 2, length]`: each chosen answer, and the rejected one."""
        ids = pairs.flatten(0, 1)
        if self.work == "dpo":
            with torch.no_grad():
                theirs = log_probability(self.reference, ids)
            chosen, rejected = (log_probability(self.policy, ids) - theirs).view(-1, 2).unbind(1)
            return SimpleNamespace(loss=-F.logsigmoid(BETA * (chosen - rejected)).mean())
        with torch.no_grad():
            soft = self.reference(input_ids=ids).logits.log_softmax(-1)
        own = self.policy(input_ids=ids).logits.log_softmax(-1)
        return SimpleNamespace(loss=F.kl_div(own, soft, reduction="sum", log_target=True) / ids.numel())


class Job(NamedTuple):
    """What `Trainer` takes in place of a shape."""

    work: str
    shape: Shape

    def model(self) -> nn.Module:
        policy, reference = self.shape.model(), self.shape.model()
        with torch.no_grad():
            reference.lm_head.weight.mul_(3)
        return TwoModels(policy, reference, self.work)

    def tokens(self) -> Batch:
        return {"pairs": self.shape.tokens()["input_ids"].unflatten(0, (-1, 2))}


def fsdp2(model: nn.Module, batch: Batch) -> tuple[nn.Module, Batch]:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for each in (model.policy, model.reference):
        for module in (*each.model.layers, each.model.embed_tokens, each):
            fully_shard(module, mesh=mesh, reshard_after_forward=module is not model.policy)
    return model, own_rows(batch)


def compare(shape: Shape, works: list[str], effort: Effort) -> list[Ratio]:
    ratios = []
    for work in works:
        modes = {work: ours(**LAYOUTS["fsdp"]), "FSDP2": fsdp2}
        trainers = {name: Trainer(mode, Job(work, shape), fused=True) for name, mode in modes.items()}
        check_losses(trainers)
        ratios.append(
            Ratio(f"{shape}, vocabulary {shape.vocabulary}", *modes, *race(trainers, effort).values())
        )
    return ratios


@click.command(help=__doc__)
@flags.some_of("--works", WORKS)
@click.option("--length", default=SHAPE.length, show_default=True)
@flags.rounds(1)
@flags.steps(3)
@flags.quick
@flags.as_json
def main(works: list[str], length: int, rounds: int, steps: int, quick: bool, as_json: bool) -> None:
    shape, effort = (TINY, Effort(1, 1)) if quick else (SHAPE._replace(length=length), Effort(rounds, steps))
    show(on_gloo_ranks(compare, shape, works, effort), as_json)


if __name__ == "__main__":
    main()
