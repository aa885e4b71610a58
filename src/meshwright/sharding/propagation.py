"""Spreads cuts through the network, forward and backward, to a fixed point.

Strategies and layouts only ever gain axes, so it ends, and what is decided first stays.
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

_URGENCY = {
    RuleKind.VIEW: 0,
    RuleKind.POINTWISE: 0,
    RuleKind.OTHER: 1,
    RuleKind.CONTRACTION: 2,
    RuleKind.ATTENTION: 2,
}

# For a tensor and an axis, oldest first: the dim that the axis cut, and the op whose rule brought it there.
# That is None where the axis started.
Causes = dict[tuple[Value, str], tuple[int, Node | None]]


class Propagation:
    def __init__(self, network: ShardingGraph, mesh: Mesh) -> None:
        self.network, self.mesh = network, mesh
        self.strategies: dict[Node, Strategy] = dict.fromkeys(network.nodes, Strategy())
        self.pinned: set[Value] = set()
        self.replicated = frozenset(DATA_AXES)  # The axes that do not spread to parameters.
        self.barred: set[tuple[Value, str]] = set()  # Other tensors to which an axis does not spread.
        self.causes: Causes = {}
        self._layouts: dict[Value, Layout] = {}
        self._rules: dict[Node, Rule] = {}
        self._queue: list[tuple[int, int]] = []
        self._queued: set[Node] = set()

    def layout(self, value: Value) -> Layout:
        return self._layouts.get(self.network.tensor(value)) or Layout.whole(value.ndim)

    def elements(self, value: Value) -> int:
        return math.prod(evaluate_shape(value.shape, self.network.program.sizes))

    def pin(self, value: Value, layout: Layout) -> None:
        """Fix a layout, cuts and whole dims alike."""
        tensor = self.network.tensor(value)
        self.pinned.add(tensor)
        self._set(tensor, layout)

    def bind_users(self, value: Value) -> None:
        """Make the ops that touch a pinned value take it just as it is."""
        for node, dims in self.network.neighbours[self.network.tensor(value)]:
            rule = self._rules.get(node, node.rule)
            kept = tuple(cut for cut in self.strategies[node].cuts if not any(cut[0] in dim for dim in dims))
            own = merge(rule, [Operand(dims, self.layout(value), 1)], self.mesh, Strategy())
            others = tuple(cut for cut in kept if cut[1].axis not in own.axes)
            if rule is node.rule:
                self.strategies[node] = Strategy(own.cuts + others)
            self._rules[node] = replace(rule, pinned=rule.pinned.union(*dims))

    def offer(self, value: Value, layout: Layout, cause: Node | None = None) -> None:
        """Add those of the layout's cuts that the value has room for."""
        tensor = self.network.tensor(value)
        if tensor in self.pinned:
            return
        port = self.network.ports.get(tensor)
        old = new = self.layout(tensor)
        for dim, cuts in enumerate(layout.dims):
            for cut in cuts:
                is_replicated = port and port.role is Role.PARAMETER and cut.axis in self.replicated
                is_barred = is_replicated or (tensor, cut.axis) in self.barred
                if not is_barred and not is_spent(new.dims[dim], cut, self.mesh):
                    new = new.with_cut(dim, cut) or new
        if new is not old:
            self._set(tensor, new, cause)

    def run(self) -> None:
        while self._queue:
            node = self.network.nodes[heapq.heappop(self._queue)[1]]
            self._queued.remove(node)
            operands = [Operand(dims, self.layout(value), self.elements(value)) for value, dims in node.slots]
            strategy = merge(self._rules.get(node, node.rule), operands, self.mesh, self.strategies[node])
            self.strategies[node] = strategy
            layouts = input_layouts(node.rule, strategy) + output_layouts(node.rule, strategy)
            for (value, _), layout in zip(node.slots, layouts):
                self.offer(value, layout, node)

    def _set(self, tensor: Value, layout: Layout, cause: Node | None = None) -> None:
        self._layouts[tensor] = layout
        for dim, cuts in enumerate(layout.dims):
            for cut in cuts:
                self.causes.setdefault((tensor, cut.axis), (dim, cause))
        for node, _ in self.network.neighbours[tensor]:
            if node not in self._queued:
                self._queued.add(node)
                heapq.heappush(self._queue, (_URGENCY[node.rule.kind], node.position))
