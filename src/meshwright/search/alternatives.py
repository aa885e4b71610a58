"""What one more mesh axis can do at each op and on each tensor."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch

from meshwright.ir.layout import Cut, Cuts, Layout, cuts_over, is_spent
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Role, Value
from meshwright.ir.sizes import Size, product, quotient
from meshwright.rules.strategy import Strategy, factor_offsets, locate
from meshwright.sharding.choices import laid_over, legal
from meshwright.sharding.granularity import best_granularity
from meshwright.sharding.graph import Node, ShardingGraph

Digit = tuple[Size, Size]  # Blocks and extent.


class Alternatives:
    """A cut is worth trying where it spreads from an input's dim, at the grain of heads or fused blocks.

    `rows`, if given, is the batch size, which the axis then never cuts.
    """

    def __init__(self, graph: ShardingGraph, axis: str, mesh: Mesh, rows: Size = None) -> None:
        self._graph, self._axis, self._mesh = graph, axis, mesh
        self._of_dim: dict[tuple[Value, int], dict[Digit, None]] = defaultdict(dict)
        self._of_factor: dict[tuple[Node, str], dict[Digit, None]] = defaultdict(dict)
        self._rows = rows
        for tensor, port in graph.ports.items():
            for dim, size in enumerate(tensor.shape) if port.role in (Role.PARAMETER, Role.BATCH) else ():
                grain = best_granularity(graph, tensor, dim, mesh.size(axis))
                is_rows = port.role is Role.BATCH and dim == 0 and size == rows
                if size != 1 and not is_rows:
                    self._spread(tensor, dim, (grain.blocks, grain.extent))
        for node in graph.nodes:  # Dims that no input has, such as an image's patches.
            for value, dims in node.slots:
                for dim, factors in enumerate(dims):
                    is_new = not self._of_dim[graph.tensor(value), dim] and len(factors) == 1
                    if is_new and factors[0] in node.rule.free and not self._has_rows(value.shape[dim], dim):
                        self._spread(graph.tensor(value), dim, (1, value.shape[dim]))
        self._may_be_partial = self._partial_tensors()

    def _has_rows(self, size: Size, dim: int) -> bool:
        if self._rows is None or self._rows == 1:
            return False
        return quotient(size, self._rows) is not None and (dim == 0 or not isinstance(self._rows, int))

    def _spread(self, tensor: Value, dim: int, digit: Digit) -> None:
        todo = [(tensor, dim, digit[0])]
        while todo:
            tensor, dim, blocks = todo.pop()
            if (blocks, digit[1]) in self._of_dim[tensor, dim]:
                continue
            self._of_dim[tensor, dim][blocks, digit[1]] = None
            for node, dims in self._graph.neighbours[tensor]:
                found = locate(node.rule, dims[dim], blocks, digit[1])
                if (
                    found is None
                    or found[0] in node.rule.pinned
                    or (found[1], digit[1]) in self._of_factor[node, found[0]]
                ):
                    continue
                self._of_factor[node, found[0]][found[1], digit[1]] = None
                todo += [
                    (self._graph.tensor(other), position, product((offset, found[1])))
                    for other, other_dims in node.slots
                    for position, other_dim in enumerate(other_dims)
                    for factor, offset in factor_offsets(node.rule, other_dim)
                    if factor == found[0]
                ]

    def _partial_tensors(self) -> set[Value]:
        """Those that some strategy leaves as a pending sum."""
        graph, found = self._graph, set[Value]()
        for node in graph.nodes:
            rule = node.rule
            passes = any(graph.tensor(node.op.inputs[i]) in found for group in rule.linear for i in group)
            for value, dims in zip(node.op.outputs, rule.outputs):
                sums = rule.reduction == "sum" and not set(rule.free) <= {
                    factor for dim in dims for factor in dim
                }
                if (passes or sums) and value.dtype != torch.bool:
                    found.add(graph.tensor(value))
        return found

    def _cuts(self, digits: Iterable[Digit], others: Cuts) -> Iterator[Cut]:
        """Each digit's cut, inside those of other axes that split the same digit evenly."""
        for blocks, extent in digits:
            for other in others:
                rest = quotient(extent, other.extent)
                if (
                    other.blocks == blocks
                    and other.extent == self._mesh.size(other.axis)
                    and rest is not None
                ):
                    blocks, extent = product(other.subdim), rest
            for cut in cuts_over([self._axis], blocks, extent, self._mesh):
                if not is_spent(others, cut, self._mesh):
                    yield cut

    def strategies(self, node: Node, current: Sequence[Strategy]) -> list[Strategy]:
        """Each of `current`, which lack the axis, with every use of it."""
        rule, axis, found = node.rule, self._axis, []
        groups = [
            group
            for group in rule.linear
            if any(self._graph.tensor(node.op.inputs[i]) in self._may_be_partial for i in group)
        ]
        for rest in current:
            cuts = [
                [(factor, cut)]
                for factor in rule.free
                for cut in self._cuts(self._of_factor[node, factor], rest.cuts_of(factor))
            ]
            found += [legal(rule, [*rest.cuts, *more], rest.partials, self._mesh) for more in [[], *cuts]]
            found += [legal(rule, rest.cuts, [*rest.partials, (axis, group)], self._mesh) for group in groups]
        return list(dict.fromkeys(strategy for strategy in found if strategy is not None))

    def layouts(self, tensor: Value, current: Sequence[Layout]) -> list[Layout]:
        found = []
        for rest in current:
            cuts = [
                [(dim, cut)]
                for dim in range(tensor.ndim)
                for cut in self._cuts(self._of_dim[tensor, dim], rest.dims[dim])
            ]
            found += [laid_over(rest, more, (), self._mesh) for more in [[], *cuts]]
            found += [laid_over(rest, (), [self._axis], self._mesh)] * (tensor in self._may_be_partial)
        return list(dict.fromkeys(layout for layout in found if layout is not None))
