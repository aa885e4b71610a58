"""Gradient accumulation: how a batch splits into microbatches, and when each op runs among them."""

import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass

import sympy

from meshwright.ir.primitives import over_microbatches
from meshwright.ir.program import Control, Op, Program, Role, Value, leaves, live_ops
from meshwright.ir.sizes import FIRST_ROW, ROWS, Bindings, Shape


@dataclass(frozen=True)
class MicrobatchSplit:
    """How a batch is divided into microbatches."""

    rows: sympy.Symbol  # The batch size.
    count: int  # How many microbatches are wanted.
    replicas: int  # How many ways data parallelism splits each microbatch.

    def bounds(self, sizes: Bindings) -> list[tuple[int, int]]:
        """Returns the first row and the size of each microbatch.

        Sizes are as equal as they can be while every edge is a multiple of `replicas`. No microbatch is
        empty, so a small batch gives fewer than `count`.
        """
        rows = sizes[self.rows]
        per_replica = -(-rows // self.replicas)
        count = min(self.count, per_replica)
        edges = [min(rows, self.replicas * -(-per_replica * part // count)) for part in range(count + 1)]
        return [(start, end - start) for start, end in itertools.pairwise(edges)]


def mentions_rows(op: Op) -> bool:
    """Whether the op's shapes or arguments depend on the microbatch's size or on its first row."""
    for value in op.inputs + op.outputs:
        if _has_rows(value.shape):
            return True
    if not op.may_have_sizes:
        return False
    return _has_rows(tuple([size for size in leaves(op.args.values()) if isinstance(size, sympy.Basic)]))


@functools.lru_cache(maxsize=1 << 12)
def _has_rows(sizes: Shape) -> bool:
    return any(isinstance(size, sympy.Basic) and size.has(ROWS, FIRST_ROW) for size in sizes)


class AccumulationPhases:
    """Sorts the ops of a one-microbatch program by when they run in a step of many microbatches.

    - `before_schedule`: sums over the batch that need no weights, such as the count of labels. They are
      computed over all microbatches before the schedule starts. There is one list for each round, since one
      such sum may read another.
    - `sums`: the sums over the batch that do need weights, such as the loss and the gradients.
    - `first_only`: ops that only the first microbatch runs. Their results are kept for the others.
    - `last_only`: values that depend on one of `sums`, and so exist only after the last microbatch.
    """

    def __init__(self, program: Program) -> None:
        self.before_schedule: list[list[Op]] = []
        self.sums: list[Op] = []
        self.first_only: set[Op] = set()
        self.last_only: dict[Value, Op | None] = {}  # The sum on which each value waits, if it is made here.
        self.coupling: Op | None = None  # A sum that some microbatch would need before it is complete.
        self._round_of: dict[Op, int] = {}
        if ROWS in program.sizes:
            self._classify(program)

    def of(self, op: Op) -> Hashable:
        """Returns a key for when the op runs. Ops may be merged into one only if their keys are equal."""
        return op in self.first_only, op.output in self.last_only, self._round_of.get(op)

    def _classify(self, program: Program) -> None:
        weighted = {port.value for port in program.ports(Role.PARAMETER, Role.RECEIVED)}
        varying = {port.value for port in program.inputs if ROWS in port.value.shape}
        self.last_only = {port.value: None for port in program.inputs if port.route and port.route.is_once}
        depth: dict[Value, int] = {}  # How many rounds of `before_schedule` each value waits for.
        kept: set[Value] = set()
        for op in program.ops:
            level = 0 if depth.keys().isdisjoint(op.inputs) else max([depth.get(v, 0) for v in op.inputs])
            is_weighted = not weighted.isdisjoint(op.inputs)
            is_varying = not varying.isdisjoint(op.inputs) or mentions_rows(op)
            for value in filter(self.last_only.__contains__, op.inputs):
                self.last_only.update(dict.fromkeys(op.outputs, self.last_only[value]))
                self.coupling = self.coupling or (self.last_only[value] if is_varying else None)
            if op.target is over_microbatches:
                is_varying = False
                if is_weighted:
                    self.sums.append(op)
                    self.last_only[op.output] = op
                else:
                    if level == len(self.before_schedule):
                        self.before_schedule.append([])
                    self.before_schedule[level].append(op)
                    level += 1
            elif (
                op.is_kept
                or (level and not is_varying and not is_weighted)
                or (op.target is Control.WAIT and op.inputs[0] in kept)
            ):
                self.first_only.add(op)
                kept.update(op.outputs)
            if level:
                depth.update(dict.fromkeys(op.outputs, level))
            if is_weighted:
                weighted.update(op.outputs)
            if is_varying:
                varying.update(op.outputs)
        for level, sums in reversed(list(enumerate(self.before_schedule))):
            self._round_of |= dict.fromkeys(live_ops(program.ops, {op.output for op in sums}), level)
