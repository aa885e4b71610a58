"""Where in a dim a hinted axis should cut.

A hint says only "tp on this dim". Further on, the model may see that dim as heads, or as Q, K and V side by
side, and a plain cut would have to be gathered there. So follow the dim through the program first.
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
from meshwright.rules.strategy import factor_offsets, locate
from meshwright.sharding.graph import ShardingGraph


class Granularity(NamedTuple):
    blocks: Size
    extent: Size
    is_blocked: bool  # Whether some op would need it whole.


def hinted_layout(network: ShardingGraph, value: Value, spec: Spec, mesh: Mesh) -> Layout:
    dims = []
    for dim, axes in enumerate(map(axes_of, spec)):
        grain = best_grain(network, value, dim, mesh.size(*axes)) if axes else Granularity(1, 1, False)
        dims.append(cuts_over(axes, grain.blocks, grain.extent, mesh))
    return Layout(tuple(dims))


def best_grain(network: ShardingGraph, value: Value, dim: int, parts: int) -> Granularity:
    """The most even cut that every op can keep, the outermost among equals; else a plain one."""

    def merit(grain: Granularity) -> tuple[float, int]:
        extent = evaluate(grain.extent, network.program.sizes)
        return extent / math.ceil(extent / parts), -magnitude(grain.blocks)

    plain = Granularity(1, value.shape[dim], True)
    if plain.extent in (0, 1):
        return plain
    free = [grain for grain in _grains(network, value, dim, 1, plain.extent) if not grain.is_blocked]
    return max(free, key=merit, default=plain)


def _grains(
    network: ShardingGraph, value: Value, dim: int, blocks: Size, extent: Size
) -> Iterator[Granularity]:
    """Follow a digit until an op sees it as several, and then each of those in its place."""
    start = (network.tensor(value), dim, blocks)
    seen, queue, is_blocked = {start}, deque([start]), False
    while queue:
        tensor, at, outside = queue.popleft()
        for node, dims in network.neighbours[tensor]:
            rule = node.rule
            found = locate(rule, dims[at], outside, extent)
            if found is None and (finer := list(_pieces(rule, dims[at], outside, extent))):
                for inner, piece in finer:
                    yield from _grains(network, value, dim, product((blocks, inner)), piece)
                return
            if found is None or found[0] in rule.pinned or (found[0] in rule.ranged and found[1] != 1):
                is_blocked |= not node.op.draws  # Random numbers that are drawn whole are sliced for free.
                continue
            reached = [
                (network.tensor(other), position, product((offset, found[1])))
                for other, other_dims in node.slots
                for position, other_dim in enumerate(other_dims)
                for factor, offset in factor_offsets(rule, other_dim)
                if factor == found[0]
            ]
            queue.extend(place for place in dict.fromkeys(reached) if place not in seen)
            seen.update(reached)
    yield Granularity(blocks, extent, is_blocked)


def _pieces(rule: Rule, dim: Dim, blocks: Size, extent: Size) -> Iterator[tuple[Size, Size]]:
    """Where the dim's factors overlap a digit, as block counts and extents within that digit."""
    end = product((blocks, extent))
    for factor, outside in factor_offsets(rule, dim):
        factor_end = product((outside, rule.sizes[factor]))
        first = outside if divides(blocks, outside) else blocks
        last = factor_end if divides(factor_end, end) else end
        piece = quotient(last, first)
        if piece not in (None, 1, extent) and divides(outside, first) and divides(last, factor_end):
            yield quotient(first, blocks), piece
