"""Rewrites a loss to run on one chunk of the logits' rows at a time.

This works for any loss whose ops on the logits are row-wise. If backward is linear in one scalar, such as the
gradient of the summed loss, one loop in forward also computes the projections' gradients as if that scalar
were one, and backward scales them. Otherwise backward has a second loop, which recomputes each chunk's
logits.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from meshwright.ir.analysis import Flow, gradient_tails, is_collective, weight_ops
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Control, Op, Program, Role, Value, live_ops, without_dead_ops
from meshwright.ir.rewrite import in_dependency_order, map_phases, ones_op, scaled_op, substituted
from meshwright.passes.blocks import BlockOf
from meshwright.passes.linearity import first_nonlinear
from meshwright.passes.loss_head import Head, candidates, find_head
from meshwright.passes.loss_loop import loop_ops
from meshwright.passes.mixed_precision import LOSS_SCALE
from meshwright.passes.rows import NotRowwise

aten = torch.ops.aten


def with_chunked_losses(step: Program, mesh: Mesh, block_of: BlockOf) -> Program:
    """Returns the step with every loss chunked that can be, or the same object if none can."""
    for logits in [op.output for op in candidates(step, block_of)]:
        # An earlier loop may have taken this projection along.
        if (projection := next((op for op in step.forward if op.output is logits), None)) is not None:
            with contextlib.suppress(NotRowwise):
                step = _chunked(_with_plain_collectives(step, projection, block_of), logits, mesh)
    return step


def _chunked(step: Program, logits: Value, mesh: Mesh) -> Program:
    """Returns the step with the loss on these logits chunked. Raises `NotRowwise` if it cannot be."""
    flow = Flow(step)
    head = find_head(flow.maker[logits], step, flow, mesh)
    has_scale = any(port.name == LOSS_SCALE for port in step.ports(Role.CONSTANT))
    # The layers before the projections play no part, and in a deep model they are nearly all of the ops.
    own = {*head.ops, *head.gradient_ops, *(projection.op for projection in head.projections)}
    start = next(position for position, op in enumerate(step.forward) if op in own)
    end = max((position + 1 for position, op in enumerate(step.backward) if op in own), default=0)
    top = replace(step, forward=step.forward[start:], backward=step.backward[:end])
    new = None
    # The caller's own GradScaler would come too late for a single loop.
    for scalar in _scalars(head, top) if has_scale or not _is_fp16(head) else ():
        with contextlib.suppress(NotRowwise):
            new = _one_loop(head, scalar, top, flow, mesh)
            break
    new = new or _two_loops(head, top, flow, mesh)
    top = map_phases(
        top, lambda ops: in_dependency_order([made for op in ops for made in new.get(op, (op,))])
    )
    forward, backward = step.forward[:start] + top.forward, top.backward + step.backward[end:]
    return without_dead_ops(replace(step, forward=forward, backward=backward))


def _is_fp16(head: Head) -> bool:
    return any(projection.op.output.dtype == torch.float16 for projection in head.projections)


def _with_plain_collectives(step: Program, projection: Op, block_of: BlockOf) -> Program:
    """Returns the step with the collectives that may belong in the loop unbucketed and made synchronous."""
    classes = projection.output.shape[-1:]
    outside = [op for op in step.ops[step.forward.index(projection) :] if not block_of(op)]
    last = max(
        (at for at, op in enumerate(outside) if any(v.shape[-1:] == classes for v in op.inputs)), default=0
    )
    suspects = [
        op
        for op in outside[:last]
        if is_collective(op)
        and (op.is_async or len(op.inputs) > 1)
        and any(value.ndim for value in op.inputs)
    ]
    if not suspects:
        return step
    others = weight_ops(step) | gradient_tails(step)
    chosen = {op.output: op for op in suspects if op not in others}

    def rewrite(ops: Sequence[Op]) -> Iterator[Op]:
        for op in ops:
            start = chosen.get(op.inputs[0] if op.target is Control.WAIT else op.output)
            if start is None:
                yield op
            elif not op.is_async:
                args = {name: given for name, given in start.args.items() if name != "later"}
                for source, result in zip(start.inputs, op.outputs):
                    if source.dtype != result.dtype:
                        raise NotRowwise
                    yield Op(start.target, args | {"x": source}, (result,), start.module)

    return map_phases(step, rewrite) if chosen else step


def _downstream(ops: Sequence[Op], sources: set[Value]) -> list[Op]:
    """Returns those of `ops` that depend on `sources`."""
    found, reached = [], set(sources)
    for op in ops:
        if not reached.isdisjoint(op.inputs):
            found.append(op)
            reached.update(op.outputs)
    return found


def _scalars(head: Head, step: Program) -> list[Value]:
    """Returns the scalars on the way from the cotangents to the gradients of the logits."""
    early = live_ops(step.backward, reached := set(map(head.gradient_read_by, head.gradient_ops)))
    cotangents = [port.value for port in step.inputs if port.is_backward and port.value in reached]
    values = [*cotangents, *(value for op in _downstream(early, set(cotangents)) for value in op.outputs)]
    return [value for value in values if not value.ndim and not value.layout.partial]


def _with_ops_between(own: Sequence[Op], sources: Sequence[Op], also_from: Sequence[Op] = ()) -> list[Op]:
    """Returns `own`, and those of `sources` that depend on them or on `also_from`, in order."""
    made = {value for op in (*own, *also_from) for value in op.outputs}
    inside = {*own, *_downstream(sources, made)}
    return [op for op in sources if op in inside]


def _leaving(ops: Sequence[Op], flow: Flow, head: Head) -> list[Value]:
    """Returns the results of `ops`, other than logits, that are needed outside the loop."""
    inside = {*ops, *head.gradient_ops}
    made = (value for op in ops for value in op.outputs if value not in head.logits)
    return [value for value in made if value in flow.returned or not inside.issuperset(flow.readers[value])]


def _check_independent(head: Head, step: Program, ops: Sequence[Op]) -> None:
    """Raises `NotRowwise` if one projection reads what the loop makes, as in a chain of predictions."""
    projections = [projection.op for projection in head.projections]
    made = {value for op in (*projections, *ops) for value in op.outputs}
    if not set(_downstream(step.forward, made)).isdisjoint(projections):
        raise NotRowwise


def _one_loop(head: Head, scalar: Value, step: Program, flow: Flow, mesh: Mesh) -> dict[Op, list[Op]]:
    """Returns the replacements that run the head's forward and backward in one loop, in forward.

    The loop takes `scalar` to be one, and backward multiplies its results by the true value. Raises
    `NotRowwise` if backward is not linear in `scalar`, or also depends on a cotangent in another way.
    """
    projections, forward = [projection.op for projection in head.projections], set(step.forward)
    needed = {value for op in head.ops for value in op.outputs}
    sources = live_ops([op for op in step.ops if scalar not in op.outputs], needed)
    backward = [op for op in sources if op not in forward]
    ops = _with_ops_between(head.ops, sources, projections)
    _check_independent(head, step, ops)
    hoisted = [op for op in backward if op not in ops]
    cotangents = {port.value for port in step.inputs if port.is_backward} - {scalar}
    scales = {port.value for port in step.ports(Role.CONSTANT) if port.name == LOSS_SCALE}
    scaled = {value for op in _downstream(backward, {scalar}) for value in op.outputs}
    if (
        not needed.isdisjoint(cotangents)
        or not scaled.issuperset(map(head.gradient_read_by, head.gradient_ops))
        or any(isinstance(op.target, str) or op.draws for op in hoisted)
        or first_nonlinear(backward, [scalar])
        # In fp16 the gradient of the logits underflows unless the loss scale is in it from the start.
        or (_is_fp16(head) and needed.isdisjoint(scales))
    ):
        raise NotRowwise
    leaving = _leaving(ops, flow, head)
    gradients = {op: op.output.twin() for op in head.gradient_ops}
    made = loop_ops(head, ops, leaving, gradients, flow.maker, step.sizes, mesh)
    early = [ones_op(scalar)]
    copies = {scalar: early[0].output}
    early += [op.copy(copies, op.module) for op in hoisted]
    # The loop gives backward's results for a scalar of one. Each is scaled where its op used to be.
    unscaled = {value: value.twin() for value in leaving if value in scaled}
    made = [
        replace(substituted(op, copies), outputs=tuple(unscaled.get(value, value) for value in op.outputs))
        for op in made
    ]
    new: dict[Op, list[Op]] = {op: [] for op in (*ops, *projections)} | {projections[0]: [*early, *made]}
    for value, term in (*unscaled.items(), *((op.output, term) for op, term in gradients.items())):
        maker = flow.maker[value]
        new.setdefault(maker, []).append(scaled_op(aten.mul.Tensor, term, scalar, maker.module, value))
    return new


def _two_loops(head: Head, step: Program, flow: Flow, mesh: Mesh) -> dict[Op, list[Op]]:
    """Returns the replacements that run the head as one loop in forward, and another in backward."""
    projections, in_forward = [projection.op for projection in head.projections], set(step.forward)
    first, later = ([op for op in head.ops if (op in in_forward) is side] for side in (True, False))
    sources = live_ops(step.forward, {value for op in first for value in op.outputs})
    first = _with_ops_between(first, sources, projections)
    _check_independent(head, step, first)
    sources = live_ops(step.backward, {value for op in later for value in op.outputs})
    later = _with_ops_between(later, sources)
    # The second loop recomputes the logits, and reads the first loop's per-row results.
    needed = {value for op in (*later, *head.gradient_ops) for value in op.inputs}
    recomputed = live_ops([op for op in first if not head.logits.keys().isdisjoint(op.outputs)], needed)
    saved = [value for op in first for value in op.outputs if value in needed and value not in head.logits]
    leaving = dict.fromkeys([*_leaving(first, flow, head), *saved])
    if not leaving:
        raise NotRowwise
    new: dict[Op, list[Op]] = {op: [] for op in (*first, *projections, *later, *head.gradient_ops)}
    new[projections[0]] = loop_ops(head, first, leaving, {}, flow.maker, step.sizes, mesh)
    if later or head.gradient_ops:
        gradients = {op: op.output for op in head.gradient_ops}
        ops, leaving = [*recomputed, *later], dict.fromkeys(_leaving(later, flow, head))
        new[[*later, *gradients][0]] = loop_ops(head, ops, leaving, gradients, flow.maker, step.sizes, mesh)
    return new
