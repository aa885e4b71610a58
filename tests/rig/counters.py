"""Counts what a GPU would be asked to do."""

import contextlib
import dataclasses
from collections import Counter


@dataclasses.dataclass
class Counts:
    kernels: Counter = dataclasses.field(default_factory=Counter)  # By op, or by Triton kernel.
    collectives: Counter = dataclasses.field(default_factory=Counter)  # By call, sends and receives included.
    host_waits: Counter = dataclasses.field(default_factory=Counter)  # By the nearest line outside torch.
    kernel_bytes: int = 0  # Read and written.
    synchronized_devices: set = dataclasses.field(default_factory=set)  # Each would get a CUDA context.


active = []


@contextlib.contextmanager
def counting():
    """Counts what all threads of this process do inside the block."""
    counts = Counts()
    active.append(counts)
    try:
        yield counts
    finally:
        active[:] = [other for other in active if other is not counts]


def count_kernel(name, tensors):
    for counts in active:
        counts.kernels[name] += 1
        distinct = {id(x): x for x in tensors}.values()
        counts.kernel_bytes += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in distinct)
