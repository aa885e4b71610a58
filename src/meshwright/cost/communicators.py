"""The GPU memory that NCCL holds for a rank's communicators, outside PyTorch's allocator.

Both sizes are what users of 8 H100s report. docs/plans.md gives the sources.
"""

import math
from collections.abc import Iterable, Mapping

from meshwright.ir.mesh import Mesh

COMMUNICATOR_BYTES = 512 << 20
PEER_BYTES = 448 << 20  # For each peer of an all-to-all.
_MOST_PEERS = 7  # Those on other machines share their buffers.
_STAGE_PEERS = 3  # The stages before and after, and one that shares a weight or a skip connection.


def communicator_bytes(
    mesh: Mesh | Mapping[str, int],
    exchanges: Iterable[tuple[str, ...]] | None = None,
) -> int:
    """Returns an upper bound on the bytes that NCCL holds on one rank of the mesh.

    It assumes a communicator for every combination of a stage's axes, and one for each pair of stages that
    exchange messages. `exchanges` are the axes of the step's all-to-alls, which take buffers for each peer.
    Before there is a step, they are taken to be `ep` and `cp`.
    """
    sizes = dict(zip(mesh.axes, mesh.shape)) if isinstance(mesh, Mesh) else mesh
    inner = {axis: size for axis, size in sizes.items() if axis != "pp" and size > 1}
    count = 2 ** len(inner) - 1
    if other_stages := sizes.get("pp", 1) - 1:
        count += 1 + min(other_stages, _STAGE_PEERS)  # 1 for the job.
    groups = {
        frozenset(inner.keys() & axes) for axes in ([("ep",), ("cp",)] if exchanges is None else exchanges)
    }
    peers = sum(min(math.prod(inner[axis] for axis in group) - 1, _MOST_PEERS) for group in groups)
    return count * COMMUNICATOR_BYTES + peers * PEER_BYTES
