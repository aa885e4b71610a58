"""When each op of a step runs: the host issues it, and a compute or a communication stream carries it out."""

from collections.abc import Sequence
from dataclasses import dataclass

from meshwright.cluster import Device
from meshwright.cost.pricing import Price


@dataclass(frozen=True)
class Timeline:
    """Seconds. The three parts add up to `end`."""

    end: float
    compute: float
    exposed_communication: float
    waiting_for_host: float


def timeline(prices: Sequence[Price], device: Device) -> Timeline:
    """A GPU's host runs ahead of it, so issuing hides behind long kernels. A CPU is its own host."""
    host = stream = compute = exposed = 0.0
    for price in prices:
        host = (stream if device.type == "cpu" else host) + price.launches * device.host_overhead
        stream = max(stream, host) + price.compute + price.wire
        compute += price.compute
        exposed += price.wire
    return Timeline(stream, compute, exposed, stream - compute - exposed)
