"""Chooses which values a fused forward saves for backward, as AOTAutograd's min-cut partitioner does.

An elementwise op costs almost nothing inside a kernel that runs anyway, so backward can recompute it. A
minimum cut through the graph of those ops gives the fewest bytes that forward must save.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import networkx as nx

from meshwright.ir.program import Op, Value, live_ops

PROHIBITIVE = 1 << 60  # The cost of a value that must not be saved.


class _CutNode(NamedTuple):
    cost: int
    operands: tuple[int, ...] | None  # None if backward cannot recompute it.
    is_needed: bool


def values_to_recompute(
    cheap: Sequence[Op], needed: Container[Value], cost: Callable[[Value], int]
) -> dict[Value, Op]:
    """Returns the results of the `cheap` ops that forward should not save, each with its op.

    Backward reads the values in `needed`, and `cost` gives the bytes that saving a value holds.
    """
    # Only what backward needs, and its sources, can be on backward's side of the cut.
    cheap = live_ops(cheap, {value for op in cheap for value in op.outputs if value in needed})
    numbers: dict[Value, int] = {}
    nodes: list[_CutNode] = []
    for op in cheap:
        for value in op.inputs:
            if value not in numbers:
                numbers[value] = len(nodes)
                nodes.append(_CutNode(cost(value), None, value in needed))
        operands = tuple([numbers[value] for value in op.inputs])
        for value in op.outputs:
            numbers[value] = len(nodes)
            nodes.append(_CutNode(cost(value), operands, value in needed))
    recomputed = _after_the_cut(tuple(nodes))
    return {value: op for op in cheap for value in op.outputs if numbers[value] in recomputed}


@functools.lru_cache(maxsize=1 << 10)
def _after_the_cut(nodes: tuple[_CutNode, ...]) -> frozenset[int]:
    """Returns the positions of the nodes on backward's side of the minimum cut, which it recomputes.

    Of equally cheap cuts it takes the latest, which recomputes least. The cache solves equal blocks once.
    """
    graph = nx.DiGraph()
    graph.add_nodes_from(["forward", "backward"])
    for number, node in enumerate(nodes):
        graph.add_edge((number, "made"), (number, "read"), capacity=node.cost)
        sources = ["forward"] if node.operands is None else [(operand, "read") for operand in node.operands]
        graph.add_edges_from((source, (number, "made")) for source in sources)
        if node.is_needed:
            graph.add_edge((number, "read"), "backward")
    _, (_, later) = nx.minimum_cut(graph, "forward", "backward", flow_func=nx.flow.edmonds_karp)
    return frozenset(number for number in range(len(nodes)) if (number, "made") in later)
