"""The eager executor beside its peers: a step, a step with one uncaptured module, and `generate`."""

import statistics
import time
import warnings
from typing import Any

import click
import torch
import torch.distributed as dist
from torch import nn

from benchmarks import flags
from benchmarks.modes import LAYOUTS, PEERS, Mode, fsdp2, ours, own_rows, peer_of
from benchmarks.ratios import Ratio, show
from benchmarks.timing import Effort, Result, Trainer, check_losses, on_gloo_ranks, race
from benchmarks.workload import TINY, Batch, Shape
from meshwright.errors import EagerWarning

WORKS = ("step", "partly", "generate")
PROMPT, NEW_TOKENS = 16, 64


class Guarded(nn.Module):
    """Skips a module whose input has overflowed. That is a branch on values, which capture cannot take."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.inner(x) if x.detach().abs().max() < 1e4 else x


def with_one_guarded(mode: Mode) -> Mode:
    def guarded(model: Any, batch: Batch) -> tuple[nn.Module, Batch]:
        layer = model.model.layers[1]
        layer.mlp = Guarded(layer.mlp)
        with warnings.catch_warnings(action="ignore", category=EagerWarning):
            return mode(model, batch)

    return guarded


def steps_beside(shape: Shape, modes: dict[str, Mode], effort: Effort) -> Ratio:
    """The first of two modes over the second."""
    trainers = {name: Trainer(mode, shape) for name, mode in modes.items()}
    check_losses(trainers)
    return Ratio(str(shape), *modes, *race(trainers, effort).values())


def generation(shape: Shape, effort: Effort) -> Ratio:
    """Greedy decoding. Under FSDP2 each rank decodes its own rows, so both share them out."""
    prompts = {"input_ids": shape.tokens()["input_ids"][:, :PROMPT]}
    parallel, _ = ours(**LAYOUTS["fsdp"], compile=False)(shape.model(), shape.tokens())
    runs = {"generate": (parallel, prompts), "FSDP2": fsdp2(shape.model(), prompts)}
    settings = {
        "max_new_tokens": NEW_TOKENS,
        "min_new_tokens": NEW_TOKENS,
        "use_cache": True,
        "pad_token_id": 0,
    }
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    tokens = {}
    for _ in range(effort.rounds):
        for name, (model, given) in runs.items():
            dist.barrier()
            start = time.perf_counter()
            tokens[name] = model.eval().generate(**given, **settings)
            seconds[name].append(time.perf_counter() - start)
    if not torch.equal(own_rows({"ids": tokens["generate"]})["ids"], tokens["FSDP2"]):
        raise AssertionError("The two generate different tokens.")
    return Ratio(str(shape), *runs, *(Result(statistics.median(seconds[name]), 0) for name in runs))


def compare(shapes: list[Shape], works: list[str], effort: Effort) -> list[Ratio]:
    ratios = []
    for shape in shapes:
        for name in ("fsdp", "tp") if "step" in works else ():
            modes = {f"eager {name}": ours(**LAYOUTS[name], eager=True), peer_of(name): PEERS[peer_of(name)]}
            ratios.append(steps_beside(shape, modes, effort))
        if "partly" in works:
            compiled = ours(**LAYOUTS["fsdp"])
            modes = {"one module eager": with_one_guarded(compiled), "captured": compiled}
            ratios.append(steps_beside(shape, modes, effort))
        if "generate" in works:
            ratios.append(generation(shape, effort))
    return ratios


@click.command(help=__doc__)
@flags.shapes("compute", "weights")
@flags.some_of("--works", WORKS)
@flags.rounds(3)
@flags.steps(3)
@flags.quick
@flags.as_json
def main(shapes: list[Shape], works: list[str], rounds: int, steps: int, quick: bool, as_json: bool) -> None:
    if quick:
        shapes, rounds, steps = [TINY], 1, 1
    show(on_gloo_ranks(compare, shapes, works, Effort(rounds, steps)), as_json)


if __name__ == "__main__":
    main()
