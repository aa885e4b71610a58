"""Partial sums in a model's backward, which are reduced only when they are read.

A weight's gradient is then never all-reduced: it reaches `gradients.py` as it is, and is reduce-scattered in
a bucket. And gradients that are added up share one collective.
"""

from typing import Any

import torch
from torch import Tensor

from meshwright.distributed.calls import meet
from meshwright.runtime.eager.distribution import Distribution
from meshwright.runtime.eager.elementwise import run_elementwise
from meshwright.runtime.eager.reshard import route_between
from meshwright.runtime.eager.shard import LocalShard, Memory, OpCall

aten = torch.ops.aten

_SUMS = (aten.add.Tensor, aten.add_.Tensor)
_COPIES = (aten.clone.default, aten._to_copy.default)


class PartialMemory(Memory):
    """Memory that holds this rank's term of a sum. The sum is made in place, so views see it too."""

    __slots__ = ("call", "distribution", "pending")

    def __init__(self, root: Tensor, distribution: Distribution, axes: tuple[str, ...], call: str) -> None:
        super().__init__(root)
        self.distribution, self.pending, self.call = distribution, axes, call

    def before_use(self) -> None:
        if not self.pending:
            return
        own, root = self.distribution, self.root
        partial = own.layout.with_partial((axis, "sum") for axis in self.pending)
        self.pending = ()
        meet(f"{self.call} {list(own.shape)}")
        if own.is_held:
            root.copy_(route_between(own, partial, own.layout, root.dtype).run(root, may_overwrite=True))


def as_partial(shard: LocalShard, axes: tuple[str, ...], call: str) -> LocalShard:
    """Marks a new tensor as one term of a sum over these axes, and returns it."""
    shard.memory = PartialMemory(shard.local, shard.distribution, axes, call)
    return shard


def keeps_partials(call: OpCall) -> bool:
    """Whether an op is a copy, an upcast or a sum of tensors that are all partial in the same way."""
    first = call.operands[0]
    if call.func in _COPIES:
        dtype = call.kwargs.get("dtype") or first.local.dtype
        return bool(first.memory.pending) and torch.promote_types(dtype, first.local.dtype) == dtype
    if call.func not in _SUMS or len(call.operands) != 2 or not first.memory.pending:
        return False
    second = call.operands[1]
    return (first.memory.pending, first.distribution) == (second.memory.pending, second.distribution)


def run_on_partials(call: OpCall) -> Any:
    """Runs an op for which `keeps_partials` holds."""
    result = run_elementwise(call)
    return result and as_partial(result, call.operands[0].memory.pending, call.description)
