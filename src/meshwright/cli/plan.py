"""`meshwright plan`: predict a step, with no weights and no devices."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meshwright.cli import flags, output

if TYPE_CHECKING:
    from meshwright.planning.plan import Plan

_ROWS, _LENGTH = 8, 2048


@click.command(epilog=flags.MODEL_HELP)
@click.argument("name", metavar="MODEL")
@flags.plan_flags
@flags.batch_flags(_ROWS, _LENGTH)
@flags.layers_flag
@flags.dtype_flag
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Save the plan, as JSON.")
@flags.json_flag
def plan(
    name: str,
    options: dict[str, Any],
    rows: int | None,
    length: int | None,
    layers: int | None,
    dtype: str | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Split MODEL, and predict a step's time and memory.

    No weights are built or downloaded.

    \b
    Examples:
      meshwright plan llama3-8b --cluster 2x8xH100 --mesh fsdp=16 --batch 16 --seq 4096 --precision bf16
      meshwright plan llama3-70b --cluster 8x8xH100 --mesh fsdp=8,tp=8 --precision bf16 \\
          --hint '*.q_proj.weight=tp,None' --hint '*.up_proj.weight=tp,None' --out plan.json
    """
    from meshwright import api
    from meshwright.cli.examples import BatchSize, example_batch
    from meshwright.cli.models import find_model

    if out:
        output.check_writable(out, out.parent)
    mesh = flags.mesh_of(options, None, ranks=1)
    with output.chatter_to_stderr():
        model, own_batch = find_model(name, layers, dtype).outline()
        batch = example_batch(model, own_batch, BatchSize(rows, length, _ROWS, _LENGTH), mesh)
        made = api.plan(model, batch, **options)
    if out:
        made.save(out)
        output.note(f"wrote {out}")
    output.show(str(made), _figures(made), as_json)


def _figures(made: Plan) -> dict[str, Any]:
    subject, prediction = made.subject, made.prediction
    rate = subject.items / (made.step_time or math.inf)
    return {
        "model": subject.name,
        "parameters": sum(map(math.prod, subject.parameters.values())),
        "batch": subject.batch,
        "cluster": made.cluster.summary,
        "mesh": dict(zip(made.mesh.axes, made.mesh.shape)),
        "step_time": made.step_time,
        "tokens_per_second": None,
        f"{subject.unit}_per_second": rate,
        "utilisation": prediction.utilisation,
        "peak_memory": made.peak_memory,
        "memory_limit": prediction.memory_limit,
        "fits": made.fits,
        "time": prediction.time,
        "memory": prediction.memory,
        "collectives": [dataclasses.asdict(collective) for collective in made.collectives],
        "fallbacks": [dataclasses.asdict(fallback) for fallback in made.fallbacks],
    }
