"""Rewrites a softmax loss to run on one chunk of the logits' rows at a time.

This works for any loss whose ops on the logits are row-wise. If backward is linear in one scalar, such as the
gradient of the summed loss, one loop in forward also computes the projection's gradients as if that scalar
were one, and backward scales them. Otherwise backward has a second loop, which recomputes each chunk's
logits.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from meshwright.ir.analysis import Flow, is_collective, weight_ops
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Control, Op, Program, Role, Value, live_ops, without_dead_ops
from meshwright.ir.rewrite import (
    in_dependency_order,
    map_phases,
    ones_op,
    scaled_op,
    substituted,
    with_outputs,
)
from meshwright.passes.blocks import BlockOf
from meshwright.passes.linearity import first_nonlinear
from meshwright.passes.loss_head import SOFTMAXES, Head, NotRowwise, find_head, projection_before
from meshwright.passes.loss_loop import loop_ops
from meshwright.passes.mixed_precision import LOSS_SCALE

aten = torch.ops.aten


def with_chunked_losses(step: Program, mesh: Mesh, block_of: BlockOf) -> Program:
    """Returns the step with every loss chunked that can be, or the same object if none can.

    A softmax inside a block, such as a router's, is not taken for a loss.
    """
    softmaxes = [op for op in step.forward if op.target in SOFTMAXES and not block_of(op)]
    flow = Flow(step, step.forward)
    projections = dict.fromkeys(projection_before(op, flow) for op in softmaxes)
    for logits in [op.output for op in projections if op is not None and not block_of(op)]:
        with contextlib.suppress(NotRowwise):
            step = _chunked(step, next(op for op in step.forward if op.output is logits), mesh)
    return step


def _chunked(step: Program, projection: Op, mesh: Mesh) -> Program:
    """Returns the step with the loss on one projection chunked. Raises `NotRowwise` if it cannot be."""
    has_scale = any(port.name == LOSS_SCALE for port in step.ports(Role.CONSTANT))
    if projection.output.dtype == torch.float16 and step.backward and not has_scale:
        raise NotRowwise  # The caller's own GradScaler would come too late for a single loop.
    step = _without_undone_permutes(_with_plain_collectives(step, projection), projection)
    # The layers before the projection play no part, and in a deep model they are nearly all of the ops.
    start, end = _span_of_head(step, projection)
    top = replace(step, forward=step.forward[start:], backward=step.backward[:end])
    flow = Flow(step, top.ops)
    head = find_head(projection, top, flow)
    new = None
    for scalar in _scalars(head, top):
        with contextlib.suppress(NotRowwise):
            new = _one_loop(head, scalar, top, flow, mesh)
            break
    new = new or _two_loops(head, top, flow, mesh)
    top = map_phases(
        top, lambda ops: in_dependency_order([made for op in ops for made in new.get(op, (op,))])
    )
    forward, backward = step.forward[:start] + top.forward, top.backward + step.backward[end:]
    return without_dead_ops(replace(step, forward=forward, backward=backward))


def _span_of_head(step: Program, projection: Op) -> tuple[int, int]:
    """Returns where in forward the ops on values shaped like logits start, and where in backward they end."""
    classes = projection.output.shape[-1:]

    def has_logits(op: Op) -> bool:
        return classes in [value.shape[-1:] for value in op.inputs + op.outputs]

    start = next(position for position, op in enumerate(step.forward) if has_logits(op))
    return start, max(
        (position + 1 for position, op in enumerate(step.backward) if has_logits(op)), default=0
    )


def _with_plain_collectives(step: Program, projection: Op) -> Program:
    """Returns the step with the collectives that may belong in the loop unbucketed and made synchronous."""
    weights, classes = weight_ops(step), projection.output.shape[-1:]
    after = step.forward[step.forward.index(projection) :]
    suspects = [op for op in after if is_collective(op) and any(value.ndim for value in op.inputs)]
    suspects += [op for op in step.backward if is_collective(op) and op.output.shape[-1:] == classes]
    chosen = {op.output: op for op in suspects if op not in weights}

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


def _without_undone_permutes(step: Program, projection: Op) -> Program:
    """Returns the step without pairs of permutes of the logits that cancel.

    A model permutes its logits because `cross_entropy` takes the classes as dim 1, and the decomposition of
    `cross_entropy` moves them back to the end.
    """
    classes = projection.output.shape[-1]
    permutes = {
        op.output: op for op in step.ops if op.target is aten.permute.default and classes in op.output.shape
    }
    same = {
        value: first["self"]
        for value, second in permutes.items()
        if (first := permutes.get(second["self"])) and first is not projection
        if [first["dims"][dim] % value.ndim for dim in second["dims"]] == list(range(value.ndim))
        if first["self"] is not projection["x"] and value is not projection["x"]
    }
    if not same:
        return step
    return without_dead_ops(
        with_outputs(map_phases(step, lambda ops: (substituted(op, same) for op in ops)), same)
    )


def _downstream(ops: Sequence[Op], sources: set[Value]) -> list[Op]:
    """Returns those of `ops` that depend on `sources`."""
    found, reached = [], set(sources)
    for op in ops:
        if not reached.isdisjoint(op.inputs):
            found.append(op)
            reached.update(op.outputs)
    return found


def _scalars(head: Head, step: Program) -> list[Value]:
    """Returns the scalars on the way from the cotangents to the gradient of the logits."""
    if head.gradient is None:
        return []
    early = live_ops(step.backward, reached := {head.gradient})
    cotangents = [port.value for port in step.inputs if port.is_backward and port.value in reached]
    values = [*cotangents, *(value for op in _downstream(early, set(cotangents)) for value in op.outputs)]
    return [value for value in values if not value.ndim and not value.layout.partial]


def _leaving(ops: Sequence[Op], flow: Flow, head: Head) -> list[Value]:
    """Returns the results of `ops`, other than logits, that are needed outside the loop."""
    inside = {*ops, *head.matmuls.values()}
    made = (value for op in ops for value in op.outputs if value not in head.logits)
    return [value for value in made if value in flow.returned or not inside.issuperset(flow.readers[value])]


def _one_loop(head: Head, scalar: Value, step: Program, flow: Flow, mesh: Mesh) -> dict[Op, list[Op]]:
    """Returns the replacements that run the head's forward and backward in one loop, in forward.

    The loop takes `scalar` to be one, and backward multiplies its results by the true value. Raises
    `NotRowwise` if backward is not linear in `scalar`, or also depends on a cotangent in another way.
    """
    projection, forward, own = head.projection, set(step.forward), set(head.ops)
    sources = live_ops(
        [op for op in step.ops if scalar not in op.outputs], needed := {op.output for op in own}
    )
    backward = [op for op in sources if op not in forward]
    inside = own.union(_downstream(sources, {projection.output}))
    hoisted = [op for op in backward if op not in inside]
    cotangents = {port.value for port in step.inputs if port.is_backward} - {scalar}
    scales = {port.value for port in step.ports(Role.CONSTANT) if port.name == LOSS_SCALE}
    if (
        not needed.isdisjoint(cotangents)
        or any(isinstance(op.target, str) or op.draws for op in hoisted)
        or first_nonlinear(backward, [scalar])
        # In fp16 the gradient of the logits underflows unless the loss scale is in it from the start.
        or (projection.output.dtype == torch.float16 and needed.isdisjoint(scales))
    ):
        raise NotRowwise
    early = [ones_op(scalar)]
    copies = {scalar: early[0].output}
    early += [op.copy(copies, op.module) for op in hoisted]
    ops = [op for op in sources if op in inside]
    scaled = {value for op in _downstream(backward, {scalar}) for value in op.outputs}
    leaving = _leaving(ops, flow, head)
    gradients = {kind: op.output.twin() for kind, op in head.matmuls.items()}
    loop, *casts = loop_ops(head, ops, leaving, gradients, step.sizes, mesh)
    # The loop gives backward's results for a scalar of one. Each is scaled where its op used to be.
    unscaled = {value: value.twin() for value in leaving if value in scaled}
    made = [
        replace(substituted(op, copies), outputs=tuple(unscaled.get(value, value) for value in op.outputs))
        for op in (loop, *casts)
    ]
    new: dict[Op, list[Op]] = {op: [] for op in ops} | {projection: [*early, *made]}
    projection_gradients = [(op.output, gradients[kind]) for kind, op in head.matmuls.items()]
    for value, term in (*unscaled.items(), *projection_gradients):
        maker = flow.maker[value]
        new.setdefault(maker, []).append(scaled_op(aten.mul.Tensor, term, scalar, maker.module, value))
    return new


def _two_loops(head: Head, step: Program, flow: Flow, mesh: Mesh) -> dict[Op, list[Op]]:
    """Returns the replacements that run the head as one loop in forward, and another in backward."""
    projection, own = head.projection, set(head.ops)
    sources = live_ops(step.forward, {op.output for op in head.ops})
    inside = own.union(_downstream(sources, {projection.output}))
    ops = [op for op in sources if op in inside]
    # The second loop recomputes the logits, and reads the first loop's per-row results.
    recomputed = [op for op in ops if op.output in head.logits]
    later = [op for op in step.backward if op in own]
    found = {value for op in (*recomputed, *later) for value in op.inputs} - head.logits
    leaving = [*_leaving(ops, flow, head), *(v for op in ops for v in op.outputs if v in found)]
    new: dict[Op, list[Op]] = {op: [] for op in ops}
    new[projection] = loop_ops(head, ops, dict.fromkeys(leaving), {}, step.sizes, mesh)
    if not later:
        return new
    sources = live_ops(step.backward, {op.output for op in later})
    inside = own.union(_downstream(sources, {value for op in later for value in op.outputs}))
    later = [op for op in sources if op in inside]
    gradients = {kind: op.output for kind, op in head.matmuls.items()}
    new |= {op: [] for op in (*later, *head.matmuls.values())}
    new[later[0]] = loop_ops(
        head, [*recomputed, *later], _leaving(later, flow, head), gradients, step.sizes, mesh
    )
    return new
