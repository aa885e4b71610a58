"""How often each op of a one-microbatch program runs in a step."""

import functools
from collections.abc import Hashable

import sympy

from meshwright.ir.primitives import over_microbatches
from meshwright.ir.program import Control, Op, Program, Role, Value, leaves, live_ops
from meshwright.ir.sizes import FIRST_ROW, ROWS, Shape


def mentions_rows(op: Op) -> bool:
    if any(_has_rows(value.shape) for value in op.inputs + op.outputs):
        return True
    return _has_rows(tuple([size for size in leaves(op.args.values()) if isinstance(size, sympy.Basic)]))


@functools.lru_cache(maxsize=1 << 12)
def _has_rows(sizes: Shape) -> bool:
    return any(isinstance(size, sympy.Basic) and size.has(ROWS, FIRST_ROW) for size in sizes)


class Cadence:
    """Sums over the batch that need no weights, such as the count of labels, are made first, in `rounds`.

    The other sums are complete only with the last microbatch, which alone runs the `late` ops that read them.
    The first microbatch alone runs the `kept` ops, and their results stay for the others.
    """

    def __init__(self, program: Program) -> None:
        self.rounds: list[list[Op]] = []
        self.sums: list[Op] = []
        self.kept: set[Op] = set()
        self.late: dict[Value, Op | None] = {}  # The sum on which each value waits, if it is made here.
        self.coupling: Op | None = None  # A sum that some microbatch would need before it is complete.
        self._early: dict[Op, int] = {}
        if ROWS in program.sizes:
            self._follow(program)

    def of(self, op: Op) -> Hashable:
        """Ops may be fused into one only where this is equal."""
        return op in self.kept, op.output in self.late, self._early.get(op)

    def _follow(self, program: Program) -> None:
        weighted = {port.value for port in program.ports(Role.PARAMETER, Role.RECEIVED)}
        varying = {port.value for port in program.inputs if ROWS in port.value.shape}
        self.late = {port.value: None for port in program.inputs if port.route and port.route.is_once}
        depth: dict[Value, int] = {}
        stay: set[Value] = set()
        for op in program.ops:
            level = 0 if depth.keys().isdisjoint(op.inputs) else max([depth.get(v, 0) for v in op.inputs])
            is_weighted = not weighted.isdisjoint(op.inputs)
            is_varying = not varying.isdisjoint(op.inputs) or mentions_rows(op)
            for value in filter(self.late.__contains__, op.inputs):
                self.late.update(dict.fromkeys(op.outputs, self.late[value]))
                self.coupling = self.coupling or (self.late[value] if is_varying else None)
            if op.target is over_microbatches:
                is_varying = False
                if is_weighted:
                    self.sums.append(op)
                    self.late[op.output] = op
                else:
                    self.rounds += [[]] * (level == len(self.rounds))
                    self.rounds[level].append(op)
                    level += 1
            elif (
                op.args.get("kept")
                or (level and not is_varying and not is_weighted)
                or (op.target is Control.WAIT and op.inputs[0] in stay)
            ):
                self.kept.add(op)
                stay.update(op.outputs)
            if level:
                depth.update(dict.fromkeys(op.outputs, level))
            if is_weighted:
                weighted.update(op.outputs)
            if is_varying:
                varying.update(op.outputs)
        for level, sums in reversed(list(enumerate(self.rounds))):
            self._early |= dict.fromkeys(live_ops(program.ops, {op.output for op in sums}), level)
