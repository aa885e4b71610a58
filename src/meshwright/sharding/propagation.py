"""Sharding propagation: spreads cuts from op to op, forward and backward, until nothing changes.

Strategies and layouts only ever gain axes. So propagation ends, and what is decided first stays.
"""

import heapq
import math
from dataclasses import replace

from meshwright.ir.layout import Layout, is_spent
from meshwright.ir.mesh import DATA_AXES, Mesh
from meshwright.ir.program import Role, Value
from meshwright.ir.sizes import evaluate_shape
from meshwright.rules.rule import Rule, RuleKind
from meshwright.rules.strategy import Operand, Strategy, input_layouts, merge, output_layouts
from meshwright.sharding.graph import Node, ShardingGraph

# Lowest first. Views and element-wise ops have one obvious strategy, so they go before ops with a choice.
_URGENCY = {
    RuleKind.VIEW: 0,
    RuleKind.POINTWISE: 0,
    RuleKind.OTHER: 1,
    RuleKind.CONTRACTION: 2,
    RuleKind.ATTENTION: 2,
}

# Why each tensor is sharded along each axis, oldest first: the dim that the axis cuts, and the op whose rule
# brought it there. The op is None where the axis started, as at a hint.
Causes = dict[tuple[Value, str], tuple[int, Node | None]]


class Propagation:
    """The layouts and strategies found so far. `pin` and `offer` start cuts, and `run` spreads them."""

    def __init__(self, graph: ShardingGraph, mesh: Mesh) -> None:
        self.graph, self.mesh = graph, mesh
        self.strategies: dict[Node, Strategy] = dict.fromkeys(graph.nodes, Strategy())
        self.pinned: set[Value] = set()
        self.replicated = frozenset(DATA_AXES)  # The axes that do not spread to parameters.
        self.barred: set[tuple[Value, str]] = set()  # Other tensors to which an axis does not spread.
        self.causes: Causes = {}
        self._layouts: dict[Value, Layout] = {}
        self._elements: dict[object, int] = {}  # By the token of a value.
        self._rules: dict[Node, Rule] = {}
        self._queue: list[tuple[int, int]] = []
        self._queued: set[Node] = set()

    def layout(self, value: Value) -> Layout:
        return self._layouts.get(self.graph.tensor(value)) or Layout.replicated(value.ndim)

    def elements(self, value: Value) -> int:
        if value.token not in self._elements:
            self._elements[value.token] = math.prod(evaluate_shape(value.shape, self.graph.program.sizes))
        return self._elements[value.token]

    def pin(self, value: Value, layout: Layout) -> None:
        """Fixes a value's layout, so that propagation changes neither its sharded nor its replicated dims."""
        tensor = self.graph.tensor(value)
        self.pinned.add(tensor)
        self._set(tensor, layout)

    def bind_users(self, value: Value) -> None:
        """Makes the ops that touch a pinned value use it in that layout, with no reshard."""
        for node, dims in self.graph.neighbours[self.graph.tensor(value)]:
            rule = self._rules.get(node, node.rule)
            kept = tuple(cut for cut in self.strategies[node].cuts if not any(cut[0] in dim for dim in dims))
            own = merge(rule, [Operand(dims, self.layout(value), 1)], self.mesh, Strategy())
            others = tuple(cut for cut in kept if cut[1].axis not in own.axes)
            if rule is node.rule:
                self.strategies[node] = Strategy(own.cuts + others)
            self._rules[node] = replace(rule, pinned=rule.pinned.union(*dims))

    def offer(self, value: Value, layout: Layout, cause: Node | None = None) -> None:
        """Adds to a value's layout those cuts of `layout` that do not conflict with it."""
        tensor = self.graph.tensor(value)
        if tensor in self.pinned:
            return
        port = self.graph.ports.get(tensor)
        old = new = self.layout(tensor)
        if old.axes.issuperset(layout.cut_axes):
            return
        for dim, cuts in enumerate(layout.dims):
            for cut in cuts:
                is_replicated = port and port.role is Role.PARAMETER and cut.axis in self.replicated
                is_barred = is_replicated or (tensor, cut.axis) in self.barred
                if not is_barred and not is_spent(new.dims[dim], cut, self.mesh):
                    new = new.with_cut(dim, cut) or new
        if new is not old:
            self._set(tensor, new, cause)

    def run(self) -> None:
        """Visits each op whose tensors changed, merges their cuts into its strategy, and offers them to the
        rest.
        """
        while self._queue:
            node = self.graph.nodes[heapq.heappop(self._queue)[1]]
            self._queued.remove(node)
            strategy = self.strategies[node] = self._merged(node)
            layouts = input_layouts(node.rule, strategy) + output_layouts(node.rule, strategy)
            for (value, _), layout in zip(node.slots, layouts):
                self.offer(value, layout, node)

    def _merged(self, node: Node) -> Strategy:
        """Returns an op's strategy with its tensors' cuts added."""
        rule, strategy = self._rules.get(node, node.rule), self.strategies[node]
        operands = [Operand(dims, self.layout(value), self.elements(value)) for value, dims in node.slots]
        axes = {axis for operand in operands for axis in operand.layout.cut_axes}
        if not rule.exchanged and axes <= strategy.axes:  # Only an exchange can use an axis twice.
            return strategy
        return merge(rule, operands, self.mesh, strategy)

    def _set(self, tensor: Value, layout: Layout, cause: Node | None = None) -> None:
        """Records a new layout, and queues the ops that touch the tensor."""
        self._layouts[tensor] = layout
        for dim, cuts in enumerate(layout.dims):
            for cut in cuts:
                self.causes.setdefault((tensor, cut.axis), (dim, cause))
        for node, _ in self.graph.neighbours[tensor]:
            if node not in self._queued:
                self._queued.add(node)
                heapq.heappush(self._queue, (_URGENCY[node.rule.kind], node.position))
