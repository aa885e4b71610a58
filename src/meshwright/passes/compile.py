"""The `compile` pass, which marks the ops that Inductor compiles together."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from meshwright.cost.pricing import Pricer
from meshwright.ir.analysis import gradient_tails, saved_values, weight_ops
from meshwright.ir.fusion import FusedRegion, Fusion, KernelTraffic
from meshwright.ir.program import Control, Op, Program, Role, Value
from meshwright.ir.rewrite import map_phases
from meshwright.ir.row_loop import CHUNK, RowLoop
from meshwright.passes.base import Context, Kind, Pass, Programs, register
from meshwright.passes.blocks import BlockOf, compound_blocks
from meshwright.passes.fusable import Fusable, treatment_of
from meshwright.passes.min_cut import PROHIBITIVE, values_to_recompute
from meshwright.passes.recompute import recomputed_in_backward
from meshwright.rules.op_info import Treatment
from meshwright.rules.registry import is_matmul

# Compiling takes seconds, so a region outside the blocks needs at least this share of all fusable bytes.
_WORTHWHILE_SHARE = 0.05
_CHEAP = (Treatment.VIEW, Treatment.ELEMENTWISE)
_MEMORY_BOUND = (Treatment.ELEMENTWISE, Treatment.REDUCTION)
_traffic = functools.cache(KernelTraffic)  # There are few different ones, so ops share them.


@register
class Compile(Pass):
    """Marks each block's compute as a region for Inductor. The runtime compiles a region when it first runs.

    It moves the weights' collectives before the block and the gradients' after it, so that they do not split
    the region. It also makes backward recompute elementwise ops where forward then saves fewer bytes.
    """

    name = "compile"
    kind = Kind.FUSION
    fusion_order = 1000

    backend: str = "inductor"
    only_on_gpu: bool = False  # Whether a CPU that simulates or runs this plan leaves the regions unfused.

    def run(self, programs: Programs, context: Context) -> Programs:
        step, pricer = programs.step, context.pricer(programs.step)
        block_of, is_fusable = compound_blocks(step, context), Fusable(context.mesh)
        fusable = set(filter(is_fusable, step.ops))
        hoisted, sunk = _around_blocks(step, fusable)
        fusable -= hoisted | sunk
        step = map_phases(step, lambda ops: _grouped(ops, block_of, fusable, hoisted, sunk))
        if pricer.device.type != "cpu":
            step = replace(step, backward=tuple(_with_waits_behind_compute(step.backward, fusable, sunk)))

        outside = set(step.ops) - fusable
        step = recomputed_in_backward(step, _not_saved(step, block_of, fusable, pricer))
        # Recomputing has replaced some of backward's ops, so unfusable ones are now found by their results.
        unfused_results = {op.output for op in outside}
        runs = [
            list(run)
            for ops in (step.forward, step.backward)
            for block, run in itertools.groupby(
                ops, lambda op: None if op.output in unfused_results else block_of(op)
            )
            if block is not None
        ]
        marked = self._marked(step, _worth_compiling(runs, block_of, pricer))
        marked |= {op: self._with_fused_body(op, is_fusable) for op in step.ops if type(op.target) is RowLoop}
        return replace(programs, step=map_phases(step, lambda ops: map(marked.get, ops, ops)))

    def _with_fused_body(self, loop: Op, is_fusable: Fusable) -> Op:
        """Returns the op of a chunked loss, with regions marked in the body of its loop."""
        body = loop.target.body
        runs = [list(run) for fuses, run in itertools.groupby(body.forward, is_fusable) if fuses]
        # Skip runs on scalars and on one number for each row: they are too small to gain.
        runs = [run for run in runs if any(_has_classes(v) for op in run for v in op.inputs + op.outputs)]
        marked = self._marked(body, runs)
        body = map_phases(body, lambda ops: map(marked.get, ops, ops))
        return replace(loop, target=replace(loop.target, body=body))

    def _marked(self, step: Program, runs: Sequence[list[Op]]) -> dict[Op, Op]:
        """Maps each op in `runs` to a copy that is marked with its run's region and its memory traffic."""
        last_reader = {value: op for op in step.ops for value in op.inputs}
        for port in step.outputs:
            last_reader.pop(port.value, None)
        marked = {}
        for run in runs:
            region = FusedRegion(self.backend, self.only_on_gpu)
            traffic = dict(_expected_traffic(run, last_reader))
            marks = {each: Fusion(region, each) for each in {None, *traffic.values()}}
            for op in run:
                marked[op] = op.with_fusion(marks[traffic.get(op)])
        return marked


def _has_classes(value: Value) -> bool:
    return any(size not in (1, CHUNK) for size in value.shape)


def _around_blocks(step: Program, fusable: set[Op]) -> tuple[set[Op], set[Op]]:
    """Returns the ops to move before their block, and those to move after it.

    The first are the weights' unfusable ops, such as gathers, and all that they read. The second are the
    unfusable ops that finish gradients, such as reductions, and all that reads them.
    """
    weights, tails = weight_ops(step), gradient_tails(step)
    hoisted, fetched = set[Op](), set[Value]()
    for op in filter(weights.__contains__, reversed(step.ops)):
        if op not in fusable or not fetched.isdisjoint(op.outputs):
            hoisted.add(op)
            fetched.update(op.inputs)
    sunk, reduced = set[Op](), set[Value]()
    for op in filter(tails.__contains__, step.backward):
        if op not in hoisted and (op not in fusable or not reduced.isdisjoint(op.inputs)):
            sunk.add(op)
            reduced.update(op.outputs)
    return hoisted, sunk


