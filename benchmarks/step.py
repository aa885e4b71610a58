"""Our training step beside DDP, FSDP2 and DTensor tensor parallelism, with nothing compiled."""

import click

from benchmarks import flags
from benchmarks.modes import OURS, PEERS, ours, peer_of
from benchmarks.ratios import Ratio, show
from benchmarks.timing import Effort, Result, Trainer, check_losses, on_gloo_ranks, race
from benchmarks.workload import TINY, Shape


def measure(shape: Shape, names: list[str], effort: Effort) -> dict[str, Result]:
    modes = {peer: PEERS[peer] for peer in map(peer_of, names)} | {
        name: ours(**OURS[name], compile=False) for name in names
    }
    trainers = {name: Trainer(mode, shape) for name, mode in modes.items()}
    check_losses(trainers, frozenset(name for name in names if OURS[name].get("precision")))
    return race(trainers, effort)


def compare(shapes: list[Shape], names: list[str], effort: Effort) -> list[Ratio]:
    ratios = []
    for shape in shapes:
        results = measure(shape, names, effort)
        ratios += [Ratio(str(shape), x, peer_of(x), results[x], results[peer_of(x)]) for x in names]
        by_speed = sorted(results, key=lambda name: results[name].seconds)
        best, peer = (next(name for name in by_speed if name in side) for side in (OURS, PEERS))
        ratios.append(Ratio(str(shape), f"fastest: {best}", f"fastest: {peer}", results[best], results[peer]))
    return ratios


@click.command(help=f"{__doc__} Only the peers of the chosen modes run.")
@flags.shapes("compute", "weights")
@flags.some_of("--modes", OURS)
@flags.rounds(3)
@flags.steps(3)
@flags.quick
@flags.as_json
def main(shapes: list[Shape], modes: list[str], rounds: int, steps: int, quick: bool, as_json: bool) -> None:
    if quick:
        shapes, rounds, steps = [TINY], 1, 1
    show(on_gloo_ranks(compare, shapes, modes, Effort(rounds, steps)), as_json)


if __name__ == "__main__":
    main()
