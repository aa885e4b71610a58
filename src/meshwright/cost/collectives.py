"""The size and time of a reshard."""

import functools
import math

from meshwright.cluster import Cluster
from meshwright.cost.kernels import memory_time
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Reshard, Value
from meshwright.ir.sizes import Bindings, coordinate_symbol, evaluate_shape


def first_rank_sizes(sizes: Bindings, mesh: Mesh) -> Bindings:
    """Costs are those of the first rank, which holds the largest piece of every uneven cut."""
    return {**sizes, **{coordinate_symbol(axis): 0 for axis in mesh.axes}}


def local_bytes(value: Value, mesh: Mesh, sizes: Bindings) -> int:
    return (
        math.prod(evaluate_shape(value.layout.local_shape(value.shape, mesh), sizes)) * value.dtype.itemsize
    )


def collective_bytes(kind: Reshard, source: Value, target: Value, mesh: Mesh, sizes: Bindings) -> int:
    """The size as nccl-tests counts it. A bucket that casts does so before it sends."""
    whole = target if kind is Reshard.ALL_GATHER else source
    return local_bytes(whole, mesh, sizes) // whole.dtype.itemsize * target.dtype.itemsize


def packing_copies(kind: Reshard, source: Value, target: Value) -> tuple[bool, bool]:
    """Whether the pieces must be copied into a buffer, and out of one. Consecutive rows need not."""

    def is_rows(value: Value, other: Value) -> bool:
        changed = (
            [cut for cut in value.layout.dims[0] if cut not in other.layout.dims[0]] if value.ndim else []
        )
        return value.layout.dims[1:] == other.layout.dims[1:] and all(cut.blocks == 1 for cut in changed[:1])

    packs = kind in (Reshard.REDUCE_SCATTER, Reshard.ALL_TO_ALL) and not is_rows(target, source)
    return packs, kind in (Reshard.ALL_GATHER, Reshard.ALL_TO_ALL) and not is_rows(source, target)


@functools.lru_cache(maxsize=1 << 12)
def wire_time(kind: str, nbytes: int, axes: tuple[str, ...], mesh: Mesh, cluster: Cluster) -> float:
    """Every group along the axes runs at once, and the slowest sets the pace."""
    groups = _groups(mesh, axes)
    return max(
        cluster.collective_time(str(kind), nbytes, group, concurrent=groups) for group in _sample(groups)
    )


@functools.lru_cache(maxsize=1 << 12)
def send_time(nbytes: int, source: Mesh, target: Mesh, cluster: Cluster) -> float:
    """Each rank of one mesh sends so many bytes to its like in the other, all at once."""
    if source == target:
        return 0.0
    pairs = tuple(zip(source.ranks, target.ranks))
    return max(cluster.collective_time("send", nbytes, pair, concurrent=pairs) for pair in _sample(pairs))


def like_mesh(mesh: Mesh, home: int, cluster: Cluster) -> Mesh:
    """A stage's sub-mesh, or the first if that lies alike on like machines, and so costs the same."""
    own, first, topology = mesh.stage(home), mesh.stage(0), cluster.topology
    shifts = {ours - theirs for ours, theirs in zip(own.ranks, first.ranks)}
    is_uniform = len(topology.groups) == 1 and not topology.links and len(shifts) == 1
    return first if is_uniform and shifts.pop() % len(topology.groups[0].devices) == 0 else own


@functools.lru_cache(maxsize=64)
def _groups(mesh: Mesh, axes: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(sorted(group)) for group in mesh.groups(*axes))


def _sample(groups: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    """All of a small mesh's groups. Of a large one's, enough to meet one that straddles machines."""
    return groups if len(groups) <= 16 else groups[:8] + groups[-2:]


def hop_time(
    kind: Reshard,
    axes: tuple[str, ...],
    source: Value,
    target: Value,
    *,
    mesh: Mesh,
    cluster: Cluster,
    sizes: Bindings,
) -> float:
    sizes = first_rank_sizes(sizes, mesh)
    device = cluster.device(mesh.ranks[0])
    copied = [
        value for value, copies in zip((source, target), packing_copies(kind, source, target)) if copies
    ]
    packing = sum(memory_time(device, 2 * local_bytes(value, mesh, sizes)) for value in copied)
    return packing + wire_time(kind, collective_bytes(kind, source, target, mesh, sizes), axes, mesh, cluster)
