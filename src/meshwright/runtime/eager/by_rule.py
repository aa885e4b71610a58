"""Runs an op by its sharding rule, as `planning.py` has planned it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshwright.decompositions.graph import run_op
from meshwright.distributed.calls import meet
from meshwright.distributed.rank import neutral
from meshwright.ir.program import Symbolic, Value
from meshwright.runtime.eager.distribution import Distribution, dense_strides
from meshwright.runtime.eager.planning import OpPlan, ShardedOp
from meshwright.runtime.eager.reshard import local_under, route_between
from meshwright.runtime.eager.shard import LocalShard, Memory, OpCall, absent_local, map_tensors


def run_plan(call: OpCall, plan: OpPlan) -> Any:
    """Runs an op that is no view, and returns its results, each with memory of its own.

    No result is left partial. One that has a single element is sent to every stage, so that any one rank can
    read it alone.
    """
    shards = dict(zip(plan.inputs, call.operands))
    device = max((operand.local.device for operand in call.operands), key=lambda each: each.type != "cpu")
    for step in plan.steps:
        results = _run_step(step, [shards[value] for value in step.op.inputs], device, call.description)
        for value, distribution, local in zip(step.op.outputs, step.results, results):
            shards[value] = _intermediate(distribution, local, call.name)
    outputs = iter(plan.outputs)

    def result(meta: Tensor) -> LocalShard:
        shard = shards[value := next(outputs)]
        target = call.context.replicated(shard.shape) if meta.numel() <= 1 else shard.distribution
        local = local_under(shard, target, call.description)
        local = local.clone() if value in plan.aliased else local
        name = "" if target.is_replicated else call.name
        return LocalShard.of(target, local, dense_strides(shard.shape, meta.stride()), name)

    return map_tensors(result, plan.metas)


def _intermediate(distribution: Distribution, local: Tensor, name: str) -> LocalShard:
    return LocalShard(distribution, local, distribution.contiguous_strides, 0, Memory(local), name)


def _run_step(
    step: ShardedOp, operands: Sequence[LocalShard], device: torch.device, call: str
) -> list[Tensor]:
    """Reshards the operands, runs the kernel and reduces its partial results."""
    given = [local_under(operand, wanted, call) for operand, wanted in zip(operands, step.operands)]
    results = run_kernel(step, [x.contiguous() for x in given] if step.is_dense else given, device)
    for position, (layout, distribution) in enumerate(zip(step.made, step.results)):
        if layout.partial:
            meet(f"{call} {list(operands[0].shape)}")
            if distribution.is_held:
                route = route_between(distribution, layout, distribution.layout, results[position].dtype)
                results[position] = route.run(results[position])
    return results


def run_kernel(step: ShardedOp, operands: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Returns the local results of a step, from its local operands."""
    op = step.op
    if not step.results[0].is_held:
        return [absent_local(value.ndim, value.dtype, device) for value in op.outputs]
    if step.is_empty:
        reductions = [next((kind for _, kind in layout.partial), "sum") for layout in step.made]
        return [
            neutral(distribution.local_shape, value.dtype, reduction, device)
            for distribution, value, reduction in zip(step.results, op.outputs, reductions)
        ]
    known: dict[Any, Any] = {**dict(zip(op.inputs, operands)), Symbolic.DEVICE: device}
    return run_op(op, lambda leaf: known[leaf] if isinstance(leaf, Value | Symbolic) else leaf)


def as_view(step: ShardedOp) -> ShardedOp:
    """Returns a step in which `reshape` cannot copy, since a write to the result must reach the operand."""
    if step.op.target is not torch.ops.aten.reshape.default:
        return step
    op = step.op.with_args(torch.ops.aten.view.default, self=step.op["self"], size=step.op["shape"])
    return replace(step, op=op)
