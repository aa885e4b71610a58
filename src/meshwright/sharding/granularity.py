"""Chooses which part of a dim an axis splits.

A hint says only "tp on this dim". Later ops may view that dim as heads, or as Q, K and V side by side, and
contiguous shards would have to be gathered there. So we first follow the dim through the program, to find a
view of it as `[blocks, extent, rest]` in which every op can keep `extent` split.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from meshwright.ir.layout import Layout, Spec, axes_of, cuts_over
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Value
from meshwright.ir.sizes import Size, divides, evaluate, magnitude, product, quotient
from meshwright.rules.rule import Dim, Rule
from meshwright.rules.strategy import factor_offsets
from meshwright.sharding.graph import ShardingGraph


class Granularity(NamedTuple):
    """A subdim: the `extent` of a dim that is viewed as `[blocks, extent, rest]`."""

    blocks: Size
    extent: Size
    is_blocked: bool  # Whether some op would need it replicated.


def hinted_layout(graph: ShardingGraph, value: Value, spec: Spec, mesh: Mesh) -> Layout:
    """Returns the layout that a hint's spec stands for, with each dim cut at its best granularity."""
    dims = []
    for dim, axes in enumerate(map(axes_of, spec)):
        granularity = (
            best_granularity(graph, value, dim, mesh.size(*axes)) if axes else Granularity(1, 1, False)
        )
        dims.append(cuts_over(axes, granularity.blocks, granularity.extent, mesh))
    return Layout(tuple(dims))


def best_granularity(graph: ShardingGraph, value: Value, dim: int, parts: int) -> Granularity:
    """Returns the subdim that splits most evenly into `parts`, among those that every op can keep split.

    Among equals the outermost wins. If there is none, it returns the full dim, marked as blocked.
    """

    def merit(granularity: Granularity) -> tuple[float, int]:
        extent = evaluate(granularity.extent, graph.program.sizes)
        return extent / math.ceil(extent / parts), -magnitude(granularity.blocks)

    plain = Granularity(1, value.shape[dim], True)
    if plain.extent in (0, 1):
        return plain
    free = [
        granularity
        for granularity in _granularities(graph, value, dim, 1, plain.extent)
        if not granularity.is_blocked
    ]
    return max(free, key=merit, default=plain)


def _granularities(
    graph: ShardingGraph, value: Value, dim: int, blocks: Size, extent: Size
) -> Iterator[Granularity]:
    """Yields the subdims of a subdim that no op divides further.

    It follows the subdim through the graph. When an op views it as several, it starts again with each.
    """
    start = (graph.tensor(value), dim, blocks)
    seen, queue, is_blocked = {start}, deque([start]), False
    while queue:
        tensor, at, outside = queue.popleft()
        for node, dims in graph.neighbours[tensor]:
            rule = node.rule
            found = graph.locate(rule, dims[at], outside, extent)
            if found is None and (finer := list(_pieces(rule, dims[at], outside, extent))):
                for inner, piece in finer:
                    yield from _granularities(graph, value, dim, product((blocks, inner)), piece)
                return
            if found is None or found[0] in rule.pinned or (found[0] in rule.ranged and found[1] != 1):
                is_blocked |= not node.op.draws  # A replicated random op's output is sliced for free.
                continue
            for place in graph.dims_with(node, *found):
                if place not in seen:
                    seen.add(place)
                    queue.append(place)
    yield Granularity(blocks, extent, is_blocked)


def _pieces(rule: Rule, dim: Dim, blocks: Size, extent: Size) -> Iterator[tuple[Size, Size]]:
    """Yields the parts into which a dim's factors divide a subdim, as blocks and extents within it."""
    end = product((blocks, extent))
    for factor, outside in factor_offsets(rule, dim):
        factor_end = product((outside, rule.sizes[factor]))
        first = outside if divides(blocks, outside) else blocks
        last = factor_end if divides(factor_end, end) else end
        piece = quotient(last, first)
        if piece not in (None, 1, extent) and divides(outside, first) and divides(last, factor_end):
            yield quotient(first, blocks), piece
