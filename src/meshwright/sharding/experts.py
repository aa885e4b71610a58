"""Expert parallelism: `ep` splits the batch, as `dp` does, and the experts, to which tokens are then sent."""

from collections.abc import Iterator

from meshwright.ir.layout import Layout, cuts_over
from meshwright.ir.program import Value
from meshwright.kernels.moe.experts import EXPERTS
from meshwright.sharding.graph import ShardingGraph
from meshwright.sharding.propagation import Propagation


def expert_count(graph: ShardingGraph) -> int:
    """Returns the number of experts in the largest layer of experts, or 0 if there is none."""
    return max((weight.shape[0] for weight in _weights(graph)), default=0)


def split_experts(propagation: Propagation) -> None:
    """Shards the experts' weights along `ep`, by expert.

    This must run before the batch is split, while `ep` cannot spread to any other weight.
    """
    replicated, propagation.replicated = propagation.replicated, propagation.replicated - {"ep"}
    for weight in _weights(propagation.graph):
        cuts = cuts_over(["ep"], 1, weight.shape[0], propagation.mesh)
        propagation.offer(weight, Layout((cuts, *Layout.replicated(weight.ndim - 1).dims)))
    propagation.run()
    propagation.replicated = replicated


def _weights(graph: ShardingGraph) -> Iterator[Value]:
    """Yields the operands of the experts' ops that have one entry for each expert along dim 0."""
    for node in graph.nodes:
        if node.is_forward and node.op.target in EXPERTS:
            yield from (value for value, dims in node.slots if dims[:1] == (("expert",),))
