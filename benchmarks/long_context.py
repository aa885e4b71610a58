"""Activation memory of a rank under cp=4, as a share of one device's, on CPU ranks over gloo.

python -m benchmarks.long_context
"""

import itertools
import os
from typing import Any

import click
import torch
import torch.distributed as dist
import transformers as hf

import meshwright as mw
from benchmarks.memory import peak_of
from benchmarks.tables import markdown
from meshwright.cli.launch import run_on_ranks
from meshwright.sharding import sequence

RANKS, LENGTH = 4, 2048
CONFIG = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": LENGTH,
}


def activation_bytes(is_padded: bool, mesh: mw.Mesh | None) -> int:
    """The peak of what a step allocates, gradients included. With no mesh, of the unmodified model."""
    torch.manual_seed(0)
    model: Any = hf.LlamaForCausalLM(hf.LlamaConfig(**CONFIG))
    ids = torch.randint(CONFIG["vocab_size"], (1, LENGTH))
    batch = {"input_ids": ids, "labels": ids}
    if is_padded:
        batch["attention_mask"] = (torch.arange(LENGTH) < LENGTH - 100).long()[None]
    if mesh:
        model = mw.parallelize(model, batch, mesh=mesh, recompute="none", compile=False)

    def step() -> None:
        model(**batch).loss.backward()
        model.zero_grad()

    step()
    return peak_of(step, {}).nbytes


def fullest_ranks() -> dict[tuple[bool, str], int]:
    dist.init_process_group("gloo")
    peaks = {}
    for is_padded, method in itertools.product((False, True), sequence.METHODS):
        sequence.METHODS = (method,)
        peak = torch.tensor(activation_bytes(is_padded, mw.Mesh(cp=RANKS)))
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        peaks[is_padded, method.__name__] = int(peak)
    return peaks


@click.command(help=__doc__)
def main() -> None:
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    peaks = run_on_ranks(fullest_ranks, RANKS)
    peers = {padded: [activation_bytes(padded, m) for m in (None, mw.Mesh(dp=1))] for padded in (False, True)}
    rows = [
        {
            "Batch": "padded" if is_padded else "full",
            "Method": method.removeprefix("by_"),
            "MiB": f"{peak / 2**20:.1f}",
            "Of the unmodified model": f"{peak / peers[is_padded][0]:.3f}",
            "Of one compiled rank": f"{peak / peers[is_padded][1]:.3f}",
        }
        for (is_padded, method), peak in peaks.items()
    ]
    print(markdown(rows))


if __name__ == "__main__":
    main()
