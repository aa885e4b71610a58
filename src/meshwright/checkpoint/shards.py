"""Describes a rank's shard by its position in the full tensor, so that any plan can read it back."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from meshwright.distributed.rank import Rank
from meshwright.distributed.slices import Indices, Region, region
from meshwright.ir.layout import Layout
from meshwright.torch_internals import local_part


@dataclass(frozen=True, eq=False)
class StoredShard:
    """A rank's local tensor, and the region of the full tensor that it holds."""

    local: Tensor
    shape: tuple[int, ...]  # Of the full tensor.
    region: Region

    @classmethod
    def of(cls, tensor: Tensor, layout: Layout, rank: Rank) -> "StoredShard":
        shape = tuple(tensor.shape)
        return cls(local_part(tensor).detach(), shape, region(shape, layout, rank.mesh, rank.coordinates, {}))

    def holding(self, tensor: Tensor) -> "StoredShard":
        """Returns a shard of the same region, with the local data of `tensor`."""
        return replace(self, local=local_part(tensor).detach())

    def boxes(self) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """Yields each contiguous block of the region: its offsets in the full tensor, and a view of it.

        A plain split has one box, a fused QKV weight has three, and an empty shard has none.
        """
        if 0 in self.shape:
            yield (0,) * len(self.shape), self.local.new_empty(self.shape)
        for runs in itertools.product(*map(_runs, self.region)):
            yield tuple(offset for offset, _ in runs), self.local[tuple(place for _, place in runs)]


def _runs(indices: Indices) -> list[tuple[int, slice]]:
    """Returns each run of consecutive indices: its start in the full tensor, and its slice of the shard."""
    if not len(indices):
        return []
    breaks = [] if isinstance(indices, range) else (np.flatnonzero(np.diff(indices) != 1) + 1).tolist()
    edges = itertools.pairwise([0, *breaks, len(indices)])
    return [(int(indices[start]), slice(start, stop)) for start, stop in edges]
