"""Collectives between CPU processes, as the runtime runs them over gloo.

All-reduce and broadcast are gloo's own. The rest are sends and receives between pairs, which beat gloo's
versions. The processes copy and add on the cores that also move the data, so nothing overlaps.
"""

import math

from meshwright.cluster.collectives.route import NetworkRoute

# The time to copy or add a byte, relative to sending it over loopback.
_COPY = 0.2
_ADD = 0.3
# Gloo's ring waits for each segment and for its acknowledgement.
_RING_HOPS_PER_STEP = 2


def gloo_time(route: NetworkRoute, op: str, nbytes: float) -> float:
    """Returns the seconds of a collective between CPU processes."""
    ranks, near = route.ranks, route.per_machine
    hop = max(route.inner.latency, route.network.latency)
    local = 1 / route.inner.bandwidth
    if op == "send":
        return route.startup + hop + nbytes / min(route.inner.send_bandwidth, route.network.send_bandwidth)
    # One connection a peer, and so one NIC.
    chain = 1 / min(route.inner.bandwidth, route.network.send_bandwidth)
    if op == "broadcast":
        return route.startup + math.ceil(math.log2(ranks)) * (hop + nbytes * chain)
    share, peers = nbytes / ranks, ranks - 1
    if op == "all_reduce":
        return route.startup + peers * (2 * _RING_HOPS_PER_STEP * hop + share * (2 * chain + _ADD * local))
    sending = (near - 1) / route.inner.exchange_bandwidth + (ranks - near) / route.network.exchange_bandwidth
    work = _ADD * peers if op == "reduce_scatter" else _COPY
    return route.startup + peers * hop + share * (sending + work * local)
