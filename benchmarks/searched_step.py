"""Our step with no hints and no mesh, beside the fastest of DDP, FSDP2 and DTensor tensor parallelism."""

import statistics

import click

from benchmarks import flags
from benchmarks.contest import Effort, Trainer, check_losses, on_gloo_ranks, race
from benchmarks.modes import PEERS, ours
from benchmarks.ratios import Ratio, show
from benchmarks.workload import TINY, Shape


def compare(shapes: list[Shape], effort: Effort) -> list[Ratio]:
    ratios = []
    for shape in shapes:
        trainers = {name: Trainer(mode, shape) for name, mode in {**PEERS, "ours": ours(search=True)}.items()}
        check_losses(trainers)
        results, plan = race(trainers, effort), trainers["ours"].model.plan
        best, options = min(PEERS, key=lambda name: results[name].seconds), plan.options
        chosen = f"{plan.mesh}, zero={options.zero}, {options.microbatches} x {options.schedule}"
        ratios.append(
            Ratio(
                str(shape),
                f"{chosen}, predicted {plan.step_time * 1e3:.0f} ms",
                best,
                results["ours"],
                results[best],
            )
        )
    return ratios


@click.command(help=__doc__)
@flags.shapes("compute", "weights", "activations", "768x32x4")
@flags.rounds(10)  # Three cannot tell 1.05 from 1 on a shared machine.
@flags.steps(3)
@flags.quick
@flags.as_json
def main(shapes: list[Shape], rounds: int, steps: int, quick: bool, as_json: bool) -> None:
    if quick:
        shapes, rounds, steps = [TINY], 1, 1
    ratios = on_gloo_ranks(compare, shapes, Effort(rounds, steps))
    show(ratios, as_json)
    click.echo(f"\nGeometric mean: {statistics.geometric_mean(ratio.time for ratio in ratios):.2f}", err=True)


if __name__ == "__main__":
    main()
