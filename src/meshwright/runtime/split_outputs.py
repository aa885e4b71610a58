"""Converts between a compiled step's shards of its outputs, and the sharded tensors that the user sees."""

from torch import Tensor

from meshwright.distributed.rank import Rank
from meshwright.ir.program import Value
from meshwright.ir.sizes import Bindings, evaluate_shape
from meshwright.runtime.eager.distribution import Distribution, context_of, distribution_of
from meshwright.runtime.eager.reshard import local_under
from meshwright.runtime.eager.shard import LocalShard
from meshwright.runtime.eager.tensor import ShardedTensor


def _distribution(value: Value, rank: Rank, sizes: Bindings) -> Distribution:
    context, shape = context_of(rank.mesh, rank.number), evaluate_shape(value.shape, sizes)
    return distribution_of(context, shape, value.layout.at_sizes(sizes, rank.mesh), context.all_stages)


def as_sharded(local: Tensor, value: Value, rank: Rank, sizes: Bindings) -> Tensor:
    """Returns the tensor that stands for all of an output, given this rank's shard of it."""
    distribution = _distribution(value, rank, sizes)
    return ShardedTensor(LocalShard.of(distribution, local, distribution.contiguous_strides, ""))


def own_cotangent(grad: ShardedTensor, value: Value, rank: Rank, sizes: Bindings) -> Tensor:
    """Returns the shard of an output's gradient that backward takes as `value`."""
    grad.shard.memory.before_use()
    return local_under(grad.shard, _distribution(value, rank, sizes), "the model's backward")
