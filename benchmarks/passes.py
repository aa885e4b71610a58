"""What each pass and option does to a step's time and memory, and how small a step can be made."""

from typing import Any

import click

from benchmarks import flags
from benchmarks.modes import LAYOUTS, fsdp2, ours
from benchmarks.ratios import MIB, Ratio, show
from benchmarks.timing import Effort, Trainer, check_losses, on_gloo_ranks, race
from benchmarks.workload import SHAPES, TINY, Shape
from meshwright.passes import STANDARD

BASE = "standard"
CHANGES: dict[str, dict[str, Any]] = {
    **{f"no-{name}": {"passes": [other for other in STANDARD if other != name]} for name in STANDARD},
    "compile": {"passes": [*STANDARD, "compile"]},
    "microbatches=4": {"microbatches": 4},
    "recompute=selective": {"recompute": "selective"},
    "recompute=full": {"recompute": "full"},
    "precision=bf16": {"precision": "bf16"},
    "zero=2": {"zero": 2},
}
# The limit given to recompute="auto", as a share of the peak measured without recomputation.
LIMIT_SHARE = 0.75


def applies(change: dict[str, Any], shape: Shape, layout: str) -> bool:
    mesh = LAYOUTS[layout]["mesh"]
    rows = shape.batch if layout == "tp" else shape.batch // len(mesh)
    return change.get("microbatches", 1) <= rows and ("zero" not in change or "dp" in mesh)


def gains(shape: Shape, layout: str, names: list[str], effort: Effort) -> list[Ratio]:
    shape = shape._replace(has_biases=True)  # Or fuse_bias would have nothing to do.
    changes = {name: CHANGES[name] for name in names if applies(CHANGES[name], shape, layout)}
    trainers = {
        name: Trainer(ours(**LAYOUTS[layout] | {"recompute": "none", "passes": STANDARD} | change), shape)
        for name, change in ({BASE: {}} | changes).items()
    }
    check_losses(trainers, frozenset(name for name, change in changes.items() if "precision" in change))
    results = race(trainers, effort)
    case = f"{layout}, {shape}, with biases"
    return [Ratio(case, name, BASE, results[name], results[BASE]) for name in changes]


def memory_bars(shape: Shape, effort: Effort) -> list[Ratio]:
    none = Trainer(ours(**LAYOUTS["fsdp"], recompute="none"), shape)
    limit = int(LIMIT_SHARE * none.peak_bytes)
    auto = Trainer(ours(**LAYOUTS["fsdp"], recompute="auto", memory_limit=limit), shape)
    trainers = {"FSDP2": Trainer(fsdp2, shape), "none": none, "auto": auto}
    check_losses(trainers)
    results, case = race(trainers, effort), f"fsdp, {shape}"
    verdict = f"{'within' if auto.peak_bytes <= limit else 'OVER'} a limit of {limit / MIB:.0f} MiB"
    return [
        Ratio(case, "recompute=none", "FSDP2", results["none"], results["FSDP2"]),
        Ratio(case, f"recompute=auto, {verdict}", "recompute=none", results["auto"], results["none"]),
    ]


def compare(
    parts: list[str], shapes: list[Shape], memory_shape: Shape, layout: str, names: list[str], effort: Effort
) -> list[Ratio]:
    ratios = []
    for shape in shapes if "gains" in parts else ():
        ratios += gains(shape, layout, names, effort)
    return ratios + (memory_bars(memory_shape, effort) if "memory" in parts else [])


@click.command(help=f"{__doc__} Changes that a shape or a layout leaves no room for get no row.")
@flags.some_of("--parts", ("gains", "memory"))
@flags.shapes("compute")
@click.option("--layout", type=click.Choice(LAYOUTS), default="dp", show_default=True)
@flags.some_of("--changes", CHANGES)
@flags.rounds(3)
@flags.steps(2)
@flags.quick
@flags.as_json
def main(
    parts: list[str],
    shapes: list[Shape],
    layout: str,
    changes: list[str],
    rounds: int,
    steps: int,
    quick: bool,
    as_json: bool,
) -> None:
    memory_shape = SHAPES["activations"]
    if quick:
        shapes, memory_shape, rounds, steps = [TINY], TINY._replace(length=256), 1, 1
    show(on_gloo_ranks(compare, parts, shapes, memory_shape, layout, changes, Effort(rounds, steps)), as_json)


if __name__ == "__main__":
    main()
