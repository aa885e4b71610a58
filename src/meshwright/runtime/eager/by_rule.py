"""Runs an op by its sharding rule, as `planning.py` has planned it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshwright.decompositions.graph import run_op
from meshwright.distributed.calls import meet
from meshwright.distributed.rank import neutral
from meshwright.ir.layout import Layout
from meshwright.ir.program import Symbolic, Value
from meshwright.runtime.eager.distribution import Distribution, dense_strides
from meshwright.runtime.eager.partials import as_partial
from meshwright.runtime.eager.planning import OpPlan, ShardedOp
from meshwright.runtime.eager.reshard import local_under, route_between
from meshwright.runtime.eager.shard import LocalShard, Memory, OpCall, absent_local, map_tensors

_CPU = torch.device("cpu")


def run_plan(call: OpCall, plan: OpPlan) -> Any:
    """Runs an op that is no view, and returns its results, each with memory of its own.

    A result that has a single element is sent to every stage, so that any one rank can read it alone. Only in
    a model's backward may a result be left partial.
    """
    shards = dict(zip(plan.inputs, call.operands))
    device = next((each.local.device for each in call.operands if not each.local.is_cpu), _CPU)
    is_backward = call.running is not None and not call.running.depth
    name, description, pending = call.name, call.description, {}
    for step, spent in zip(plan.steps, plan.spent):
        results = _run_step(step, [shards[value] for value in step.op.inputs], device, description)
        for value, made, distribution, local in zip(step.op.outputs, step.made, step.results, results):
            may_wait = (
                is_backward and step is plan.steps[-1] and all(kind == "sum" for _, kind in made.partial)
            )
            if made.partial and may_wait:
                pending[value] = tuple(axis for axis, _ in made.partial)
            elif made.partial:
                local = _reduced(local, made, distribution, description)
            shards[value] = _intermediate(distribution, local, name)
        for value in spent:
            del shards[value]
    outputs = iter(plan.outputs)

    def result(meta: Tensor) -> LocalShard:
        shard = shards[value := next(outputs)]
        is_number = shard.distribution.numel <= 1 and not is_backward
        target = call.context.replicated(shard.shape) if is_number else shard.distribution
        local = local_under(shard, target, description)
        local = local.clone() if value in plan.aliased else local
        made = LocalShard.of(
            target, local, dense_strides(shard.shape, meta.stride()), "" if target.is_replicated else name
        )
        return as_partial(made, pending[value], description) if value in pending else made

    return map_tensors(result, plan.metas)


def _intermediate(distribution: Distribution, local: Tensor, name: str) -> LocalShard:
    return LocalShard(distribution, local, distribution.contiguous_strides, 0, Memory(local), name)


def _run_step(
    step: ShardedOp, operands: Sequence[LocalShard], device: torch.device, call: str
) -> list[Tensor]:
    """Reshards the operands, and runs the kernel on them."""
    given = [local_under(operand, wanted, call) for operand, wanted in zip(operands, step.operands)]
    return run_kernel(step, [x.contiguous() for x in given] if step.is_dense else given, device)


def _reduced(local: Tensor, partial: Layout, distribution: Distribution, call: str) -> Tensor:
    meet(f"{call} {list(distribution.shape)}")
    if not distribution.is_held:
        return local
    return route_between(distribution, partial, distribution.layout, local.dtype).run(
        local, may_overwrite=True
    )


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
