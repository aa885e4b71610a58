"""The `keep_gathered` pass, which is like FSDP's `reshard_after_forward=False` for some blocks."""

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
    """Makes the last `blocks` blocks of each stage gather their weights only once in a step.

    Backward and every later microbatch reuse what the first forward gathered, which takes more memory and
    less communication. The last blocks are chosen because backward is done with them soonest.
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
        keys: dict[Value, Hashable] = {}  # Equal for values that the same ops make from the same weight.
        first: dict[Hashable, Value] = {}  # The gathered weight that is kept, by its key.
        same: dict[Value, Value] = {}  # What replaces each repeated gather.

        def rewrite(ops: Sequence[Op]) -> Iterator[Op]:
            for op in ops:
                if op in weights:
                    args = [map_leaves(lambda leaf: keys.get(leaf, leaf), x) for x in op.args.values()]
                    keys.update({v: (op.target, *args, v.token, i) for i, v in enumerate(op.outputs)})
                if op in kept and first.setdefault(keys[op.output], op.output) is op.output:
                    yield op.with_args(kept=True) if ROWS in step.sizes else op
                    continue
                if op in weights and keys[op.output] in first:
                    same[op.output] = first[keys[op.output]]
                yield substituted(op, same)

        return replace(programs, step=without_dead_ops(map_phases(step, rewrite)))


def gathers_by_block(step: Program, context: Context) -> dict[str, list[Op]]:
    """Returns, for each block in order, forward's all-gathers of weights that are not kept already."""
    found: dict[str, list[Op]] = {}
    for op in filter(weight_ops(replace(step, backward=())).__contains__, step.forward):
        if op.target is Reshard.ALL_GATHER and not op.is_kept and (block := context.block_of(op)):
            found.setdefault(block, []).append(op)
    return found
