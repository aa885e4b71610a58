"""Reshard routes priced on a cluster."""

import functools

import torch

from meshwright.cluster import Cluster
from meshwright.cost.collectives import hop_time
from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Value
from meshwright.ir.sizes import Bindings, Shape
from meshwright.sharding.reshard import Hop, route


class Router:
    def __init__(self, mesh: Mesh, cluster: Cluster, sizes: Bindings) -> None:
        self._mesh = mesh
        self._time = functools.partial(hop_time, mesh=mesh, cluster=cluster, sizes=sizes)
        self._cheapest = functools.cache(self._find)

    def __call__(self, value: Value, target: Layout) -> list[Hop]:
        return self._cheapest(value.shape, value.dtype, value.layout, target)

    def _find(self, shape: Shape, dtype: torch.dtype, source: Layout, target: Layout) -> list[Hop]:
        def price(hop: Hop) -> float:
            return self._time(
                hop.kind, hop.axes, Value(shape, dtype, hop.source), Value(shape, dtype, hop.target)
            )

        return route(source, target, self._mesh, price)
