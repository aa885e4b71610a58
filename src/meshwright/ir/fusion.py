"""Marks on the ops that Inductor compiles together.

A fused program keeps its ops, so whatever cuts or prunes a program need not know about fusion. Consecutive
ops of one region become one compiled call when the program is turned into code.
"""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, eq=False)
class FusedRegion:
    """Identifies a group of ops that are compiled together. Regions are compared by identity."""

    backend: str
    only_on_gpu: bool


class KernelTraffic(NamedTuple):
    """The memory traffic that a memory-bound op adds to the fused kernel that it is expected to join."""

    starts_kernel: bool
    reads: tuple[bool, ...]  # For each operand, whether the kernel loads it from memory for this op.
    writes: bool  # Whether the results are stored, because an op outside the kernel reads them.


class Fusion(NamedTuple):
    """The mark that the `compile` pass puts on an op."""

    region: FusedRegion
    traffic: KernelTraffic | None = None  # None for an op that keeps a kernel of its own, as a matmul does.
