"""A rank's part of a tensor, as boxes whose places in the whole do not depend on any plan."""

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
    local: Tensor
    shape: tuple[int, ...]  # The whole tensor's.
    region: Region

    @classmethod
    def of(cls, tensor: Tensor, layout: Layout, rank: Rank) -> "StoredShard":
        shape = tuple(tensor.shape)
        return cls(local_part(tensor).detach(), shape, region(shape, layout, rank.mesh, rank.coordinates, {}))

    def holding(self, tensor: Tensor) -> "StoredShard":
        """The same part of another tensor."""
        return replace(self, local=local_part(tensor).detach())

    def boxes(self) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """Each box's offsets in the whole, and its view. Fused QKV has three, and an empty shard none."""
        if 0 in self.shape:
            yield (0,) * len(self.shape), self.local.new_empty(self.shape)
        for runs in itertools.product(*map(_runs, self.region)):
            yield tuple(offset for offset, _ in runs), self.local[tuple(place for _, place in runs)]


def _runs(indices: Indices) -> list[tuple[int, slice]]:
    """Where each run of consecutive indices starts in the whole, and where it lies in the shard."""
    if not len(indices):
        return []
    breaks = [] if isinstance(indices, range) else (np.flatnonzero(np.diff(indices) != 1) + 1).tolist()
    edges = itertools.pairwise([0, *breaks, len(indices)])
    return [(int(indices[start]), slice(start, stop)) for start, stop in edges]