def _grouped(
    ops: Sequence[Op], block_of: BlockOf, fusable: set[Op], hoisted: set[Op], sunk: set[Op]
) -> Iterator[Op]:
    """Yields the ops, with each block's in three groups: `hoisted`, then its compute, then `sunk`."""
    done = 0
    positions = (position for position, op in enumerate(ops) if op in fusable)
    for block, run in itertools.groupby(positions, lambda position: block_of(ops[position])):
        if block:
            inside = list(run)
            span = ops[inside[0] : inside[-1] + 1]
            yield from ops[done : inside[0]]
            yield from (op for op in span if op in hoisted)
            yield from (op for op in span if op not in hoisted and op not in sunk)
            yield from (op for op in span if op in sunk)
            done = inside[-1] + 1
    yield from ops[done:]


def _with_waits_behind_compute(ops: Sequence[Op], fusable: set[Op], sunk: set[Op]) -> Iterator[Op]:
    """Yields backward's ops, with the waits for a block's reductions moved behind the next block's compute.

    After `_grouped`, a reduction's start and its wait may have no compute left between them.
    """
    delayed: list[Op] = []
    for is_sunk, run in itertools.groupby(ops, sunk.__contains__):
        if not is_sunk:
            yield from (between := list(run))
            if any(op in fusable and is_matmul(op) for op in between):
                yield from delayed
                delayed = []
            continue
        unfinished = {value for op in delayed for value in op.outputs}
        started: set[Value] = set()
        for op in run:
            if not unfinished.isdisjoint(op.inputs) or (
                op.target is Control.WAIT and op.inputs[0] in started
            ):
                delayed.append(op)
                unfinished.update(op.outputs)
            else:
                started.update(op.outputs)
                yield op
    yield from delayed


def _not_saved(step: Program, block_of: BlockOf, fusable: set[Op], pricer: Pricer) -> dict[Value, Op]:
    """Returns the values that backward should recompute, each with the op that makes it."""
    needed = set(saved_values(step))
    costs = {port.value: 0 for port in step.ports(Role.PARAMETER, Role.CONSTANT)}
    # An input that backward did not read must stay unread: the caller may overwrite it before backward.
    costs |= {port.value: PROHIBITIVE for port in step.inputs if port.value not in needed}

    def cost(value: Value) -> int:
        return costs[value] if value in costs else pricer.nbytes(value)

    dropped: dict[Value, Op] = {}
    for _, run in itertools.groupby(filter(fusable.__contains__, step.forward), block_of):
        cheap = [op for op in run if treatment_of(op.target) in _CHEAP and not op.is_kept]
        # A view holds all of its operand's memory, so the operand is saved in its place.
        costs |= {
            v: PROHIBITIVE for op in cheap if treatment_of(op.target) is Treatment.VIEW for v in op.outputs
        }
        dropped |= values_to_recompute(cheap, needed, cost)
    return dropped


def _worth_compiling(runs: Sequence[list[Op]], block_of: BlockOf, pricer: Pricer) -> list[list[Op]]:
    """Returns the runs that have at least two ops to fuse, and that are in a block or move enough bytes."""
    fused = [[op.output for op in run if treatment_of(op.target) in _MEMORY_BOUND] for run in runs]
    sizes = [sum(map(pricer.nbytes, values)) for values in fused]
    least = _WORTHWHILE_SHARE * sum(sizes)
    return [
        run
        for run, values, size in zip(runs, fused, sizes)
        if len(values) > 1 and (block_of(run[0]) or size >= least)
    ]


def _expected_traffic(run: Sequence[Op], last_reader: dict[Value, Op]) -> Iterator[tuple[Op, KernelTraffic]]:
    """Yields what each op of a region is expected to load and store, for the cost model.

    It assumes that the memory-bound ops between two library calls, such as matmuls, become one kernel, which
    moves each tensor once.
    """
    views, fused = set[Op](), set[Op]()
    for op in run:
        if (treatment := treatment_of(op.target)) in _MEMORY_BOUND:
            fused.add(op)
        elif treatment is Treatment.VIEW:
            views.add(op)
    for is_fused, group in itertools.groupby(run, (fused | views).__contains__):
        if not is_fused:
            continue
        kernel = list(group)
        inside, stored = set(kernel), set[Value]()
        for op in reversed(kernel):
            if not stored.isdisjoint(op.outputs) or not inside.issuperset(map(last_reader.get, op.outputs)):
                stored.update(op.inputs if op in views else op.outputs)
        loaded: set[Value] = set()
        for op in kernel:
            if op not in views:
                reads = tuple([value not in loaded for value in op.inputs])
                yield op, _traffic(not loaded, reads, not stored.isdisjoint(op.outputs))
                loaded.update(op.inputs, op.outputs)
            elif op.inputs[0] in loaded:
                yield op, _traffic(False, (False,), False)
                loaded.update(op.outputs)
