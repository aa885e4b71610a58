"""What follows from a rule: its strategies, their layouts, and inference in both directions."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from meshwright.ir.layout import Cut, Cuts, Layout, cuts_over, is_one_range, is_spent, joined
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op
from meshwright.ir.sizes import Size, divides, magnitude, product, quotient
from meshwright.kernels.local_map import OnShards
from meshwright.rules.registry import rule_for
from meshwright.rules.rule import Dim, Dims, OpShard, Rule


@dataclass(frozen=True)
class Strategy:
    """Gives each mesh axis a factor to cut, a group of operands whose pending sum passes, or nothing."""

    cuts: tuple[tuple[str, Cut], ...] = ()
    partials: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @property
    def axes(self) -> set[str]:
        return {cut.axis for _, cut in self.cuts} | {axis for axis, _ in self.partials}

    def cuts_of(self, factor: str) -> Cuts:
        own = (cut for name, cut in self.cuts if name == factor)
        return tuple(sorted(own, key=lambda cut: magnitude(cut.blocks)))

    def passing(self, axis: str, group: tuple[int, ...]) -> "Strategy":
        return Strategy(tuple(c for c in self.cuts if c[1].axis != axis), (*self.partials, (axis, group)))


class Operand(NamedTuple):
    """An input or output of an op, as a source of cuts."""

    dims: Dims
    layout: Layout
    weight: float  # What it costs to move.


def factor_offsets(rule: Rule, dim: Dim) -> Iterator[tuple[str, Size]]:
    """Each factor of a dim, with the product of those outside it."""
    blocks = 1
    for factor in dim:
        yield factor, blocks
        blocks = product((blocks, rule.sizes[factor]))


def locate(rule: Rule, dim: Dim, blocks: Size, extent: Size) -> tuple[str, Size] | None:
    """The factor in which a digit of a dim lies, and its block count there."""
    for factor, outside in factor_offsets(rule, dim):
        inner = quotient(blocks, outside)
        if inner is not None and divides(product((inner, extent)), rule.sizes[factor]):
            return factor, inner
    return None


def project(rule: Rule, dims: Dims, layout: Layout) -> Iterator[tuple[str, Cut]]:
    """The layout's cuts that lie inside one free factor, as cuts of that factor."""
    for dim, cuts in zip(dims, layout.dims):
        for cut in cuts:
            found = locate(rule, dim, *cut.subdim)
            if found and found[0] not in rule.pinned:
                yield found[0], cut._replace(blocks=found[1])


def with_cut(rule: Rule, strategy: Strategy, factor: str, cut: Cut, mesh: Mesh) -> Strategy | None:
    """The strategy with one more cut, if that is legal."""
    holders = [name for name, other in strategy.cuts if other.axis == cut.axis]
    is_shared = len(holders) == 1 and {factor, *holders} == rule.exchanged
    cuts = None if cut.axis in strategy.axes and not is_shared else joined(strategy.cuts_of(factor), cut)
    if cuts is None or (factor in rule.ranged and not is_one_range(cuts, mesh)):
        return None
    return replace(strategy, cuts=(*strategy.cuts, (factor, cut)))


def merge(rule: Rule, operands: Sequence[Operand], mesh: Mesh, strategy: Strategy) -> Strategy:
    """Add the operands' cuts to a strategy. Where they disagree, the cut that moves least wins."""
    held = [list(project(rule, operand.dims, operand.layout)) for operand in operands]

    def traffic(factor: str, cut: Cut) -> float:
        moved = 0.0
        for operand, own in zip(operands, held):
            if cut.axis in operand.layout.cut_axes and (factor, cut) not in own:
                stays_sharded = any(factor in dim for dim in operand.dims)
                moved += operand.weight / (mesh.size(cut.axis) if stays_sharded else 1)
        return moved

    taken = () if rule.exchanged else strategy.axes
    heaviest_first = sorted(zip(operands, held), key=lambda pair: -pair[0].weight)
    offers = dict.fromkeys(offer for _, own in heaviest_first for offer in own if offer[1].axis not in taken)
    for factor, cut in sorted(offers, key=lambda offer: traffic(*offer)):
        if not is_spent(strategy.cuts_of(factor), cut, mesh):
            strategy = with_cut(rule, strategy, factor, cut, mesh) or strategy
    return strategy


