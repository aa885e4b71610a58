"""Lists the strategies of an op, and the layouts of a tensor, that one more mesh axis makes possible."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch

from meshwright.ir.layout import Cut, Cuts, Layout, cuts_over, is_spent
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Role, Value
from meshwright.ir.sizes import Size, product, quotient
from meshwright.rules.strategy import Strategy
from meshwright.sharding.choices import laid_over, legal
from meshwright.sharding.granularity import best_granularity
from meshwright.sharding.graph import Node, ShardingGraph

Subdim = tuple[Size, Size]  # Blocks and extent.


class Alternatives:
    """The options along one axis, among which the layout search chooses.

    Only cuts that propagate from a dim of an input are tried, at the granularity of heads or fused blocks. If
    `batch_size` is given, the axis never cuts the batch dim.
    """

    def __init__(self, graph: ShardingGraph, axis: str, mesh: Mesh, batch_size: Size = None) -> None:
        self._graph, self._axis, self._mesh = graph, axis, mesh
        self._of_dim: dict[tuple[Value, int], dict[Subdim, None]] = defaultdict(dict)
        self._of_factor: dict[tuple[Node, str], dict[Subdim, None]] = defaultdict(dict)
        self._batch_size = batch_size
        for tensor, port in graph.ports.items():
            for dim, size in enumerate(tensor.shape) if port.role in (Role.PARAMETER, Role.BATCH) else ():
                granularity = best_granularity(graph, tensor, dim, mesh.size(axis))
                is_batch_dim = port.role is Role.BATCH and dim == 0 and size == batch_size
                if size != 1 and not is_batch_dim:
                    self._spread(tensor, dim, (granularity.blocks, granularity.extent))
        for node in graph.nodes:  # Dims that no input has, such as an image's patches.
            for value, dims in node.slots:
                for dim, factors in enumerate(dims):
                    is_new = not self._of_dim[graph.tensor(value), dim] and len(factors) == 1
                    if (
                        is_new
                        and factors[0] in node.rule.free
                        and not self._includes_batch(value.shape[dim], dim)
                    ):
                        self._spread(graph.tensor(value), dim, (1, value.shape[dim]))
        self._may_be_partial = self._partial_tensors()

    def _includes_batch(self, size: Size, dim: int) -> bool:
        """Whether a dim is the batch dim, perhaps flattened with others."""
        if self._batch_size is None or self._batch_size == 1:
            return False
        return quotient(size, self._batch_size) is not None and (
            dim == 0 or not isinstance(self._batch_size, int)
        )

    def _spread(self, tensor: Value, dim: int, subdim: Subdim) -> None:
        """Records a subdim as worth cutting, here and in every dim and factor that it propagates to."""
        todo = [(tensor, dim, subdim[0])]
        while todo:
            tensor, dim, blocks = todo.pop()
            if (blocks, subdim[1]) in self._of_dim[tensor, dim]:
                continue
            self._of_dim[tensor, dim][blocks, subdim[1]] = None
            for node, dims in self._graph.neighbours[tensor]:
                found = self._graph.locate(node.rule, dims[dim], blocks, subdim[1])
                if (
                    found is None
                    or found[0] in node.rule.pinned
                    or (found[1], subdim[1]) in self._of_factor[node, found[0]]
                ):
                    continue
                self._of_factor[node, found[0]][found[1], subdim[1]] = None
                todo += self._graph.dims_with(node, *found)

    def _partial_tensors(self) -> set[Value]:
        """Returns the tensors that some strategy leaves partial."""
        graph, found = self._graph, set[Value]()
        for node in graph.nodes:
            rule = node.rule
            passes_partial = any(
                graph.tensor(node.op.inputs[i]) in found for group in rule.linear for i in group
            )
            for value, dims in zip(node.op.outputs, rule.outputs):
                sums = rule.reduction == "sum" and not set(rule.free) <= {
                    factor for dim in dims for factor in dim
                }
                if (passes_partial or sums) and value.dtype != torch.bool:
                    found.add(graph.tensor(value))
        return found

    def _cuts(self, subdims: Iterable[Subdim], others: Cuts) -> Iterator[Cut]:
        """Yields the axis's cut of each subdim, nested inside other axes' even cuts of the same subdim."""
        for blocks, extent in subdims:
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
        """Returns each strategy of `current`, which lack the axis, combined with every use of the axis."""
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
        """Returns each layout of `current`, which lack the axis, combined with every use of the axis."""
        found = []
        for rest in current:
            cuts = [
                [(dim, cut)]
                for dim in range(tensor.ndim)
                for cut in self._cuts(self._of_dim[tensor, dim], rest.dims[dim])
            ]
            found += [laid_over(rest, more, (), self._mesh) for more in [[], *cuts]]
            if tensor in self._may_be_partial:
                found.append(laid_over(rest, (), [self._axis], self._mesh))
        return list(dict.fromkeys(layout for layout in found if layout is not None))
