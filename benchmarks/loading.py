"""Each rank's peak memory while `mw.parallelize` fills a `meta` Llama of 1.1B parameters. It needs Linux.

    python -m benchmarks.loading

The peak is the kernel's high-water mark of resident memory, less what was resident after the imports. It
counts planning and the mapped pages of the files too, so it is an upper bound on private memory.
"""

import re
import tempfile
import time
from pathlib import Path

import click
import torch
import torch.distributed as dist
import torch.multiprocessing
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

import meshwright as mw
from benchmarks.tables import markdown

RANKS, ALLOWANCE = 4, 1.2
CONFIG = LlamaConfig(
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=22,
    num_attention_heads=32,
    num_key_value_heads=4,
)


def outline() -> LlamaForCausalLM:
    with torch.device("meta"):
        return LlamaForCausalLM(CONFIG).bfloat16()


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def write_weights(folder: Path) -> None:
    state = {name: torch.full(x.shape, 0.01, dtype=x.dtype) for name, x in outline().state_dict().items()}
    save_file(state, folder / "model.safetensors")


def measure(rank: int, store: str, weights: Path | None, results) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    parallelize, ids = mw.parallelize, torch.zeros(RANKS, 16, dtype=torch.long)
    before, start = resident("VmRSS"), time.perf_counter()
    model = parallelize(
        outline(), {"input_ids": ids, "labels": ids}, weights=weights, mesh=mw.Mesh(fsdp=RANKS)
    )
    results.put((resident("VmHWM") - before, time.perf_counter() - start))
    assert all(p.to_local().isfinite().all() and p.to_local().any() for p in model.parameters())
    dist.destroy_process_group()


@click.command(help=__doc__)
def main() -> None:
    sizes = [parameter.nbytes for parameter in outline().parameters()]
    bar, rows = sum(sizes) / RANKS + max(sizes), []
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        write_weights(Path(folder))
        for source, weights in {"`weights=`": Path(folder), "Its initialiser": None}.items():
            store = Path(folder, f"store-{len(rows)}").as_uri()
            torch.multiprocessing.spawn(measure, (store, weights, results), RANKS)
            peak, seconds = map(max, zip(*(results.get() for _ in range(RANKS))))
            rows.append(
                {
                    "Filled from": source,
                    "Peak of the fullest rank": f"{peak / 2**20:.0f} MiB",
                    "To the whole model": f"{peak / sum(sizes):.2f}",
                    f"To its share and the largest tensor (aim {ALLOWANCE})": f"{peak / bar:.2f}",
                    "Seconds": f"{seconds:.0f}",
                }
            )
    print(markdown(rows))


if __name__ == "__main__":
    main()
