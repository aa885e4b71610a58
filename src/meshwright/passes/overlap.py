"""Starts collectives early and waits late, within a bound on the bytes that this keeps alive."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import pydantic

from meshwright.cost.memory import peak_memory
from meshwright.ir.analysis import Flow, gradient_tails, is_collective, weight_ops
from meshwright.ir.program import Control, Op, Program, Reshard, Value
from meshwright.ir.rewrite import map_phases
from meshwright.passes.base import UNLIMITED, Context, Kind, Pass, Programs, register
from meshwright.passes.bucketing import lineage
from meshwright.rules.registry import is_matmul


class _InFlightLimit(NamedTuple):
    """Bytes in flight."""

    together: float
    alone: float  # A bucket or a head may be larger than a block, and must still travel beside compute.

    def holds(self, sizes: Sequence[int]) -> bool:
        return sum(sizes) <= (self.together if len(sizes) > 1 else self.alone)


@register
class Overlap(Pass):
    name = "overlap"
    kind = Kind.COMMUNICATION

    # For prefetched weights, and again for gradients in flight. By default half a block's, or one collective.
    max_bytes: pydantic.NonNegativeInt | None = None

    def why_not(self, programs: Programs, context: Context) -> str | None:
        return None if any(map(is_collective, programs.step.ops)) else "there are no collectives to hide"

    def run(self, programs: Programs, context: Context) -> Programs:
        step = programs.step
        flow = Flow(step, [op for op in step.ops if is_collective(op) or is_matmul(op)])
        weights, tails, pricer = weight_ops(step), gradient_tails(step), context.pricer(step)

        def size(op: Op) -> int:
            return max(sum(map(pricer.nbytes, values)) for values in (op.inputs, op.outputs))

        if self.max_bytes is not None:
            budget = _InFlightLimit(self.max_bytes, self.max_bytes)
        else:
            room = context.memory_limit
            if room < UNLIMITED:
                room -= sum(peak_memory(pricer, list(pricer.prices()), context.optimizer).values())
            most = room // 2 if room >= 0 else math.inf  # Past the limit, show the usual step.
            usual = min(_usual_budget(step, context, weights | tails, size), most)
            # A CPU rank hides too little to be worth more memory.
            budget = _InFlightLimit(usual, usual if pricer.device.type == "cpu" else most)

        def rewrite(ops: Sequence[Op]) -> Iterator[Op]:
            ops = list(_with_weight_gradients_delayed(ops, flow, weights, tails, context))
            unhurried = tails | _only_for_later(ops, flow) - weights
            return _with_late_waits(list(_prefetched(ops, weights, size, budget)), unhurried, size, budget)

        return replace(programs, step=map_phases(step, rewrite))


def _only_for_later(ops: Sequence[Op], flow: Flow) -> set[Op]:
    """Collectives that only backward reads. Left to its start, each would hold its operand until then."""
    own = set(ops)
    readers = {
        op: [r for value in op.outputs for r in flow.readers[value]] for op in ops if is_collective(op)
    }
    return {op for op, later in readers.items() if later and own.isdisjoint(later)}


def _usual_budget(step: Program, context: Context, movable: set[Op], size: Callable[[Op], int]) -> int:
    by_block: dict[tuple[str, object], list[int]] = defaultdict(list)
    for op in step.backward or step.forward:
        if op in movable and is_collective(op):
            by_block[context.block_of(op), op.target].append(size(op))
    # Half would not hold a weight that is most of its block, as experts are.
    budgets = [
        sum(own) // (1 if 2 * max(own) > sum(own) else 2) for (block, _), own in by_block.items() if block
    ]
    return max(budgets or map(max, by_block.values()), default=0)


def _with_weight_gradients_delayed(
    ops: Sequence[Op], flow: Flow, weights: set[Op], tails: set[Op], context: Context
) -> Iterator[Op]:
    """A product that only a weight's gradient needs moves behind the block's next blocking collective."""
    blocking = {op for op in ops if is_collective(op)} - weights - tails
    early: set[Op] = set()  # Those with a blocking collective ahead of them in their block.
    block = None
    for op in reversed(ops):
        if block is not None and block == context.block_of(op):
            early.add(op)
        else:
            block = None
        block = context.block_of(op) if op in blocking else block
    held: list[Op] = []
    unmade: set[Value] = set()
    for op in ops:
        is_delayed = (
            op in early
            and is_matmul(op)
            and all(
                tails.issuperset(flow.readers[value]) and (flow.readers[value] or value in flow.returned)
                for value in op.outputs
            )
        )
        if is_delayed or not unmade.isdisjoint(op.inputs):
            held.append(op)
            unmade.update(op.outputs)
            continue
        yield op
        if op in blocking:
            yield from held
            held, unmade = [], set()
    yield from held


def _prefetched(
    ops: Sequence[Op], weights: set[Op], size: Callable[[Op], int], budget: _InFlightLimit
) -> Iterator[Op]:
    """When the step comes to one weight's collective, it starts those of the next ones too."""
    maker = {value: op for op in ops for value in op.outputs}
    gathers = [op for op in ops if op in weights and is_collective(op)]
    upcoming = deque(op for op in gathers if not any(map(is_collective, lineage(op, maker))))
    early: dict[Op, int] = {}
    done: set[Op] = set()
    for op in ops:
        if op not in done:
            done.add(op)
            yield op
        if upcoming and upcoming[0] is op:
            upcoming.popleft()
        elif early.pop(op, None) is None:
            continue
        while upcoming and budget.holds([*early.values(), size(upcoming[0])]):
            early[upcoming[0]] = size(upcoming[0])
            needed = [*lineage(upcoming[0], maker), upcoming.popleft()]
            yield from dict.fromkeys(source for source in needed if source not in done)
            done.update(needed)


def _with_late_waits(
    ops: Sequence[Op], tails: set[Op], size: Callable[[Op], int], budget: _InFlightLimit
) -> Iterator[Op]:
    pending: dict[Op, list[Op]] = {}  # For each collective in flight, its wait and the ops behind that.
    unmade: dict[Value, Op] = {}

    def finish(collective: Op) -> Iterator[Op]:
        for op in pending.pop(collective):
            yield op
            for value in op.outputs:
                del unmade[value]

    for op in ops:
        if not is_collective(op) and unmade.keys().isdisjoint(op.inputs):
            yield op
            continue
        awaited = list(dict.fromkeys(unmade[value] for value in op.inputs if value in unmade))
        if len(awaited) == 1 and op in tails and not is_collective(op):
            pending[awaited[0]].append(op)
            unmade.update(dict.fromkeys(op.outputs, awaited[0]))
            continue
        for collective in awaited:
            yield from finish(collective)
        if not is_collective(op):
            yield op
            continue
        start = op.with_inputs(op.inputs, args={**op.args, "later": True}).copy({}, op.module)
        # An all-reduce works on its own copy, or on memory that nothing else needs. A cast makes a copy too.
        uncast = tuple(value for value in op.inputs if value.dtype == op.output.dtype)
        held = () if op.target is Reshard.ALL_REDUCE else uncast
        pending[op] = [Op(Control.WAIT, {"x": start.outputs, "held": held}, op.outputs, op.module)]
        unmade.update(dict.fromkeys(op.outputs, op))
        yield start
        flying = [collective for collective in pending if collective in tails] if op in tails else []
        while not budget.holds(list(map(size, flying))):
            yield from finish(flying.pop(0))
    for collective in list(pending):
        yield from finish(collective)
