"""Joins a block's weight all-gathers into one collective, and its gradient reduce-scatters into another."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from meshwright.cost.pricing import Pricer
from meshwright.ir.accumulation import AccumulationPhases
from meshwright.ir.analysis import Flow, common_module, gradient_tails, weight_ops
from meshwright.ir.primitives import cast
from meshwright.ir.program import Op, Program, Reshard, Value
from meshwright.ir.rewrite import in_dependency_order, map_phases
from meshwright.passes.blocks import BlockOf, block_calls

# A larger tensor is not bucketed: its latency is negligible, and a copy of it would take much memory.
MAX_MEMBER_BYTES = 1 << 30


def bucket_of(members: Sequence[Op]) -> Op:
    """Returns one collective that does the work of `members`, which have the same kind and axes."""
    if len(members) == 1:
        return members[0]
    args = {**members[0].args, "x": tuple(op["x"] for op in members)}
    return Op(members[0].target, args, tuple(op.output for op in members), common_module(members))


def with_block_buckets(step: Program, block_of: BlockOf, pricer: Pricer) -> Program:
    """Returns the step with each block's weight all-gathers joined, and its gradient reduce-scatters.

    Collectives share a bucket only if they belong to one call of the block, have the same axes, dtype and
    reduction, run for the same microbatches, and do not depend on one another.
    """
    weights, tails, accumulation = weight_ops(step), gradient_tails(step), AccumulationPhases(step)

    def groups(ops: Sequence[Op], kind: Reshard, movable: set[Op]) -> list[list[Op]]:
        found: dict[Hashable, list[Op]] = defaultdict(list)
        depths: dict[Value, int] = {}  # How many such collectives a value has been through.
        calls = block_calls(ops, block_of)
        for op in filter(movable.__contains__, ops):
            depth = max([depths.get(value, 0) for value in op.inputs])
            depths.update(dict.fromkeys(op.outputs, depth + (op.target is kind)))
            if op.target is not kind or len(op.inputs) > 1 or not block_of(op):
                continue
            if max(pricer.nbytes(op["x"]), pricer.nbytes(op.output)) <= MAX_MEMBER_BYTES:
                reduction = dict(op["x"].layout.partial).get(op["axes"][0])
                found[calls[op], depth, op["axes"], op.output.dtype, reduction, accumulation.of(op)].append(
                    op
                )
        return [members for members in found.values() if len(members) > 1]

    def rewrite(ops: Sequence[Op]) -> Sequence[Op]:
        gathers = groups(ops, Reshard.ALL_GATHER, weights)
        scatters = groups(ops, Reshard.REDUCE_SCATTER, tails - weights)
        ops = list(_at_first_member(ops, gathers, weights)) if gathers else ops
        return _at_last_member(ops, scatters) if scatters else ops

    return map_phases(step, rewrite)


def _at_first_member(ops: Sequence[Op], groups: Sequence[list[Op]], weights: set[Op]) -> Iterator[Op]:
    """Yields the ops with each group's bucket in place of its first member.

    The casts and views that the other members read move up with it.
    """
    buckets: dict[Op, Op] = {}
    for members in groups:
        buckets.update(dict.fromkeys(members, bucket_of(members)))
    maker = {value: op for op in ops if op in weights for value in op.outputs}
    done: set[Op] = set()

    def with_sources(op: Op) -> Iterator[Op]:
        if (op := buckets.get(op, op)) not in done:
            done.add(op)
            for source in filter(None, map(maker.get, op.inputs)):
                yield from with_sources(source)
            yield op

    for op in ops:
        yield from with_sources(op) if op in weights else (op,)


def _at_last_member(ops: Sequence[Op], groups: Sequence[list[Op]]) -> list[Op]:
    """Returns the ops with each group's bucket in place of its last member.

    The ops that read the earlier members move down behind it.
    """
    buckets = {members[-1]: bucket_of(members) for members in groups}
    earlier = {op for members in groups for op in members[:-1]}
    return in_dependency_order([buckets.get(op, op) for op in ops if op not in earlier])


def with_casts_in_buckets(step: Program) -> Program:
    """Returns the step without the float casts that only a bucket reads.

    A bucket copies its members into one buffer anyway, and that copy can cast them.
    """
    kinds = (Reshard.ALL_GATHER, Reshard.REDUCE_SCATTER)
    buckets = [op for op in step.ops if op.target in kinds and len(op.inputs) > 1]
    if not buckets or not (casts := [op for op in step.ops if op.target is cast]):
        return step
    flow, new = Flow(step, casts), dict[Op, Op | None]()
    for bucket in buckets:
        sources = {
            value: op["x"]
            for value in bucket.inputs
            if (op := flow.maker.get(value)) and flow.only_reader(value) and op["x"].layout == value.layout
            if value.dtype.is_floating_point and op["x"].dtype.is_floating_point
        }
        new |= dict.fromkeys(map(flow.maker.__getitem__, sources))
        new[bucket] = bucket.with_inputs([sources.get(value, value) for value in bucket.inputs])
    return map_phases(step, lambda ops: filter(None, map(new.get, ops, ops)))
