"""Tells passes which repeated block, such as a transformer layer, holds an op."""

import itertools
from collections.abc import Callable, Sequence

from meshwright.ir.program import Op, Program
from meshwright.passes.base import Context
from meshwright.rules.registry import is_matmul

BlockOf = Callable[[Op], str]


def compound_blocks(step: Program, context: Context) -> BlockOf:
    """Returns a function that names the block of an op, or gives "" for an op in none.

    If no block has more than one matmul, as in a list of linear layers, it gives "" for every op. Such blocks
    are too small to be worth a bucket or a compiled region each.
    """
    for block, ops in itertools.groupby(filter(is_matmul, step.forward), context.block_of):
        if block and len(list(ops)) > 1:
            return context.block_of
    return lambda op: ""


def block_calls(ops: Sequence[Op], block_of: BlockOf) -> dict[Op, int]:
    """Numbers the calls of blocks, and returns the number for each op. One between blocks has the last one's.

    A model that runs twice in a step, as under DPO, calls each block twice.
    """
    numbers, number, latest = {}, 0, ""
    for op in ops:
        if (block := block_of(op)) and block != latest:
            number, latest = number + 1, block
        numbers[op] = number
    return numbers
