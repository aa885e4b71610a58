"""The repeated blocks of a model, as passes group ops by them."""

import itertools
from collections.abc import Callable

from meshwright.ir.program import Op, Program
from meshwright.passes.base import Context
from meshwright.rules.registry import is_matmul

BlockOf = Callable[[Op], str]


def compound_blocks(step: Program, context: Context) -> BlockOf:
    """Returns a function that names the block of an op, or gives "" for an op in none.

    The entries of a list of single layers do not count as blocks: one layer is too little to group by.
    """
    for block, ops in itertools.groupby(filter(is_matmul, step.forward), context.block_of):
        if block and len(list(ops)) > 1:
            return context.block_of
    return lambda op: ""
