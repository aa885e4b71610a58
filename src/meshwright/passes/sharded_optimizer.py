"""ZeRO with the user's own optimizer: it is handed shards, and the step gathers each weight once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from meshwright.ir.layout import Layout
from meshwright.ir.program import Op, Reshard, Role, Value
from meshwright.passes.base import Context, Kind, Pass, Programs, register
from meshwright.passes.editing import map_phases, owner, reshard_op, with_outputs, with_setup_step
from meshwright.sharding.storage import sharded_further

SCATTERED_AT_ONCE = "axes over which each microbatch's gradients are scattered"


@register
class ShardedOptimizer(Pass):
    """The stages differ under microbatches: 1 sums whole gradients and scatters once, 2 sums shards."""

    name = "sharded_optimizer"
    kind = Kind.PARALLELISM
    runs_before = frozenset({"mixed_precision", "recompute", "simplify", "microbatches", "bucket", "overlap"})

    stage: Literal[1, 2] = 1

    def why_not(self, programs: Programs, context: Context) -> str | None:
        return (
            None
            if "dp" in context.mesh and context.mesh.size("dp") > 1
            else "the mesh has no dp axis to shard over"
        )

    def run(self, programs: Programs, context: Context) -> Programs:
        context.facts[SCATTERED_AT_ONCE] = ("dp",) if self.stage == 2 else ()
        step = programs.step
        homes = {
            p.name: sharded_further(p.value.layout, p.value.shape, "dp", context.mesh)
            for p in step.ports(Role.PARAMETER)
        }
        moved = {
            port.value: port for port in step.ports(Role.PARAMETER) if homes[port.name] != port.value.layout
        }
        shards = {value: replace(value, layout=homes[port.name]) for value, port in moved.items()}
        names = {port.name for port in moved.values()}
        slices = {
            port.value: _slice(homes[port.name], owner(port.name), port.value)
            for port in step.ports(Role.GRADIENT, Role.UPDATE)
            if port.name in names
        }

        def rewrite(ops: Sequence[Op]) -> Iterator[Op]:
            for op in ops:
                for value in op.inputs:
                    if moved.pop(value, None):
                        yield Op(
                            Reshard.ALL_GATHER,
                            {"x": shards[value], "axes": ("dp",), "kept": True},
                            (value,),
                            op.module,
                        )
                yield op
                yield from (slices[value] for value in op.outputs if value in slices)

        inputs = tuple(replace(port, value=shards.get(port.value, port.value)) for port in step.inputs)
        step = with_outputs(map_phases(step, rewrite), {value: op.output for value, op in slices.items()})
        setup = with_setup_step(
            programs.setup, {name: partial(_slice, homes[name], owner(name)) for name in names}
        )
        return Programs(replace(step, inputs=inputs), setup)


def _slice(layout: Layout, module: str, value: Value) -> Op:
    return reshard_op(Reshard.SLICE, ("dp",), value, layout, module)
