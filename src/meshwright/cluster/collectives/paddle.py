"""Paddle's latency-and-bandwidth formulas, kept for comparison."""

import math

from meshwright.cluster.collectives.route import Ranks
from meshwright.cluster.topology import Topology

_COPY_BANDWIDTH = 144e9


def paddle_time(topology: Topology, op: str, nbytes: float, ranks: Ranks) -> float:
    """Returns the seconds of a collective by Paddle's formulas."""
    if op == "identity":
        return nbytes / _COPY_BANDWIDTH
    alpha, count = topology.paddle, len(ranks)
    machines = len({topology.seat(rank).machine for rank in ranks})
    onward, back = topology.wires_among(ranks), topology.wires_among(ranks[::-1])
    transfer = nbytes / min((wire.bandwidth for wire in onward + back), default=math.inf)
    switching = alpha.switch * sum(wire.hops * pairs for wire, pairs in onward.items())
    if op == "all_reduce" and machines == 1:
        return alpha.base_ring + 2 * (count - 1) * (alpha.intra_ring + transfer / count)
    if op == "all_reduce":
        inside = 2 * (count / machines - 1) * alpha.intra_tree
        return alpha.base_tree + inside + math.log2(machines) * (alpha.inter_tree + switching) + 2 * transfer
    if op in ("broadcast", "send"):
        hop = alpha.intra_ring if machines == 1 else alpha.inter_ring + switching
        return alpha.base_ring + hop + transfer
    # Paddle has no formula for reduce-scatter or all-to-all, which move as much as an all-gather.
    hops = (count - machines) * alpha.intra_ring + (machines - 1) * (alpha.inter_ring + switching)
    return alpha.base_ring + hops + (count - 1) / count * transfer
