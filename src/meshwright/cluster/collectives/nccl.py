"""Collectives as NCCL runs them: the fastest algorithm and protocol for the size."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from meshwright.cluster.collectives.route import NetworkRoute


class Protocol(NamedTuple):
    """The fitted constants of one NCCL protocol. Each strikes its own balance of latency and bandwidth."""

    startup: float  # times the machine's start-up cost
    hop: float  # times a link's latency, inside a machine
    network_hop: float  # times the network's latency
    efficiency: float  # the fraction of a link's nominal rate that it reaches, inside a machine
    network_efficiency: float  # the same, between machines


# Fitted to published nccl-tests runs on A100, H100 and B200, one set for all systems.
LOW_LATENCY = Protocol(startup=1.0, hop=1.0, network_hop=1.0, efficiency=0.54, network_efficiency=0.08)
LL128 = Protocol(startup=2.0, hop=2.2, network_hop=2.2, efficiency=0.8, network_efficiency=0.63)
SIMPLE = Protocol(startup=2.0, hop=4.3, network_hop=2.3, efficiency=0.81, network_efficiency=0.97)
EXCHANGE = Protocol(startup=1.4, hop=0.57, network_hop=1.1, efficiency=0.71, network_efficiency=0.9)
SEND = Protocol(startup=1.0, hop=0.4, network_hop=1.9, efficiency=0.82, network_efficiency=0.52)
SWITCH = Protocol(startup=11.0, hop=0.0, network_hop=5.3, efficiency=0.65, network_efficiency=0.96)
# A tree's bandwidth relative to a ring's. Its inner nodes pass data both up and down.
TREE_EFFICIENCY = 0.7
# Data moves in chunks: the best chunk size costs a multiple of sqrt(a hop's latency x the transfer's time).
PIPELINE_FILL = 2.2
NETWORK_PIPELINE_FILL = 0.63
# The time to copy a rank's own chunk, relative to sending as many bytes.
OWN_SHARE = 0.3
# A NIC that serves several GPUs cannot sit beside each, so its traffic crosses more of the host.
SHARED_NIC_EFFICIENCY = 0.75
SHARED_NIC_DELAY = 1.6


class CollectiveAlgorithm(NamedTuple):
    """The cost of one way to run an op, inside machines and over the network.

    The hops are those on the critical path. The loads are seconds for each byte, at the nominal rates.
    """

    protocol: Protocol
    hops: float
    network_hops: float
    inner_load: float
    network_load: float


def nccl_time(route: NetworkRoute, op: str, nbytes: float) -> float:
    """Returns the seconds of a collective on GPUs, under the fastest algorithm and protocol."""
    return min(_time(route, algorithm, nbytes) for algorithm in _algorithms(route, op))


def _time(route: NetworkRoute, algorithm: CollectiveAlgorithm, nbytes: float) -> float:
    protocol = algorithm.protocol
    hop, network_hop = protocol.hop * route.inner.latency, protocol.network_hop * route.network.latency
    inner = nbytes * algorithm.inner_load / protocol.efficiency
    network = nbytes * algorithm.network_load / protocol.network_efficiency
    if route.shared_nics:
        network /= SHARED_NIC_EFFICIENCY
        network_hop *= SHARED_NIC_DELAY
    transfer = max(
        inner + PIPELINE_FILL * math.sqrt(hop * inner),
        network + NETWORK_PIPELINE_FILL * math.sqrt(network_hop * network),
    )
    return (
        protocol.startup * route.startup
        + algorithm.hops * hop
        + algorithm.network_hops * network_hop
        + transfer
    )


def _algorithms(route: NetworkRoute, op: str) -> Iterator[CollectiveAlgorithm]:
    if op == "send":
        inner, network = 1 / route.inner.send_bandwidth, 1 / route.network.send_bandwidth
        yield CollectiveAlgorithm(SEND, 1, route.machines > 1, inner, network)
    elif op == "all_to_all":
        yield _exchange(route)
    else:
        for protocol in (LOW_LATENCY, LL128, SIMPLE):
            yield _ring(route, op, protocol)
            if op == "all_reduce" and route.machines > 1:
                yield _tree(route, protocol)
        if op == "all_reduce" and route.switch_reduction and route.per_machine > 2:
            yield _in_switch(route)


def _ring(route: NetworkRoute, op: str, protocol: Protocol) -> CollectiveAlgorithm:
    ranks, machines = route.ranks, route.machines
    laps = 2 if op == "all_reduce" else 1
    sent = 1.0 if op == "broadcast" else laps * (ranks - 1) / ranks
    copied = OWN_SHARE / ranks if op in ("all_gather", "reduce_scatter") else 0.0
    return CollectiveAlgorithm(
        protocol,
        hops=laps * (ranks - machines),
        network_hops=laps * (machines - 1),
        inner_load=(sent + copied) / route.inner.bandwidth,
        network_load=sent / route.network.bandwidth,
    )


def _tree(route: NetworkRoute, protocol: Protocol) -> CollectiveAlgorithm:
    """Models a tree all-reduce: up and then down a chain in each machine, and two binary trees across."""
    sent = min(2, route.per_machine - 1)
    return CollectiveAlgorithm(
        protocol,
        hops=2 * (route.per_machine - 1),
        network_hops=2 * math.log2(route.machines),
        inner_load=sent / TREE_EFFICIENCY / route.inner.bandwidth,
        network_load=_tree_network_load(route),
    )


def _in_switch(route: NetworkRoute) -> CollectiveAlgorithm:
    """Models an all-reduce that the switch sums, with a tree across machines.

    Each device sends its buffer to the switch, and then its chunk of the sum.
    """
    return CollectiveAlgorithm(
        SWITCH,
        hops=2,
        network_hops=2 * math.log2(route.machines),
        inner_load=(1 + 1 / route.per_machine) / route.inner.bandwidth,
        network_load=_tree_network_load(route),
    )


def _tree_network_load(route: NetworkRoute) -> float:
    # Two machines swap the buffer once. With more, an inner node also feeds its children.
    return min(2, route.machines - 1) / TREE_EFFICIENCY / route.network.bandwidth


def _exchange(route: NetworkRoute) -> CollectiveAlgorithm:
    """Models an all-to-all, in which each rank sends to all its peers at once."""
    ranks, near = route.ranks, route.per_machine
    return CollectiveAlgorithm(
        EXCHANGE,
        hops=near - 1,
        network_hops=math.log2(1 + ranks - near),
        inner_load=(near - 1 + OWN_SHARE) / ranks / route.inner.exchange_bandwidth,
        network_load=(ranks - near) / ranks / route.network.exchange_bandwidth,
    )
