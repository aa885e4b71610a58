"""Seconds from a model to the end of its first compiled step, beside compiled DDP, in fp32.

Each figure comes from new processes. A cold one starts with every cache empty, and a warm one follows it.
"""

import os
import tempfile
import time

import click
import torch.distributed as dist

from benchmarks import flags
from benchmarks.modes import ddp, ours
from benchmarks.tables import markdown
from benchmarks.timing import adamw, on_gloo_ranks
from benchmarks.tuned_peers import compiled
from benchmarks.workload import Shape

MODES = {"ours": ours(search=True, compile=True), "DDP compiled": compiled(ddp)}


def first_step(name: str, shape: Shape, folder: str) -> float:
    os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
    os.environ["MESHWRIGHT_CACHE"] = os.environ["TMPDIR"] = tempfile.tempdir = folder
    model = shape.model()
    dist.barrier()
    start = time.perf_counter()
    model, batch = MODES[name](model, shape.tokens())
    optimizer = adamw(model, fused=True)
    model(**batch).loss.backward()
    optimizer.step()
    dist.barrier()
    return time.perf_counter() - start


def cold_and_warm(name: str, shape: Shape) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        # Inductor reads this when it is imported, to place its precompiled headers.
        before, os.environ["TMPDIR"] = tempfile.gettempdir(), folder
        try:
            return on_gloo_ranks(first_step, name, shape, folder), on_gloo_ranks(
                first_step, name, shape, folder
            )
        finally:
            os.environ["TMPDIR"] = before


@click.command(help=__doc__)
@flags.shapes("512x128x8")
def main(shapes: list[Shape]) -> None:
    rows = []
    for shape in shapes:
        base = None
        for name, layers in (("DDP compiled", 4), ("ours", 4), ("ours", 32)):
            cold, warm = cold_and_warm(name, shape._replace(layers=layers))
            figures = {"Cold": f"{cold:.1f}", "Over the row above": f"{cold / base:.2f}" if base else ""}
            rows.append(
                {"Shape": str(shape), "Mode": name, "Layers": str(layers), **figures, "Warm": f"{warm:.1f}"}
            )
            base = cold
    print(markdown(rows))


if __name__ == "__main__":
    main()
