"""The `sharded_optimizer` pass: ZeRO stages 1 and 2, with the user's own optimizer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from meshwright.ir.analysis import owner
from meshwright.ir.layout import Layout
from meshwright.ir.program import Op, Program, Reshard, Role, Value
from meshwright.ir.rewrite import map_phases, reshard_op, with_setup_step
from meshwright.passes.base import Context, Kind, Pass, Programs, register
from meshwright.sharding.storage import sharded_further


@register
class ShardedOptimizer(Pass):
    """Stores trainable parameters sharded over `dp`, so that the optimizer's state is sharded too.

    The step gathers each weight once, and returns a shard of its gradient. The stages differ only under
    microbatches: 1 accumulates full gradients and reduce-scatters once, and 2 reduce-scatters each
    microbatch's.
    """

    name = "sharded_optimizer"
    kind = Kind.PARALLELISM
    runs_before = frozenset({"mixed_precision", "recompute", "simplify", "microbatches", "bucket", "overlap"})

    stage: Literal[1, 2] = 1

    def why_not(self, programs: Programs, context: Context) -> str | None:
        if "dp" in context.mesh and context.mesh.size("dp") > 1:
            return None
        return "the mesh has no dp axis to shard over"

    def run(self, programs: Programs, context: Context) -> Programs:
        context.sharded_gradient_axes = ("dp",) if self.stage == 2 else ()
        layouts: dict[str, Layout] = {}
        for port in programs.step.ports(Role.PARAMETER):
            # A frozen weight has no optimizer state, and its shard would only add to its gathered copy.
            if context.trained is not None and port.name not in context.trained:
                continue
            sharded = sharded_further(port.value.layout, port.value.shape, "dp", context.mesh)
            if sharded != port.value.layout:
                layouts[port.name] = sharded
        step = _with_results_sliced(_with_weights_gathered(programs.step, layouts), layouts)
        slices = {name: partial(_slice, sharded, owner(name)) for name, sharded in layouts.items()}
        return Programs(step, with_setup_step(programs.setup, slices))


def _with_weights_gathered(step: Program, layouts: dict[str, Layout]) -> Program:
    """Returns a step that takes these parameters in `layouts`, and gathers each before its first use."""
    shards = {
        port.value: replace(port.value, layout=layouts[port.name])
        for port in step.ports(Role.PARAMETER)
        if port.name in layouts
    }
    waiting = dict(shards)

    def gathers(values: Iterable[Value], module: str) -> Iterator[Op]:
        for value in values:
            if shard := waiting.pop(value, None):
                yield Op(Reshard.ALL_GATHER, {"x": shard, "axes": ("dp",), "kept": True}, (value,), module)

    def rewrite(ops: Sequence[Op]) -> list[Op]:
        return [made for op in ops for made in (*gathers(op.inputs, op.module), op)]

    forward = (*rewrite(step.forward), *gathers((port.value for port in step.outputs), ""))
    inputs = tuple(replace(port, value=shards.get(port.value, port.value)) for port in step.inputs)
    return replace(step, inputs=inputs, forward=forward, backward=tuple(rewrite(step.backward)))


def _with_results_sliced(step: Program, layouts: dict[str, Layout]) -> Program:
    """Returns a step that gives the gradients and updates of these parameters in `layouts`.

    It replaces ports and not values, since one value may also be the update of a buffer, which is not
    sharded.
    """
    ports = [port for port in step.ports(Role.GRADIENT, Role.UPDATE) if port.name in layouts]
    slices = {port.value: _slice(layouts[port.name], owner(port.name), port.value) for port in ports}
    results = {port: slices[port.value].output for port in ports}

    def rewrite(ops: Sequence[Op]) -> Iterator[Op]:
        for op in ops:
            yield op
            yield from (slices.pop(value) for value in op.outputs if value in slices)

    step = map_phases(step, rewrite)
    updates = {port.value for port in step.ports(Role.UPDATE)}
    return replace(  # The slices that are left read a step input, so no op has placed them.
        step,
        forward=(*step.forward, *(op for value, op in slices.items() if value in updates)),
        backward=(*step.backward, *(op for value, op in slices.items() if value not in updates)),
        outputs=tuple(replace(port, value=results.get(port, port.value)) for port in step.outputs),
    )


def _slice(layout: Layout, module: str, value: Value) -> Op:
    return reshard_op(Reshard.SLICE, ("dp",), value, layout, module)
