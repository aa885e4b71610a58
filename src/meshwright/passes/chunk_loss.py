"""Runs any loss that treats rows apart on a chunk of the logits at a time.

Where backward is linear in one scalar, a single loop in forward also makes the projection's gradients, for a
scalar of one. Otherwise backward has a loop of its own, which computes each chunk's logits again.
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
    """Returns the same object if no loss can be chunked. A block's softmax, as a router's, is no loss."""
    softmaxes = [op for op in step.forward if op.target in SOFTMAXES and not block_of(op)]
    flow = Flow(step, step.forward)
    projections = dict.fromkeys(projection_before(op, flow) for op in softmaxes)
    for logits in [op.output for op in projections if op is not None and not block_of(op)]:
        with contextlib.suppress(NotRowwise):
            step = _chunked(step, next(op for op in step.forward if op.output is logits), mesh)
    return step


def _chunked(step: Program, projection: Op, mesh: Mesh) -> Program:
    has_scale = any(port.name == LOSS_SCALE for port in step.ports(Role.CONSTANT))
    if projection.output.dtype == torch.float16 and step.backward and not has_scale:
        raise NotRowwise  # The caller's own GradScaler would come too late for a single loop.
    step = _without_undone_permutes(_with_plain_collectives(step, projection), projection)
    flow = Flow(step)
    head = find_head(projection, step, flow)
    new = None
    for scalar in _scalars(head, step):
        with contextlib.suppress(NotRowwise):
            new = _one_loop(head, scalar, step, flow, mesh)
            break
    new = new or _two_loops(head, step, flow, mesh)
    step = map_phases(
        step, lambda ops: in_dependency_order([made for op in ops for made in new.get(op, (op,))])
    )
    return without_dead_ops(step)


def _with_plain_collectives(step: Program, projection: Op) -> Program:
    """Takes the collectives that may belong in the loop out of their buckets, and makes them block."""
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
    """`cross_entropy` wants the classes second, and puts them last again."""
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
    inside = {*ops, *head.products.values()}
    made = (value for op in ops for value in op.outputs if value not in head.logits)
    return [value for value in made if value in flow.returned or not inside.issuperset(flow.readers[value])]


def _one_loop(head: Head, scalar: Value, step: Program, flow: Flow, mesh: Mesh) -> dict[Op, list[Op]]:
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
    products = {kind: op.output.twin() for kind, op in head.products.items()}
    loop, *casts = loop_ops(head, ops, leaving, products, step.sizes, mesh)
    # Backward's results come out for a scalar of one, and are scaled where they were made.
    unscaled = {value: value.twin() for value in leaving if value in scaled}
    made = [
        replace(substituted(op, copies), outputs=tuple(unscaled.get(value, value) for value in op.outputs))
        for op in (loop, *casts)
    ]
    new: dict[Op, list[Op]] = {op: [] for op in ops} | {projection: [*early, *made]}
    for value, term in (*unscaled.items(), *((op.output, products[k]) for k, op in head.products.items())):
        maker = flow.maker[value]
        new.setdefault(maker, []).append(scaled_op(aten.mul.Tensor, term, scalar, maker.module, value))
    return new


def _two_loops(head: Head, step: Program, flow: Flow, mesh: Mesh) -> dict[Op, list[Op]]:
    projection, own = head.projection, set(head.ops)
    sources = live_ops(step.forward, {op.output for op in head.ops})
    inside = own.union(_downstream(sources, {projection.output}))
    ops = [op for op in sources if op in inside]
    # The second loop makes the logits again, and reads what the first has found for each row.
    again = [op for op in ops if op.output in head.logits]
    later = [op for op in step.backward if op in own]
    found = {value for op in (*again, *later) for value in op.inputs} - head.logits
    leaving = [*_leaving(ops, flow, head), *(v for op in ops for v in op.outputs if v in found)]
    new: dict[Op, list[Op]] = {op: [] for op in ops}
    new[projection] = loop_ops(head, ops, dict.fromkeys(leaving), {}, step.sizes, mesh)
    if not later:
        return new
    sources = live_ops(step.backward, {op.output for op in later})
    inside = own.union(_downstream(sources, {value for op in later for value in op.outputs}))
    later = [op for op in sources if op in inside]
    products = {kind: op.output for kind, op in head.products.items()}
    new |= {op: [] for op in (*later, *head.products.values())}
    new[later[0]] = loop_ops(head, [*again, *later], _leaving(later, flow, head), products, step.sizes, mesh)
    return new
