"""A folded program as a graph of ops and tensors, on which layouts are decided.

A folded program calls one function for each repeat of a block. The graph has each function's ops once, so all
repeats get the same layouts, and more layers cost no more work.
"""

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass

from meshwright.ir.layout import Layout
from meshwright.ir.mesh import REPLICA_AXES
from meshwright.ir.program import Function, Op, Port, Program, Value
from meshwright.ir.sizes import Size, product
from meshwright.rules.ranges import exact_rules
from meshwright.rules.registry import pointwise, replicated
from meshwright.rules.rule import FIRST, Dims, Rule, RuleKind
from meshwright.rules.strategy import factor_offsets, locate

EXIT = object()  # The target of the op through which a value leaves its function.


@dataclass(frozen=True, eq=False)
class Node:
    """An op with its sharding rule. `has_rule` is false if it has none, and so runs replicated."""

    op: Op
    rule: Rule
    has_rule: bool
    is_forward: bool
    position: int

    @functools.cached_property
    def slots(self) -> list[tuple[Value, Dims]]:
        """Each input and output of the op, with the rule's factors for each of its dims."""
        return list(zip(self.op.inputs + self.op.outputs, self.rule.inputs + self.rule.outputs))


class ShardingGraph:
    """The ops of a folded program, and which of them touch each tensor.

    Values that calls pass to one another must share a layout, so they count as one *tensor*.
    """

    def __init__(
        self, program: Program, whole_draws: bool, gathers_outputs: bool = True, per_rank: bool = False
    ) -> None:
        """With `whole_draws`, random ops run replicated, to give the same numbers as on one device.

        With `per_rank`, each replica runs the program on a batch of its own.
        """
        self.private_axes = REPLICA_AXES if per_rank else ()  # Only stored weights may be split along these.
        self.program, self._gathers_outputs = program, gathers_outputs
        self.bodies: dict[Function, list[Node]] = {}
        self.nodes: list[Node] = []
        self._rules = exact_rules(program)
        forward = {call.target for call in program.forward}
        for function in program.functions:
            self.bodies[function] = [
                self._add(op, function in forward, whole_draws) for op in _with_exits(function)
            ]
        self._parents: dict[Value, Value] = {}
        for call in program.ops:
            for pair in (*zip(call.inputs, call.target.inputs), *zip(call.outputs, self.exits(call.target))):
                self._unite(*pair)
        self.ports: dict[Value, Port] = {self.tensor(port.value): port for port in program.inputs}
        self.neighbours: dict[Value, list[tuple[Node, Dims]]] = defaultdict(list)
        for node in self.nodes:
            for value, dims in node.slots:
                self.neighbours[self.tensor(value)].append((node, dims))
        self.producers = Counter(self.tensor(value) for node in self.nodes for value in node.op.outputs)
        self.uses = self._count_uses()
        # A search follows the same dims through the graph for every mesh and axis.
        self.dims_with = functools.cache(self._dims_with)
        self.locate = functools.cache(locate)

    def tensor(self, value: Value) -> Value:
        """Returns the value that represents all those that share a layout with this one."""
        while value in self._parents:
            value = self._parents[value]
        return value

    def output_layout(self, made: Layout) -> Layout:
        """Returns the layout in which the program returns an output that it has made in this one."""
        return Layout.replicated(len(made.dims)) if self._gathers_outputs else made.with_partial(())

    def exits(self, function: Function) -> list[Value]:
        """Returns a function's results as its callers see them: the outputs of its `EXIT` ops."""
        body = self.bodies[function]
        return [node.op.output for node in body[len(body) - len(function.outputs) :]]

    def _dims_with(self, node: Node, factor: str, blocks: Size) -> list[tuple[Value, int, Size]]:
        """Returns each tensor and dim in which an op has a factor, and `blocks` as that dim counts them."""
        return [
            (self.tensor(value), position, product((offset, blocks)))
            for value, dims in node.slots
            for position, dim in enumerate(dims)
            for name, offset in factor_offsets(node.rule, dim)
            if name == factor
        ]

    def _add(self, op: Op, is_forward: bool, whole_draws: bool) -> Node:
        rule = pointwise(op, linear=FIRST, kind=RuleKind.VIEW) if op.target is EXIT else self._rules[op]
        used = replicated(op) if rule is None or (whole_draws and op.draws) else rule
        self.nodes.append(Node(op, used, rule is not None, is_forward, len(self.nodes)))
        return self.nodes[-1]

    def _unite(self, first: Value, second: Value) -> None:
        """Makes two values one tensor, as in union-find."""
        first, second = self.tensor(first), self.tensor(second)
        if first is not second:
            self._parents[first] = second

    def _count_uses(self) -> Counter[Value]:
        """Counts the ops that read each op's output, inside its function or, after a call, outside it."""
        uses = Counter(value for function in self.bodies for op in function.ops for value in op.inputs)
        outer = Counter(port.value for port in self.program.outputs)
        for call in self.program.ops:
            for actual, formal in zip(call.inputs, call.target.inputs):
                outer[actual] += uses[formal]
        most: Counter[Value] = Counter()
        for call in self.program.ops:
            for formal, actual in zip(call.target.outputs, call.outputs):
                most[formal] = max(most[formal], outer[actual])
        return uses + most


def _with_exits(function: Function) -> list[Op]:
    """Returns a function's ops, then an `EXIT` op for each result, at which that result can be resharded."""
    modules = {value: op.module for op in function.ops for value in op.outputs}
    return [*function.ops, *(Op(EXIT, {"x": v}, (v.twin(),), modules[v]) for v in function.outputs)]
