"""Where the elements of a tensor are: on which mesh, in which layout, and on which pipeline stages."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from meshwright.cluster import Cluster
from meshwright.distributed.rank import Rank
from meshwright.distributed.slices import Region, region
from meshwright.errors import UsageError
from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.sizes import coordinate_symbol
from meshwright.sharding.routing import BucketRouter, Router

Strides = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Connection:
    """What a rank needs to communicate on a mesh."""

    rank: Rank
    cluster: Cluster  # By which routes are priced.
    # PyTorch's `DeviceMesh` of the rank's pipeline stage. None if the user sees no sharded parameters.
    device_mesh: Any

    @functools.cached_property
    def router(self) -> Router:
        return Router(self.rank.mesh.stage(0), self.cluster, {})

    @functools.cached_property
    def bucket_router(self) -> Router:
        return BucketRouter(self.rank.mesh.stage(0), self.cluster, {})


class MeshContext:
    """One rank's place in a mesh. Get it from `context_of`, so that equal ones are the same object.

    It can communicate once `mw.parallelize` has set `connection`. A shard that is read from a file may have a
    context that never can, such as another rank's.
    """

    def __init__(self, mesh: Mesh, number: int) -> None:
        self.mesh, self.number = mesh, number
        self.coordinates = mesh.coordinates(number)
        self.pp_rank = self.coordinates.get("pp", 0)
        self.all_stages = tuple(range(mesh.pp_size))
        # The values of the symbols in a local size.
        self.bindings = {coordinate_symbol(axis): index for axis, index in self.coordinates.items()}
        self.connection: Connection | None = None
        self.shrunk: dict[int, Distribution] = {}  # By autograd node. See `gradient_layouts.py`.

    def connected(self) -> Connection:
        if self.connection is None:
            raise UsageError(
                f"This tensor is one rank's shard under {self.mesh}, and no model runs on that mesh here. To "
                "save what loads under any plan, call mw.save or mw.full_state_dict on every rank."
            )
        return self.connection

    def replicated(self, shape: Sequence[int]) -> "Distribution":
        """Returns the distribution of a tensor of which every rank has all."""
        return _replicated(self, tuple(shape))


context_of = functools.cache(MeshContext)


@dataclass(frozen=True)
class Distribution:
    """Which elements of a tensor each rank holds. Get it from `distribution_of`, which caches it."""

    context: MeshContext
    shape: tuple[int, ...]
    layout: Layout  # Never partial.
    holders: tuple[int, ...]  # The pp ranks that hold the tensor.

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.context, self.shape, self.layout, self.holders))

    def with_layout(self, layout: Layout) -> "Distribution":
        return distribution_of(self.context, self.shape, layout, self.holders)

    def with_holders(self, holders: tuple[int, ...]) -> "Distribution":
        return distribution_of(self.context, self.shape, self.layout, holders)

    @functools.cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def is_held(self) -> bool:
        """Whether this rank's pipeline stage holds the tensor."""
        return self.context.pp_rank in self.holders

    @functools.cached_property
    def is_replicated(self) -> bool:
        """Whether every rank of every stage has all of the tensor."""
        return not self.layout.cut_axes and self.holders == self.context.all_stages

    @functools.cached_property
    def region(self) -> Region:
        """The indices that this rank has along each dim, if its stage holds the tensor."""
        return region(self.shape, self.layout, self.context.mesh, self.context.coordinates, {})

    @functools.cached_property
    def local_shape(self) -> tuple[int, ...]:
        """The shape of this rank's shard. On another stage it is all zeros, with as many dims."""
        return tuple(map(len, self.region)) if self.is_held else (0,) * len(self.shape)

    @functools.cached_property
    def contiguous_strides(self) -> Strides:
        return dense_strides(self.shape, range(len(self.shape), 0, -1))


distribution_of = functools.lru_cache(maxsize=1 << 14)(Distribution)


@functools.lru_cache(maxsize=1 << 12)
def _replicated(context: MeshContext, shape: tuple[int, ...]) -> Distribution:
    return distribution_of(context, shape, Layout.replicated(len(shape)), context.all_stages)


def dense_strides(shape: Sequence[int], like: Sequence[int]) -> Strides:
    """Returns strides that leave no gaps in `shape`, and that order the dims as the strides `like` do."""
    return _dense_strides(tuple(shape), tuple(like))


@functools.lru_cache(maxsize=1 << 14)
def _dense_strides(shape: tuple[int, ...], like: tuple[int, ...]) -> Strides:
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (like[dim], -dim)):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def common_holders(operands: Sequence[Distribution]) -> tuple[int, ...]:
    """Returns the stages on which an op runs: those that hold all its operands, or else the largest one."""
    shared = set(operands[0].holders).intersection(*(operand.holders for operand in operands[1:]))
    if shared:
        return tuple(sorted(shared))
    on_some_stages = [operand for operand in operands if operand.holders != operand.context.all_stages]
    return max(on_some_stages, key=lambda operand: operand.numel).holders
