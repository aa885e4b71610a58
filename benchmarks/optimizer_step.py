"""`optimizer.step()` on sharded parameters, over its time on plain tensors of the shards' sizes."""

import statistics
import time
from typing import Any

import click
import torch

import meshwright as mw
from benchmarks import flags
from benchmarks.modes import LAYOUTS, RANKS, ours
from benchmarks.tables import markdown
from benchmarks.timing import on_gloo_ranks
from benchmarks.workload import TINY, Shape

MESHES = {"fsdp": LAYOUTS["fsdp"], "tp": LAYOUTS["tp"], "pp": {"mesh": mw.Mesh(pp=RANKS)}}
FORMS: dict[str, dict[str, Any]] = {
    "Plain": {"foreach": False},
    "Foreach": {"foreach": True},
    "Fused": {"fused": True},
}


def _seconds(optimizer: torch.optim.Optimizer) -> float:
    start = time.thread_time()
    optimizer.step()
    return time.thread_time() - start


def _plain_twin(parameter: Any) -> torch.nn.Parameter:
    twin = torch.nn.Parameter(parameter.detach().to_local().clone())
    twin.grad = parameter.grad.to_local().clone()
    return twin


def ratio(parameters: list[Any], form: dict[str, Any], steps: int) -> float:
    """The median over steps that take turns. The plain optimizer has only the shards that are not empty."""
    twins = [twin for twin in map(_plain_twin, parameters) if twin.numel()]
    optimizers = [torch.optim.AdamW(each, **form) for each in (parameters, twins)]
    turns = [[_seconds(optimizer) for optimizer in optimizers] for _ in range(steps + 1)]
    return statistics.median(sharded / plain for sharded, plain in turns[1:])


def compare(shapes: list[Shape], steps: int) -> list[dict[str, str]]:
    rows = []
    for shape in shapes:
        for name, options in MESHES.items():
            model, batch = ours(**options, compile=False)(shape.model(), shape.tokens())
            model(**batch).loss.backward()
            ratios = {form: ratio(list(model.parameters()), FORMS[form], steps) for form in FORMS}
            rows.append({"Shape": str(shape), "Mesh": name} | {k: f"{v:.2f}" for k, v in ratios.items()})
    return rows


@click.command(help=__doc__)
@flags.shapes("compute", "weights", "activations")
@flags.steps(15)
@flags.quick
def main(shapes: list[Shape], steps: int, quick: bool) -> None:
    print(markdown(on_gloo_ranks(compare, [TINY] if quick else shapes, 1 if quick else steps)))


if __name__ == "__main__":
    main()
