"""Strategies: the ways to shard one op that its rule allows.

A strategy says which mesh axis cuts which factor. This module infers one from the layouts of an op's inputs
or outputs, and derives from it the layouts of all the op's tensors and the op that a rank runs.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from meshwright.ir.layout import Cut, Cuts, Layout, cuts_over, is_one_range, is_spent, joined
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op
from meshwright.ir.sizes import Size, divides, magnitude, product, quotient
from meshwright.kernels.eager_module import EagerModule
from meshwright.kernels.local_map import OnShards
from meshwright.rules.registry import rule_for
from meshwright.rules.rule import Dim, Dims, OpShard, Rule


@dataclass(frozen=True)
class Strategy:
    """One way to shard an op.

    Each mesh axis either cuts a factor, or lets a group of operands stay partial along it. Along any axis
    that does neither, the op is replicated.
    """

    cuts: tuple[tuple[str, Cut], ...] = ()  # Pairs of a factor and a cut of it.
    partials: tuple[tuple[str, tuple[int, ...]], ...] = ()  # Pairs of an axis and a group of `Rule.linear`.

    @property
    def axes(self) -> set[str]:
        return {cut.axis for _, cut in self.cuts} | {axis for axis, _ in self.partials}

    def cuts_of(self, factor: str) -> Cuts:
        """Returns the cuts of one factor, outermost first."""
        own = (cut for name, cut in self.cuts if name == factor)
        return tuple(sorted(own, key=lambda cut: magnitude(cut.blocks)))

    def passing(self, axis: str, group: tuple[int, ...]) -> "Strategy":
        """Returns the strategy in which `axis` cuts nothing, and the operands in `group` stay partial."""
        cuts = tuple((factor, cut) for factor, cut in self.cuts if cut.axis != axis)
        return Strategy(cuts, (*self.partials, (axis, group)))


class Operand(NamedTuple):
    """An input or output of an op, whose current layout suggests cuts to `merge`."""

    dims: Dims
    layout: Layout
    weight: float  # What it costs to move.


def factor_offsets(rule: Rule, dim: Dim) -> Iterator[tuple[str, Size]]:
    """Yields each factor of a dim, with the product of the sizes of the factors before it."""
    blocks = 1
    for factor in dim:
        yield factor, blocks
        blocks = product((blocks, rule.sizes[factor]))


def locate(rule: Rule, dim: Dim, blocks: Size, extent: Size) -> tuple[str, Size] | None:
    """Finds the factor that contains `extent`, when a dim is viewed as `[blocks, extent, rest]`.

    Returns that factor and the value of `blocks` within it, or None if no single factor contains `extent`.
    """
    for factor, outside in factor_offsets(rule, dim):
        inner = quotient(blocks, outside)
        if inner is not None and divides(product((inner, extent)), rule.sizes[factor]):
            return factor, inner
    return None


def project(rule: Rule, dims: Dims, layout: Layout) -> Iterator[tuple[str, Cut]]:
    """Translates a layout to cuts of factors. It drops cuts that span factors or hit a pinned one."""
    for dim, cuts in zip(dims, layout.dims):
        for cut in cuts:
            found = locate(rule, dim, *cut.subdim)
            if found and found[0] not in rule.pinned:
                yield found[0], cut._replace(blocks=found[1])


def with_cut(rule: Rule, strategy: Strategy, factor: str, cut: Cut, mesh: Mesh) -> Strategy | None:
    """Returns the strategy with one more cut, or None if the rule or the strategy's other cuts forbid it."""
    holders = [name for name, other in strategy.cuts if other.axis == cut.axis]
    is_shared = len(holders) == 1 and {factor, *holders} == rule.exchanged
    if cut.axis in strategy.axes and not is_shared:
        return None
    cuts = joined(strategy.cuts_of(factor), cut)
    if cuts is None or (factor in rule.ranged and not is_one_range(cuts, mesh)):
        return None
    return replace(strategy, cuts=(*strategy.cuts, (factor, cut)))


def merge(rule: Rule, operands: Sequence[Operand], mesh: Mesh, strategy: Strategy) -> Strategy:
    """Returns the strategy with the operands' cuts added.

    Where two cuts conflict, the one that needs less data to be resharded wins.
    """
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
    """Returns the strategy changed to keep partial inputs partial, wherever the op is linear in them.

    For each axis, the inputs that use it must be exactly one group of `rule.linear`, must all be partial sums
    along it, and must pass the test `allowed`. `layouts` are those of the inputs.
    """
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
    """Translates a strategy's cuts of factors to the layout of one tensor. It is the inverse of `project`."""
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
    """Returns the layout that each input must have under a strategy."""
    return tuple(
        _embed(rule, dims, strategy).with_partial(
            (axis, "sum") for axis, group in strategy.partials if i in group
        )
        for i, dims in enumerate(rule.inputs)
    )


@functools.lru_cache(maxsize=1 << 14)
def output_layouts(rule: Rule, strategy: Strategy) -> tuple[Layout, ...]:
    """Returns each output's layout under a strategy.

    An output is partial along each axis that cuts a factor which it lacks, or along which inputs stay
    partial.
    """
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
    """Returns the layouts in which the op takes its operands, and those in which it gives its results."""
    if isinstance(op.target, OnShards | EagerModule):
        return op.target.layouts(op, mesh)
    return input_layouts(rule, strategy), output_layouts(rule, strategy)


def local_op(op: Op, strategy: Strategy, mesh: Mesh) -> Op:
    """Returns the op that a rank runs on its shards under a strategy.

    Its `extents` are the local sizes that are not constants, so that a rank can skip the op if one is zero.
    """
    if isinstance(op.target, OnShards | EagerModule):
        return op.with_args(shapes=tuple(v.layout.local_shape(v.shape, mesh) for v in op.outputs))
    rule = rule_for(op) if strategy.cuts else None
    if rule is None:
        return op
    cuts = {factor: strategy.cuts_of(factor) for factor, _ in strategy.cuts}
    local_shape = output_layouts(rule, strategy)[0].local_shape(op.output.shape, mesh)
    shard = OpShard(rule.sizes, cuts, mesh, local_shape)
    uneven = tuple(size for size in map(shard.size, cuts) if not isinstance(size, int))
    return replace(rule.lower(shard) if rule.lower else op, extents=uneven)


def strategies(rule: Rule, mesh: Mesh) -> list[Strategy]:
    """Lists every strategy in which each axis cuts a free factor, keeps a group partial, or is unused."""
    found = []
    axes = [axis for axis in mesh.axes if mesh.size(axis) > 1]
    for choice in itertools.product([None, *rule.free, *rule.linear], repeat=len(axes)):
        cuts: list[tuple[str, Cut]] = []
        for factor in rule.free:
            factor_axes = [axis for axis, use in zip(axes, choice) if use == factor]
            cuts += [(factor, cut) for cut in cuts_over(factor_axes, 1, rule.sizes[factor], mesh)]
        partials = tuple((axis, use) for axis, use in zip(axes, choice) if isinstance(use, tuple))
        found.append(Strategy(tuple(cuts), partials))
    return found
