"""Finds where a model may be cut into stages. The ops between two such points stay together, as a *unit*."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from meshwright.ir.analysis import gradient_forms
from meshwright.ir.program import Op, Role, Value
from meshwright.pipeline.dataflow import Dataflow
from meshwright.pipeline.stage_hints import Pin
from meshwright.rules.registry import is_matmul


@dataclass(frozen=True)
class Units:
    """A step's ops, grouped into consecutive units. Its length is the number of units."""

    of: dict[Op, int]  # The unit of each op that runs on one stage, in forward and in backward.
    crossing: list[int]  # For each unit, the bytes that a cut before it sends on.

    def __len__(self) -> int:
        return len(self.crossing)


def find_units(
    flow: Dataflow,
    order: Sequence[Op],
    pins: Mapping[Op, Pin],
    nbytes: Callable[[Value], int],
    block_of: Callable[[Op], str],
    groups: Sequence[Sequence[Op]] = (),
) -> Units:
    """Returns the units of a step whose forward ops run in `order`.

    Between two ops that read weights, the split point is where the fewest bytes cross. Inside a repeated
    block, a point counts only if no more bytes cross it than enter the block, as between attention and the
    MLP. There is none inside one of `groups`. Stage hints may force others.
    """
    live = _live_bytes(order, nbytes)
    anchors = [position for position, op in enumerate(order) if op in pins or flow.parameters(op)]
    checkpointed = _checkpointed_blocks(flow, block_of)
    group_of = {op: number for number, group in enumerate(groups) for op in group}
    starts, entering = [0], 0
    for before, after in itertools.pairwise(anchors):
        first, second = order[before], order[after]
        is_forced = first in pins and second in pins and pins[first].stages != pins[second].stages
        is_forced |= (first in pins) != (second in pins)
        if first.module == second.module and not is_matmul(second) and not is_forced:
            continue
        if groups and group_of[first] == group_of[second] and not is_forced:
            continue
        start = min(
            range(after, before, -1),
            key=lambda at: (live[at], len(_shared_path(order[at - 1].module, order[at].module))),
        )
        # Backward repeats the copy that makes an operand contiguous, so it belongs with the op that reads it.
        while start - 1 > before and _prepares(order[start - 1], second):
            start -= 1
        block = block_of(second)
        if not block or block != block_of(first):
            entering = live[start]
        elif not is_forced and (
            block in checkpointed
            or (live[start] > entering and not _are_members(first.module, second.module))
        ):
            continue
        starts.append(start)
    units = {op: bisect.bisect_right(starts, position) - 1 for position, op in enumerate(order)}
    return Units(units | _backward_units(flow, units, len(starts)), [live[start] for start in starts])


def _prepares(op: Op, reader: Op) -> bool:
    return op.target is torch.ops.aten.contiguous.default and op.output in reader.inputs


def _live_bytes(order: Sequence[Op], nbytes: Callable[[Value], int]) -> list[int]:
    """Returns the bytes alive before each op. A partial counts double, so that it is reduced before a cut."""
    last_read = {value: position for position, op in enumerate(order) for value in op.inputs}
    changes = [0] * (len(order) + 1)
    for position, op in enumerate(order):
        for value in op.outputs:
            size = nbytes(value) * (2 if value.layout.partial else 1)
            changes[position + 1] += size
            changes[last_read.get(value, position) + 1] -= size
    return list(itertools.accumulate(changes))


def _shared_path(first: str, second: str) -> list[tuple[str, str]]:
    """Returns the leading components in which two module paths agree."""
    return list(
        itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first.split("."), second.split(".")))
    )


def _are_members(first: str, second: str) -> bool:
    """Returns whether two modules lie in different members of one `ModuleList` or `Sequential`."""
    depth = len(_shared_path(first, second))
    return all("".join(path.split(".")[depth : depth + 1]).isdigit() for path in (first, second))


def _checkpointed_blocks(flow: Dataflow, block_of: Callable[[Op], str]) -> set[str]:
    """Returns the blocks that the model itself recomputes in backward. Each must stay on one stage."""
    gradients = {port.value for port in flow.program.ports(Role.COTANGENT)}
    blocks = set()
    for op in flow.program.backward:
        if not gradients.isdisjoint(op.inputs):
            gradients.update(op.outputs)
        elif is_matmul(op):
            blocks.add(block_of(op))
    return blocks


def _backward_units(flow: Dataflow, forward: Mapping[Op, int], count: int) -> dict[Op, int]:
    """Returns the unit of each backward op, which is that of its forward op.

    The program does not say which op that is. So it is taken to be in the same module, to have read or made
    the same values, and to be in no later unit than the gradients that the backward op reads.
    """
    in_module: dict[str, set[int]] = defaultdict(set)
    seen_in: dict[Value | str, set[int]] = defaultdict(set)
    for op, unit in forward.items():
        in_module[op.module].add(unit)
        for value in op.inputs + op.outputs:
            seen_in[flow.weights.get(value, value)].add(unit)
    units: dict[Op, int] = {}
    gradient_of = gradient_forms(flow.program)
    for op in flow.backward:
        makers = (flow.maker[value] for value in op.inputs if value in flow.on_one_stage)
        latest = min([units[maker] for maker in makers if maker in units], default=count - 1)
        choices = {unit for unit in in_module[op.module] if unit <= latest}
        for value in op.inputs:
            if value in flow.on_one_stage or value in flow.weights:
                places = {unit for unit in seen_in.get(flow.weights.get(value, value), ()) if unit <= latest}
                choices = (choices & places) or choices or places
        # A stage that made a weight's gradient would have to hold the weight too.
        readers = seen_in.get(gradient_of.get(op.output, ""), set())
        units[op] = max((choices & readers) or choices, default=latest)
    return units
