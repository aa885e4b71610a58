"""Orders a mesh's axes and ranks so that the heaviest traffic takes the cluster's fastest links."""

import itertools
from collections import Counter
from collections.abc import Iterable

from meshwright.cluster import Cluster
from meshwright.cost.collectives import send_time, wire_time
from meshwright.cost.prediction import Collective
from meshwright.ir.mesh import Mesh

_MAX_IRREGULAR = 64  # Devices of one machine whose links are read pair by pair.


def place(mesh: Mesh, collectives: Iterable[Collective], cluster: Cluster) -> Mesh:
    """Returns the mesh on which the collectives take least time.

    It tries every order of the axes, over the devices as numbered and with each beside its best-linked peer.
    """
    traffic: Counter[tuple[str, int, tuple[str, ...]]] = Counter()
    for collective in collectives:
        traffic[collective.op, collective.bytes, collective.axes] += collective.count
    candidates = [
        Mesh(ranks=ranks, **{axis: mesh.size(axis) for axis in axes})
        for ranks in dict.fromkeys([mesh.ranks, _neighbours_together(len(mesh), cluster)])
        for axes in itertools.permutations(mesh.axes)
    ]
    runnable = filter(None, map(Mesh.ascending, candidates))
    return min(
        runnable, key=lambda option: sum(n * _time(*call, option, cluster) for call, n in traffic.items())
    )


def _time(op: str, nbytes: int, axes: tuple[str, ...], mesh: Mesh, cluster: Cluster) -> float:
    if op != "send" or axes != ("pp",):
        return wire_time(op, nbytes, axes, mesh, cluster)
    return send_time(nbytes, mesh.stage(0), mesh.stage(1), cluster)


def _neighbours_together(count: int, cluster: Cluster) -> tuple[int, ...]:
    """Returns the ranks in an order where each is followed by its best-linked peer in the same machine."""
    order: list[int] = []
    walks: dict[tuple[str, int], list[int]] = {}  # Machines of one kind are wired alike.
    while len(order) < count:
        first = len(order)
        device = cluster.device(first)
        members = min(len(cluster.machine(device.machine).devices), count - first)
        kind = device.model, members
        if kind not in walks:
            walks[kind] = (
                _walk(cluster, first, members) if members <= _MAX_IRREGULAR else list(range(members))
            )
        order += [first + offset for offset in walks[kind]]
    return tuple(order)


def _walk(cluster: Cluster, first: int, members: int) -> list[int]:
    """Orders one machine's devices greedily, always taking the fastest link to one not yet visited."""
    path, rest = [0], list(range(1, members))
    while rest:
        path.append(max(rest, key=lambda offset: cluster.link(first + path[-1], first + offset).bandwidth))
        rest.remove(path[-1])
    return path
