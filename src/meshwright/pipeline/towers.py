"""Orders the layers of independent models side by side, so that each stage gets a part of every model.

A *tower* is a run of layers that does not depend on the run before it: a policy beside its reference, or a
second call of one model. In program order, one stage would get all of a frozen teacher and send on its
logits, and a model that is called twice would be held twice.
"""

import itertools
from collections.abc import Callable
from fractions import Fraction

from meshwright.ir.program import Op
from meshwright.pipeline.dataflow import Dataflow
from meshwright.rules.registry import is_matmul

Layer = list[Op]  # The ops of one call of a block, or of another module with weights.

_LEAST_DEPTH = 2  # A tower has at least so many layers with a matmul. An embedding beside another is none.


def side_by_side(flow: Dataflow, block_of: Callable[[Op], str]) -> list[list[Op]] | None:
    """Returns the forward ops in groups that each stay on one stage, or None if the step has one tower.

    A layer's place is its depth as a fraction of the longest chain of layers through it. So all towers start
    together and end together, and every layer still comes after those that it reads.
    """
    layers = _layers(flow, block_of)
    sources = _sources(flow, layers)
    has_matmul = [int(any(map(is_matmul, layer))) for layer in layers]
    if _count_towers(sources, has_matmul) < 2:
        return None
    before, after = [0] * len(layers), [0] * len(layers)
    for number, own in enumerate(sources):
        before[number] = max((before[source] + 1 for source in own), default=0)
    for number, own in reversed(list(enumerate(sources))):
        for source in own:
            after[source] = max(after[source], after[number] + 1)
    place = {
        op: Fraction(behind, behind + ahead or 1)
        for layer, behind, ahead in zip(layers, before, after)
        for op in layer
    }
    for op in flow.forward:  # An op between layers goes with the last one that it reads.
        if op not in place:
            place[op] = max(place[flow.maker[v]] for v in op.inputs if v in flow.on_one_stage)
    ordered = sorted(flow.forward, key=place.__getitem__)
    return [list(group) for _, group in itertools.groupby(ordered, place.__getitem__)]


def _layers(flow: Dataflow, block_of: Callable[[Op], str]) -> list[Layer]:
    """Returns the calls of blocks, and the ops with weights outside them, in order."""
    layers: list[Layer] = []
    for block, run in itertools.groupby(flow.forward, block_of):
        ops = list(run)
        layers += [ops] if block else [[op] for op in ops if flow.parameters(op)]
    return layers


def _sources(flow: Dataflow, layers: list[Layer]) -> list[set[int]]:
    """Returns, for each layer, the numbers of those that it reads, directly or through ops between layers."""
    numbers = {op: number for number, layer in enumerate(layers) for op in layer}
    sources: list[set[int]] = [set() for _ in layers]
    origins: dict[Op, set[int]] = {}
    for op in flow.forward:
        read = set[int]().union(*(origins[flow.maker[v]] for v in op.inputs if v in flow.on_one_stage))
        origins[op] = {numbers[op]} if op in numbers else read
        if op in numbers:
            sources[numbers[op]] |= read - origins[op]
    return sources


def _count_towers(sources: list[set[int]], has_matmul: list[int]) -> int:
    """Counts the chains that reach `_LEAST_DEPTH` layers with a matmul without sharing such a layer."""
    depths: list[int] = []
    behind: list[set[int]] = []  # For each layer that is not yet so deep, the matmul layers that lead to it.
    taken, count = set[int](), 0
    for number, (own, weight) in enumerate(zip(sources, has_matmul)):
        depth = max((depths[source] for source in own), default=0)
        depths.append(depth + weight)
        chain = set[int]().union(*(behind[source] for source in own), [number] if weight else [])
        behind.append(chain if depths[-1] < _LEAST_DEPTH else set())
        if depth < _LEAST_DEPTH <= depths[-1]:
            count += taken.isdisjoint(chain)
            taken |= chain
    return count
