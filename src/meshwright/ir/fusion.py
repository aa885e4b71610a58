"""Marks on the ops that Inductor compiles together.

A fused program keeps its ops, so whatever cuts or prunes a program need not know about fusion. Consecutive
ops of one region become one compiled call when the program is turned into code.
"""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, eq=False)
class FusedRegion:
    backend: str
    only_on_gpu: bool


class KernelTraffic(NamedTuple):
    """What a memory-bound op adds to the kernel that it is expected to share with its neighbours."""

    starts_kernel: bool
    reads: tuple[bool, ...]  # For each operand, whether the kernel loads it from memory for this op.
    writes: bool  # Whether the results are stored, because an op outside the kernel reads them.


class Fusion(NamedTuple):
    region: FusedRegion
    traffic: KernelTraffic | None = None  # None for an op that keeps a kernel of its own, as a matmul does.
