"""Runs an op on gathered operands, on every rank. That is right for any op, so it serves those with no rule.

Random ops run so too. Each rank draws the numbers that one device would, and keeps its shard of them.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.distributed.calls import meet
from meshwright.distributed.checksums import checksum
from meshwright.distributed.process_group import all_gather_object
from meshwright.rules.factories import FILLED_BY_CHANCE
from meshwright.runtime.eager.distribution import dense_strides
from meshwright.runtime.eager.reshard import gather, own_part, resharded
from meshwright.runtime.eager.shard import LocalShard, OpCall, map_tensors
from meshwright.torch_internals import wait_for_work

aten = torch.ops.aten

# Random ops that use only the shape and the dtype of their first operand.
_IGNORE_VALUES = frozenset(
    {*FILLED_BY_CHANCE, aten.uniform_.default, aten.normal_.default, aten.bernoulli_.float}
    | {aten.exponential_.default, aten.cauchy_.default, aten.geometric_.default, aten.log_normal_.default}
)


def run_on_full_tensors(call: OpCall) -> Any:
    """Gathers the operands, runs the op, and copies this rank's part back to those that it wrote to.

    A result with the shape of a split operand is split as that is, and any other is replicated.
    """
    full: dict[int, Tensor] = {}

    def gathered(operand: LocalShard) -> Tensor:
        if id(operand) not in full:
            is_needed = operand.distribution.is_replicated or call.func not in _IGNORE_VALUES
            full[id(operand)] = gather(operand, call.description) if is_needed else _unfilled(operand)
        return full[id(operand)]

    results = call.run_on(gathered)
    wait_for_work(results)
    for operand in call.written:
        if not operand.distribution.is_replicated:
            operand.local.copy_(own_part(full[id(operand)], operand.distribution))
    split = {
        each.shape: each.distribution for each in call.operands[::-1] if not each.distribution.is_replicated
    }

    def result(tensor: Tensor) -> Any:
        if tensor.layout != torch.strided or tensor.is_quantized:
            return tensor
        shard = LocalShard.replicated(call.context, tensor)
        if call.written or tensor.numel() <= 1 or shard.shape not in split:
            return shard
        return replace(resharded(shard, split[shard.shape], call.description), name=call.name)

    return map_tensors(result, results)


def _unfilled(operand: LocalShard) -> Tensor:
    return operand.local.new_empty_strided(operand.shape, dense_strides(operand.shape, operand.strides))


def run_random(call: OpCall) -> Any:
    """Runs a random op with rank 0's generator, so that replicas agree even if the ranks' seeds differ."""
    device = call.operands[0].local.device
    generator = call.named().get("generator") or (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    with _state_of_first_rank(generator, call.description):
        return run_on_full_tensors(call)


@contextlib.contextmanager
def _state_of_first_rank(generator: torch.Generator, call: str) -> Iterator[None]:
    """Gives a generator rank 0's state for a while, on the ranks where it has another."""
    own = generator.get_state()
    checksums = meet(call, [checksum("", [own])])
    if all(each == checksums[0] for each in checksums):
        yield
        return
    generator.set_state(all_gather_object(own if dist.get_rank() == 0 else None, len(checksums))[0])
    try:
        yield
    finally:
        if checksums[dist.get_rank()] != checksums[0]:
            generator.set_state(own)
