"""Our default step, with no hints and no mesh, beside the tuned peers and the time of the matmuls alone.

All use fused AdamW. bf16 runs by default only where the CPU has the arithmetic for it.
"""

import statistics
import time

import click
import torch
import torch.distributed as dist

from benchmarks import flags
from benchmarks.modes import RANKS, ours
from benchmarks.ratios import Ratio, show
from benchmarks.timing import Effort, Trainer, check_losses, on_gloo_ranks, race
from benchmarks.tuned_peers import tuned_peers
from benchmarks.workload import TINY, Shape
from meshwright.kernels.linear import linear

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_SIDE = 1024  # Of the matmul that finds a core's peak.


def matmul_floor(shape: Shape, dtype: torch.dtype) -> float:
    """Returns the seconds that a rank's linear layers and causal attention would take at its core's peak."""
    square, times = torch.randn(_SIDE, _SIDE).to(dtype), []
    for _ in range(10):
        dist.barrier()
        start = time.perf_counter()
        linear(square, square)  # By the faster of the libraries that torch has for this CPU.
        times.append(time.perf_counter() - start)
    with torch.device("meta"):
        weights = sum(m.weight.numel() for m in shape.model().modules() if isinstance(m, torch.nn.Linear))
    per_token = 6 * (weights + shape.layers * shape.length * shape.hidden)
    return per_token * shape.length * shape.batch / RANKS / (2 * _SIDE**3) * min(times)


def compare(shape: Shape, precision: str, effort: Effort, is_quick: bool) -> list[Ratio]:
    """Returns our ratio to each peer, the fastest first."""
    peers = {
        name: mode for name, mode in tuned_peers(precision).items() if not (is_quick and "compiled" in name)
    }
    default = ours(search=True, optimizer="fused_adamw", precision=None if precision == "fp32" else precision)
    trainers = {name: Trainer(mode, shape, fused=True) for name, mode in {**peers, "ours": default}.items()}
    check_losses(trainers, frozenset(trainers if precision == "bf16" else ()))
    results, plan = race(trainers, effort), trainers["ours"].model.plan
    floor = matmul_floor(shape, DTYPES[precision])
    case = (
        f"{shape}, {precision}: matmuls alone {floor * 1e3:.0f} ms, predicted {plan.step_time * 1e3:.0f} ms"
    )
    chosen = f"{plan.mesh}, zero={plan.options.zero}, compile={plan.options.compile}"
    ratios = [Ratio(case, chosen, name, results["ours"], results[name]) for name in peers]
    return sorted(ratios, key=lambda ratio: ratio.base.seconds)


@click.command(help=__doc__)
@flags.shapes("768x48x4", "512x128x8", "256x384x6")
@click.option("--precision", "precisions", type=click.Choice(list(DTYPES)), multiple=True)
@flags.rounds(10)  # Three cannot tell 1.05 from 1 on a shared machine.
@flags.steps(3)
@flags.quick
@flags.as_json
def main(
    shapes: list[Shape], precisions: list[str], rounds: int, steps: int, quick: bool, as_json: bool
) -> None:
    has_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    precisions = precisions or (list(DTYPES) if has_bf16 and not quick else ["fp32"])
    if quick:
        shapes, rounds, steps = [TINY], 1, 1
    found = {
        precision: [
            on_gloo_ranks(compare, shape, precision, Effort(rounds, steps), quick) for shape in shapes
        ]
        for precision in precisions
    }
    ratios = [ratio for rows in found.values() for row in rows for ratio in row]
    show(ratios, as_json)
    for precision, rows in found.items():
        best = [row[0].time for row in rows]
        summary = f"geometric mean {statistics.geometric_mean(best):.2f}, worst {max(best):.2f}"
        click.echo(f"\nOver the best peer in {precision}: {summary}", err=True)


if __name__ == "__main__":
    main()
