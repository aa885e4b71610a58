"""Gives the gradient of a reduction or a look-up the distribution of the tensor that it was taken of.

Autograd builds such a gradient from a small one, by `expand` or `new_zeros`. Nothing in those calls says that
the result should be split, and for the logits of a whole batch it must be.
"""

import torch

from meshwright import torch_internals as internals
from meshwright.runtime.eager.distribution import Distribution, MeshContext
from meshwright.runtime.eager.elementwise import broadcast_to
from meshwright.runtime.eager.reshard import local_under
from meshwright.runtime.eager.shard import LocalShard, Memory, OpCall

aten = torch.ops.aten

SHRINKING = frozenset(
    getattr(packet, overload)
    for packet in (aten.sum, aten.mean, aten.nansum, aten.gather, aten.index_select, aten.index)
    for overload in packet.overloads()
)
_REMEMBERED = 1 << 12  # An older op's gradient is replicated, which only costs memory.


def remember(operand: Distribution) -> None:
    """Notes the operand of the op that autograd has just recorded."""
    if not operand.layout.cut_axes:
        return
    noted = operand.context.shrunk
    noted[internals.next_autograd_id() - 1] = operand
    if len(noted) > _REMEMBERED:
        del noted[next(iter(noted))]


def gradient_distribution(context: MeshContext, shape: tuple[int, ...]) -> Distribution | None:
    """Returns the distribution for a new tensor, if it is the gradient that autograd is now computing."""
    node = internals.running_autograd_id()
    found = None if node is None else context.shrunk.get(node)
    return found if found is not None and found.shape == shape else None


def expand_gradient(call: OpCall) -> LocalShard | None:
    """Runs an `expand` that makes such a gradient. Returns None for any other."""
    (small,), shape = call.operands, tuple(call.args[1])
    if (target := gradient_distribution(call.context, shape)) is None:
        return None
    small.memory.before_use()
    local = local_under(small, broadcast_to(target, small.shape), call.description).expand(target.local_shape)
    return LocalShard(target, local, small.on_meta().expand(shape).stride(), 0, Memory(local), small.name)
