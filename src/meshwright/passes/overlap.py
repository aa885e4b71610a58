"""The `overlap` pass, which hides collectives behind compute."""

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
    """How many bytes of async collectives may be in flight."""

    together: float  # For several collectives at once.
    alone: float  # For just one. It may be higher, so that a large bucket or output layer still overlaps.

    def holds(self, sizes: Sequence[int]) -> bool:
        return sum(sizes) <= (self.together if len(sizes) > 1 else self.alone)


@register
class Overlap(Pass):
    """Splits each collective into an early start and a late wait.

    It prefetches weights, lets gradients reduce while backward goes on, and runs the matmuls for weight
    gradients during the collectives on activations. A collective in flight holds memory, so their bytes are
    limited.
    """

    name = "overlap"
    kind = Kind.COMMUNICATION

    # The limit for prefetched weights, and separately for gradients. By default `_usual_budget` sets it.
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
            most = room // 2 if room >= 0 else math.inf  # A step that cannot fit anyway is not slowed down.
            usual = min(_usual_budget(step, context, weights | tails, size), most)
            # On a CPU, overlap gains too little to be worth more memory.
            budget = _InFlightLimit(usual, usual if pricer.device.type == "cpu" else most)

        def rewrite(ops: Sequence[Op]) -> Iterator[Op]:
            ops = list(_with_weight_gradients_delayed(ops, flow, weights, tails, context))
            delayable = tails | _read_only_by_backward(ops, flow) - weights
            return _with_late_waits(list(_prefetched(ops, weights, size, budget)), delayable, size, budget)

        return replace(programs, step=map_phases(step, rewrite))


def _read_only_by_backward(ops: Sequence[Op], flow: Flow) -> set[Op]:
    """Returns the collectives among `ops` whose results are read only in the other phase, by backward.

    They count against the limit as gradients do. Otherwise each would hold its operand until forward ends.
    """
    own = set(ops)
    readers = {
        op: [r for value in op.outputs for r in flow.readers[value]] for op in ops if is_collective(op)
    }
    return {op for op, later in readers.items() if later and own.isdisjoint(later)}


def _usual_budget(step: Program, context: Context, movable: set[Op], size: Callable[[Op], int]) -> int:
    """Returns the default limit on bytes in flight: half of the largest block's collectives of one kind.

    If one collective is over half of its block, as a block's bucket or its experts are, the limit is all of
    that block's. In a model with no blocks, it is the largest collective.
    """
    by_block: dict[tuple[str, object], list[int]] = defaultdict(list)
    for op in step.backward or step.forward:
        if op in movable and is_collective(op):
            by_block[context.block_of(op), op.target].append(size(op))
    budgets = []
    for (block, _), sizes in by_block.items():
        if block:
            total = sum(sizes)
            budgets.append(total if 2 * max(sizes) > total else total // 2)
    return max(budgets or map(max, by_block.values()), default=0)


def _with_weight_gradients_delayed(
    ops: Sequence[Op], flow: Flow, weights: set[Op], tails: set[Op], context: Context
) -> Iterator[Op]:
    """Yields the ops, with each weight-gradient matmul moved behind its block's next blocking collective.

    A blocking collective is one on activations, as under `tp`. The matmul can then run while it is in flight.
    """
    blocking = {op for op in ops if is_collective(op)} - weights - tails
    if not blocking:
        yield from ops
        return
    early: set[Op] = set()  # The ops that a blocking collective follows in the same block.
    block = None
    for op in reversed(ops):
        if block is not None and block == context.block_of(op):
            early.add(op)
        else:
            block = None
        if op in blocking:
            block = context.block_of(op)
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
    """Yields the ops, with weights' collectives moved earlier.

    On reaching the place of one such collective, it also issues as many of the next as fit the budget.
    """
    maker = {value: op for op in ops if op in weights for value in op.outputs}
    gathers = [op for op in ops if op in weights and is_collective(op)]
    upcoming = deque(op for op in gathers if not any(map(is_collective, lineage(op, maker))))
    early: dict[Op, int] = {}  # The bytes of each prefetched collective whose own place is still to come.
    done: set[Op] = set()
    for op in ops:
        if op not in weights:
            yield op
            continue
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
    """Yields the ops, with each collective split into an async start, and a wait before its first reader.

    Readers in `tails` do not force the wait, and are delayed with it. When the collectives in `tails` exceed
    the budget, the oldest are waited for.
    """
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
        # The wait keeps operands alive, except those that were copied: by an all-reduce, or by a cast.
        uncast = tuple(value for value in op.inputs if value.dtype == op.output.dtype)
        held = () if op.target is Reshard.ALL_REDUCE else uncast
        pending[op] = [Op(Control.WAIT, {"x": start.outputs, "held": held}, op.outputs, op.module)]
        unmade.update(dict.fromkeys(op.outputs, op))
        yield start
        in_flight = [collective for collective in pending if collective in tails] if op in tails else []
        while not budget.holds(list(map(size, in_flight))):
            yield from finish(in_flight.pop(0))
    for collective in list(pending):
        yield from finish(collective)
