"""Errors of the kernel model, from the H200 preset, against kernels timed on an H200."""

import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from meshwright.cluster import Cluster, Device
from meshwright.cost import kernels

BAR = 0.10
ITEMSIZES = {"bfloat16": 2, "float32": 4}
# For each memory-bound op: how many times it reads or writes a tensor of the timed size, how it does so,
# and how much larger its largest tensor is.
TRAFFIC = {
    "add": (3, "contiguous", 1),
    "silu": (2, "contiguous", 1),
    "copy": (2, "contiguous", 1),
    "sum_last": (1, "contiguous", 1),
    "sum_first": (1, "contiguous", 1),
    "mul_broadcast": (2, "broadcast", 1),
    "cat_last": (4, "contiguous", 2),
    "transposed_copy": (2, "transposed", 1),
    "log_softmax": (2, "rows", 1),
    "layer_norm": (2, "rows", 1),
}


def rows(reference: Path) -> list[tuple[str, float, float]]:
    """What was compared, the relative error, and the bar."""
    found = [error for family in errors(reference).values() for error in family]
    return [("H200 kernels from the preset, median", statistics.median(found), BAR)]


def errors(reference: Path) -> dict[str, list[float]]:
    """By op."""
    device = Cluster.load("1x1xH200").device(0)
    found = defaultdict(list)
    for line in (reference / "measured" / "h200_kernels.jsonl").read_text().splitlines():
        row = json.loads(line)
        found[row["op"]].append(abs(predict(device, row) * 1e6 / row["time_us"] - 1))
    return found


def predict(device: Device, row: dict[str, Any]) -> float:
    op, dtype = row["op"], row["dtype"]
    if op == "mm":
        return kernels.matmul_time(device, dtype, 1, row["m"], row["n"], row["k"])
    if op.startswith("sdpa"):
        shape = row["batch"], row["heads"], row["heads"], row["seq"], row["seq"], row["head_dim"]
        return kernels.attention_time(device, dtype, *shape, row["causal"], False, op == "sdpa_backward")
    passes, access, growth = TRAFFIC[op]
    elements = row["rows"] * row["cols"]
    nbytes = passes * elements * ITEMSIZES[dtype]
    return kernels.memory_time(device, nbytes, access=access, elements=growth * elements)