def pass_partials(
    rule: Rule, strategy: Strategy, layouts: Sequence[Layout], allowed: Callable[[tuple[int, ...]], bool]
) -> Strategy:
    """Let pending sums through wherever the op is linear in just the operands that hold them."""
    for group in rule.linear:
        for axis, kind in layouts[group[0]].partial:
            holders = tuple(i for i, layout in enumerate(layouts) if axis in layout.axes)
            is_sum = all((axis, "sum") in layouts[i].partial for i in holders)
            # Taking an axis off a ranged factor could leave the factor's other axes with scattered pieces.
            ranges = [[cut.axis for cut in strategy.cuts_of(factor)] for factor in rule.ranged]
            breaks_range = any(axis in axes[:-1] for axes in ranges)
            if kind == "sum" and holders == group and is_sum and not breaks_range and allowed(group):
                strategy = strategy.passing(axis, group)
    return strategy


def _embed(rule: Rule, dims: Dims, strategy: Strategy) -> Layout:
    return Layout(
        tuple(
            tuple(
                cut._replace(blocks=product((outside, cut.blocks)))
                for factor, outside in factor_offsets(rule, dim)
                for cut in strategy.cuts_of(factor)
            )
            for dim in dims
        )
    )


@functools.lru_cache(maxsize=1 << 14)
def input_layouts(rule: Rule, strategy: Strategy) -> tuple[Layout, ...]:
    return tuple(
        _embed(rule, dims, strategy).with_partial(
            (axis, "sum") for axis, group in strategy.partials if i in group
        )
        for i, dims in enumerate(rule.inputs)
    )


@functools.lru_cache(maxsize=1 << 14)
def output_layouts(rule: Rule, strategy: Strategy) -> tuple[Layout, ...]:
    layouts = []
    for position, dims in enumerate(rule.outputs):
        layout = _embed(rule, dims, strategy)
        if position in rule.private:
            layouts.append(layout)
            continue
        reduced = [(cut.axis, rule.reduction) for _, cut in strategy.cuts if cut.axis not in layout.axes]
        layouts.append(layout.with_partial(reduced + [(axis, "sum") for axis, _ in strategy.partials]))
    return tuple(layouts)


def layouts_under(
    op: Op, rule: Rule, strategy: Strategy, mesh: Mesh
) -> tuple[tuple[Layout, ...], tuple[Layout, ...]]:
    """Those in which the op takes its operands, and gives its results."""
    if isinstance(op.target, OnShards):
        return op.target.layouts(op, mesh)
    return input_layouts(rule, strategy), output_layouts(rule, strategy)


def local_op(op: Op, strategy: Strategy, mesh: Mesh) -> Op:
    """What a rank runs on its shards."""
    if isinstance(op.target, OnShards):
        return op.with_args(shapes=tuple(v.layout.local_shape(v.shape, mesh) for v in op.outputs))
    rule = rule_for(op) if strategy.cuts else None
    if rule is None:
        return op
    cuts = {factor: strategy.cuts_of(factor) for factor, _ in strategy.cuts}
    shard = OpShard(
        rule.sizes, cuts, mesh, output_layouts(rule, strategy)[0].local_shape(op.output.shape, mesh)
    )
    uneven = tuple(size for size in map(shard.size, cuts) if not isinstance(size, int))
    return replace(rule.lower(shard) if rule.lower else op, extents=uneven)


def strategies(rule: Rule, mesh: Mesh) -> list[Strategy]:
    """Every legal way to give each axis a whole factor, a pending sum or nothing."""
    found = []
    axes = [axis for axis in mesh.axes if mesh.size(axis) > 1]
    for choice in itertools.product([None, *rule.free, *rule.linear], repeat=len(axes)):
        cuts = tuple(
            (factor, cut)
            for factor in rule.free
            for cut in cuts_over(
                [a for a, c in zip(axes, choice) if c == factor], 1, rule.sizes[factor], mesh
            )
        )
        found.append(Strategy(cuts, tuple((a, c) for a, c in zip(axes, choice) if isinstance(c, tuple))))
    return found
