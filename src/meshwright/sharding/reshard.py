"""Finds the cheapest sequence of collectives that takes a tensor from one layout to another."""

import functools
import heapq
import itertools
from collections.abc import Callable
from typing import NamedTuple

from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Reshard

_LOCAL_COST = 1e-9  # So that no route takes needless local steps.


class Hop(NamedTuple):
    """One step of a reshard: a collective or a local op, along some mesh axes."""

    kind: Reshard
    axes: tuple[str, ...]
    source: Layout
    target: Layout


def route(source: Layout, target: Layout, mesh: Mesh, price: Callable[[Hop], float]) -> list[Hop]:
    """Returns the cheapest hops from `source` to `target`, by Dijkstra's algorithm over layouts.

    `price` gives the seconds of a hop that communicates.
    """
    order = itertools.count()
    frontier: list[tuple[float, int, Layout, list[Hop]]] = [(0.0, next(order), source, [])]
    done: set[Layout] = set()
    while frontier:
        cost, _, layout, hops = heapq.heappop(frontier)
        if layout == target:
            return hops
        if layout in done:
            continue
        done.add(layout)
        for hop in _hops(layout, target, mesh.axes):
            if hop.target not in done:
                extra = _LOCAL_COST + (price(hop) if hop.kind.communicates else 0)
                heapq.heappush(frontier, (cost + extra, next(order), hop.target, [*hops, hop]))
    raise AssertionError(f"no route from {source} to {target}")


@functools.lru_cache(maxsize=1 << 14)
def _hops(layout: Layout, goal: Layout, mesh_axes: tuple[str, ...]) -> list[Hop]:
    """Returns the hops from a layout that could lead to `goal`, for each set of the axes involved."""
    partials = dict(layout.partial)
    involved = [axis for axis in mesh_axes if axis in layout.axes | goal.axes]
    hops: list[Hop] = []
    for count in range(len(involved), 0, -1):
        for axes in itertools.combinations(involved, count):
            base = layout.without(axes)
            placed = _with_goal_cuts(base, goal, axes)
            options: dict[Reshard, Layout | None] = {}
            if layout.axes.isdisjoint(axes):
                options[Reshard.SLICE] = placed
                if set(axes) <= dict(goal.partial).keys():
                    wanted = [entry for entry in goal.partial if entry[0] in axes]
                    options[Reshard.TO_PARTIAL] = layout.with_partial([*layout.partial, *wanted])
            elif set(axes) <= partials.keys() and len({partials[axis] for axis in axes}) == 1:
                options = {Reshard.REDUCE_SCATTER: placed, Reshard.ALL_REDUCE: base}
            elif set(axes) <= set(layout.cut_axes) and _can_remove(layout, axes):
                # A sequence is cut to save memory, which a gather would spend even where it is quicker.
                options = {
                    Reshard.ALL_TO_ALL: placed,
                    Reshard.ALL_GATHER: None if placed and "cp" in axes else base,
                }
            hops += [Hop(kind, axes, layout, to) for kind, to in options.items() if to and to != layout]
    return hops


def _with_goal_cuts(base: Layout, goal: Layout, axes: tuple[str, ...]) -> Layout | None:
    """Returns `base` with the cuts that `goal` has along `axes`, or None if it lacks one or they conflict."""
    layout: Layout | None = base if set(axes) <= set(goal.cut_axes) else None
    for dim, cuts in enumerate(goal.dims):
        for cut in cuts:
            if layout is not None and cut.axis in axes:
                layout = layout.with_cut(dim, cut)
    return layout


def _can_remove(layout: Layout, axes: tuple[str, ...]) -> bool:
    """Whether the cuts along `axes` can be undone. One cannot while a cut that is nested in it stays."""
    return not any(
        outer.subdim == inner.subdim and outer.axis in axes and inner.axis not in axes
        for cuts in layout.dims
        for outer, inner in itertools.pairwise(cuts)
    )
