"""CPU seconds to make, check and simulate a long pipeline's schedules: `python -m benchmarks.timeline`."""

import time

import click

from meshwright.schedules import SCHEDULES, Phase, default_chunks, make_schedule, simulate

LIMIT_SECONDS = 2
COSTS = {Phase.FORWARD: 1.0, Phase.BACKWARD: 2.0, Phase.INPUTS: 1.0, Phase.WEIGHTS: 1.0}


def measure(name: str, stages: int, microbatches: int) -> tuple[float, float]:
    chunks = default_chunks(name)
    delays = {route: 0.1 for stage in range(1, stages) for route in [(stage - 1, stage), (stage, stage - 1)]}
    start = time.process_time()
    schedule = make_schedule(name, stages // chunks, chunks, microbatches)
    made = time.process_time()
    simulate(schedule, lambda action: COSTS[action.phase], delays)
    return made - start, time.process_time() - made


@click.command(help=__doc__)
@click.option("--stages", default=64, type=click.IntRange(2))
@click.option("--microbatches", default=512, type=click.IntRange(1))
def main(stages: int, microbatches: int) -> None:
    print("| Schedule | Make and check | Simulate | Both |\n|---|---|---|---|")
    slowest = 0.0
    for name in SCHEDULES:
        making, simulating = measure(name, stages, microbatches)
        slowest = max(slowest, making + simulating)
        print(f"| `{name}` | {making:.2f} | {simulating:.2f} | {making + simulating:.2f} |")
    if slowest > LIMIT_SECONDS:
        raise SystemExit(f"The slowest took more than {LIMIT_SECONDS} s.")


if __name__ == "__main__":
    main()
