"""Trades memory for traffic: some blocks keep their gathered weights, in place of gathering them again."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import pydantic

from meshwright.ir.analysis import weight_ops
from meshwright.ir.program import Op, Program, Reshard, Value, map_leaves, without_dead_ops
from meshwright.ir.rewrite import map_phases, substituted
from meshwright.ir.sizes import ROWS
from meshwright.passes.base import Context, Kind, Pass, Programs, register


@register
class KeepGathered(Pass):
    """The last `blocks` of each stage gather their weights once in a step.

    Backward reads what forward gathered, and so does every later microbatch. The last blocks come first,
    since backward is soonest done with them.
    """

    name = "keep_gathered"
    kind = Kind.COMMUNICATION
    runs_before = frozenset({"bucket", "overlap"})

    blocks: pydantic.PositiveInt | None = None  # None stands for every block.

    def why_not(self, programs: Programs, context: Context) -> str | None:
        return None if gathers_by_block(programs.step, context) else "no block gathers its weights"

    def run(self, programs: Programs, context: Context) -> Programs:
        step = programs.step
        chosen = list(gathers_by_block(step, context).values())[-(self.blocks or 0) :]
        kept, weights = {op for gathers in chosen for op in gathers}, weight_ops(step)
        recipes: dict[Value, Hashable] = {}  # Equal for values that are made alike from the same weight.
        first: dict[Hashable, Value] = {}
        same: dict[Value, Value] = {}

        def rewrite(ops: Sequence[Op]) -> Iterator[Op]:
            for op in ops:
                if op in weights:
                    args = [map_leaves(lambda leaf: recipes.get(leaf, leaf), x) for x in op.args.values()]
                    recipes.update({v: (op.target, *args, v.token, i) for i, v in enumerate(op.outputs)})
                if op in kept and first.setdefault(recipes[op.output], op.output) is op.output:
                    yield op.with_args(kept=True) if ROWS in step.sizes else op
                    continue
                if op in weights and recipes[op.output] in first:
                    same[op.output] = first[recipes[op.output]]
                yield substituted(op, same)

        return replace(programs, step=without_dead_ops(map_phases(step, rewrite)))


def gathers_by_block(step: Program, context: Context) -> dict[str, list[Op]]:
    """Returns forward's gathers of weights that are not kept already, for each block in order."""
    found: dict[str, list[Op]] = {}
    for op in filter(weight_ops(replace(step, backward=())).__contains__, step.forward):
        if op.target is Reshard.ALL_GATHER and not op.is_kept and (block := context.block_of(op)):
            found.setdefault(block, []).append(op)
    return found
