"""The `microbatches` pass: gradient accumulation within one step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated

import pydantic
import sympy
import torch

from meshwright.errors import MicrobatchError
from meshwright.ir.accumulation import MicrobatchSplit, mentions_rows
from meshwright.ir.analysis import Flow, is_relabelling
from meshwright.ir.primitives import cast, over_microbatches
from meshwright.ir.program import Op, Program, Reshard, Value
from meshwright.ir.rewrite import copied, map_phases
from meshwright.ir.sizes import ROWS
from meshwright.passes.base import Context, Kind, Pass, Programs, register
from meshwright.passes.microbatch_split import one_microbatch
from meshwright.sharding.storage import storage_axes

aten = torch.ops.aten

MAX_MICROBATCHES = 4096
WITHOUT_GRADIENTS = "If this call needs no gradients, make it under torch.no_grad()."


@register
class Microbatches(Pass):
    """Rewrites the step into that of one microbatch. A schedule then runs it `count` times.

    `prepare` splits the one-device program, and marks each sum over the batch. After partitioning, `run`
    moves those sums to where gradients are best accumulated.
    """

    name = "microbatches"
    kind = Kind.PARALLELISM
    runs_before = frozenset({"bucket", "overlap"})

    count: Annotated[int, pydantic.Field(ge=1, le=MAX_MICROBATCHES)] = 2

    def prepare(self, captured: Program, context: Context) -> Program:
        if self.count == 1 or not captured.backward or context.rows in (0, 1):
            return captured
        if context.loss is None:
            raise MicrobatchError(
                "A model that returns no loss runs as one microbatch. Use microbatches=1. "
                f"{WITHOUT_GRADIENTS}"
            )
        if not isinstance(context.rows, sympy.Symbol):
            raise MicrobatchError(
                "The model's code fixes the batch size, so it runs as one microbatch. Use microbatches=1."
            )
        parts = MicrobatchSplit(context.rows, self.count, context.mesh.replicas)
        program = one_microbatch(captured, context, max(rows for _, rows in parts.bounds(captured.sizes)))
        context.microbatch_split, context.rows = parts, ROWS
        return program

    def why_not(self, programs: Programs, context: Context) -> str | None:
        if ROWS in programs.step.sizes:
            return None
        return "the step has one microbatch, a batch size of one or no backward"

    def run(self, programs: Programs, context: Context) -> Programs:
        flow = Flow(programs.step)
        scattered = {*storage_axes(context.mesh), *context.sharded_gradient_axes}
        step = map_phases(programs.step, lambda ops: _with_late_sums(ops, flow, scattered))
        return replace(programs, step=step)


def _commutes_with_sum(op: Op, scattered: set[str]) -> bool:
    """Whether the op should run on each microbatch's term, before the sum over microbatches.

    `scattered` has the axes over which gradients are accumulated as shards.
    """
    if mentions_rows(op):  # It broadcasts the finished sum over a microbatch.
        return False
    if isinstance(op.target, Reshard):
        return op.target is Reshard.SLICE or (
            op.target is Reshard.REDUCE_SCATTER and not scattered.isdisjoint(op["axes"])
        )
    if op.target is cast:
        return op["dtype"].is_floating_point and op["dtype"].itemsize > op["x"].dtype.itemsize
    return is_relabelling(op) or (op.target is aten.add.Tensor and len(op.inputs) == 2)


def _with_late_sums(ops: Sequence[Op], flow: Flow, scattered: set[str]) -> Iterator[Op]:
    """Yields the ops, with each sum over microbatches moved past the ops that commute with it.

    A gradient is then accumulated after its cast to fp32 and, under `fsdp` or `zero=2`, after its
    reduce-scatter.
    """
    marks: dict[Value, Op] = {}  # The sums that are being moved, by the value that they gave.

    def goes_on(value: Value) -> bool:
        reader = flow.only_reader(value)
        return reader is not None and len(reader.outputs) == 1 and _commutes_with_sum(reader, scattered)

    for op in ops:
        if op.target is over_microbatches:
            mark = op
        elif marks.keys().isdisjoint(op.inputs):
            yield op
            continue
        elif all(value in marks for value in op.inputs):
            terms = [marks.pop(value) for value in op.inputs]
            yield (moved := copied(op, {term.output: term["x"] for term in terms}))
            mark = terms[0].with_inputs(moved.outputs, outputs=op.outputs)
        else:
            yield from (marks.pop(value) for value in op.inputs if value in marks)
            yield op
            continue
        if goes_on(mark.output):
            marks[mark.output] = mark
        else:
            yield mark
    yield from marks.values()
