"""The `ep` role: it cuts the batch, as `dp` does, and the experts, to which the tokens then travel."""

from collections.abc import Iterator

from meshwright.ir.layout import Layout, cuts_over
from meshwright.ir.program import Value
from meshwright.kernels.moe.experts import EXPERTS
from meshwright.sharding.graph import ShardingGraph
from meshwright.sharding.propagation import Propagation


def expert_count(network: ShardingGraph) -> int:
    """How many experts the largest layer of them has; 0 if there is none."""
    return max((weight.shape[0] for weight in _weights(network)), default=0)


def split_experts(flow: Propagation) -> None:
    """It runs before any batch is cut, while `ep` can reach no other weights."""
    replicated, flow.replicated = flow.replicated, flow.replicated - {"ep"}
    for weight in _weights(flow.network):
        cuts = cuts_over(["ep"], 1, weight.shape[0], flow.mesh)
        flow.offer(weight, Layout((cuts, *Layout.whole(weight.ndim - 1).dims)))
    flow.run()
    flow.replicated = replicated


def _weights(network: ShardingGraph) -> Iterator[Value]:
    for node in network.nodes:
        if node.is_forward and node.op.target in EXPERTS:
            yield from (value for value, dims in node.slots if dims[:1] == (("expert",),))
