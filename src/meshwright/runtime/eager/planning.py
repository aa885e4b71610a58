"""Works out how a rank runs one op on shards, from the op's rule. The answer is cached for equal calls."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.decompositions.canonical import CANONICALIZERS
from meshwright.decompositions.graph import Graph
from meshwright.decompositions.softmax import OVER_SHARDED_CLASSES, class_dim
from meshwright.errors import RuleError
from meshwright.ir.layout import Layout
from meshwright.ir.liveness import last_reads, may_alias
from meshwright.ir.program import Op, Value, map_leaves
from meshwright.ir.sizes import evaluate
from meshwright.rules.registry import revision, rule_for
from meshwright.rules.rule import Rule, RuleKind
from meshwright.rules.strategy import Operand, Strategy, input_layouts, local_op, merge, output_layouts
from meshwright.runtime.eager.distribution import (
    Distribution,
    MeshContext,
    Strides,
    common_holders,
    distribution_of,
)
from meshwright.runtime.eager.shard import LocalShard, OpCall, meta_tensor
from meshwright.torch_internals import OpOverload, schema


@dataclass(frozen=True)
class ShardedOp:
    """One canonical op as this rank runs it."""

    op: Op  # With this rank's sizes in its arguments.
    operands: tuple[Distribution, ...]  # What each of `op.inputs` must have.
    made: tuple[Layout, ...]  # The layouts in which the kernel gives its results. They may be partial.
    results: tuple[Distribution, ...]  # Once any partial results are reduced.
    is_empty: bool  # Whether this rank's shard is empty, so that it has nothing to compute.
    is_dense: bool  # Whether the kernel needs contiguous operands.


@dataclass(frozen=True)
class OpPlan:
    """The canonical ops that a call becomes."""

    inputs: tuple[Value, ...]  # For the call's operands, in order.
    steps: tuple[ShardedOp, ...]
    spent: tuple[list[Value], ...]  # For each step, the values that nothing reads after it.
    outputs: tuple[Value, ...]
    metas: Any  # The call's results on the `meta` device.
    aliased: frozenset[Value]  # The values that may share memory with another.


class _TensorKey(NamedTuple):
    distribution: Distribution
    strides: Strides
    dtype: torch.dtype


class _ResultKey(NamedTuple):
    shape: tuple[int, ...]
    strides: Strides
    dtype: torch.dtype


class _LiteralKey(NamedTuple):
    kind: type  # Tells 1 from 1.0 and from True.
    value: Hashable


def plan_for(call: OpCall, results: Any = None) -> OpPlan | None:
    """Returns the plan for a call, or None if an op has no rule or a result's shape depends on values.

    For one of our kernels, `results` gives the shapes, strides and dtypes of the results, as tensors.
    """

    def key(leaf: Any) -> Hashable:
        if type(leaf) is LocalShard:
            return _TensorKey(leaf.distribution, leaf.strides, leaf.local.dtype)
        return _LiteralKey(type(leaf), leaf)

    named = call.named()
    keys = map_leaves(key, tuple(named.values()))
    like = (
        map_leaves(lambda x: _ResultKey(tuple(x.shape), x.stride(), x.dtype), results)
        if results is not None
        else None
    )
    settings = revision(), torch.get_default_dtype()
    return _plan(call.func, tuple(named), keys, like, call.running is not None, settings)


@functools.lru_cache(maxsize=1 << 13)
def _plan(
    func: Any, names: tuple[str, ...], keys: tuple[Any, ...], like: Any, is_in_model: bool, settings: Hashable
) -> OpPlan | None:
    """Makes the plan. `settings` is only part of the cache's key."""
    held: dict[Value, Distribution] = {}

    def as_value(key: Any) -> Any:
        if type(key) is _LiteralKey:
            return key.value
        held[value := Value(key.distribution.shape, key.dtype)] = key.distribution
        return value

    args = dict(zip(names, map_leaves(as_value, keys)))
    inputs, holders = tuple(held), common_holders(list(held.values()))
    if like is None:
        metas = _on_meta(func, dict(zip(names, keys)))
    else:
        metas = map_leaves(lambda key: meta_tensor(key.shape, key.strides, 0, key.dtype), like)
    tensors = [metas] if isinstance(metas, Tensor) else metas
    if not isinstance(tensors, list | tuple) or not tensors:
        return None
    slots = tuple(slot for slot, meta in enumerate(tensors) if isinstance(meta, Tensor))
    values = [Value(tuple(tensors[slot].shape), tensors[slot].dtype) for slot in slots]
    if (dim := _split_class_dim(func, args, held)) is not None:
        graph = Graph(lambda: "")
        outputs: tuple[Value, ...] = (OVER_SHARDED_CLASSES[func](graph, args, values[0], dim),)
        ops = graph.ops
    else:
        ops, outputs = _canonical(func, args, values, None if isinstance(metas, Tensor) else slots)
    context, steps = held[inputs[0]].context, []
    for op in ops:
        step = _sharded(op, [held[value] for value in op.inputs], context, holders, is_in_model)
        if step is None:
            return None
        held.update(zip(op.outputs, step.results))
        steps.append(step)
    views = [value for op in ops if may_alias(op.target) for value in op.outputs]
    spent = tuple(last_reads([step.op for step in steps], outputs))
    return OpPlan(inputs, tuple(steps), spent, outputs, metas, frozenset([*inputs, *views]))


def _split_class_dim(func: Any, args: dict[str, Any], held: dict[Value, Distribution]) -> int | None:
    """Returns the dim of a softmax or the like, if an operand is split along it."""
    if func not in OVER_SHARDED_CLASSES or (dim := class_dim(args, next(iter(held)).ndim)) is None:
        return None
    return dim if any(each.layout.dims[dim] for each in held.values()) else None


def _on_meta(func: OpOverload, keys: dict[str, Any]) -> Any:
    """Returns the call's results on the `meta` device, or None if it does not run there."""

    def argument(key: Any) -> Any:
        if type(key) is _LiteralKey:
            return torch.device("meta") if key.kind is torch.device else key.value
        return meta_tensor(key.distribution.shape, key.strides, 0, key.dtype)

    args, kwargs = schema(func).unbind({name: map_leaves(argument, key) for name, key in keys.items()})
    try:
        return func(*args, **kwargs)
    except Exception:  # If the call itself is wrong, it will raise again on the full tensors.
        return None


def _canonical(
    func: OpOverload, args: dict[str, Any], results: list[Value], slots: tuple[int, ...] | None
) -> tuple[list[Op], tuple[Value, ...]]:
    """Returns the ops that capture would record for a call, and the values of its results."""
    graph = Graph(lambda: "")
    canonicalize = CANONICALIZERS.get(func)
    found = canonicalize(graph, args, results[0] if slots is None else results) if canonicalize else None
    if found is None:
        found = graph.add(func, args, results, slots).outputs
    return graph.ops, (found,) if isinstance(found, Value) else tuple(found)


def _sharded(
    op: Op,
    operands: Sequence[Distribution],
    context: MeshContext,
    holders: tuple[int, ...],
    is_in_model: bool,
) -> ShardedOp | None:
    """Returns an op under the strategy that moves the least of its operands, or None if it has no rule."""
    try:
        rule = rule_for(op)
    except RuleError:
        return None
    if rule is None or rule.private:
        return None
    offers = [Operand(dims, each.layout, each.numel) for dims, each in zip(rule.inputs, operands)]
    allowed = replace(rule if is_in_model else _without_rounded_partials(op, rule), exchanged=frozenset())
    strategy = merge(allowed, offers, context.mesh, Strategy())
    made = output_layouts(rule, strategy)
    local = local_op(op, strategy, context.mesh)
    args = {
        name: map_leaves(lambda leaf: evaluate(leaf, context.bindings), argument)
        for name, argument in local.args.items()
    }

    def placed(value: Value, layout: Layout) -> Distribution:
        return distribution_of(context, value.shape, layout.with_partial(()), holders)

    wanted = dict(zip(op.inputs, map(placed, op.inputs, input_layouts(rule, strategy))))
    return ShardedOp(
        op=replace(local, args=args),
        operands=tuple(wanted[value] for value in local.inputs),
        made=made,
        results=tuple(map(placed, op.outputs, made)),
        is_empty=not all(evaluate(size, context.bindings) for size in local.extents),
        is_dense=rule.dense,
    )


def _without_rounded_partials(op: Op, rule: Rule) -> Rule:
    """Pins the summed factors of a 16-bit matmul outside the model.

    Each rank would round its own term, and iterations such as Muon's amplify that to several percent.
    """
    if rule.kind is not RuleKind.CONTRACTION or op.output.dtype.itemsize > 2:
        return rule
    kept = {factor for dim in rule.outputs[0] for factor in dim}
    return replace(rule, pinned=rule.pinned | (rule.sizes.keys() - kept))
