"""Fuses the output projection with its softmax loss, so that the logits of all rows never exist together."""

from dataclasses import replace

import torch

from meshwright.ir.program import Op, Program, Role, Value, live_ops, without_dead_ops
from meshwright.passes.base import Context, Kind, Pass, Programs, register
from meshwright.passes.editing import Flow, in_dependency_order, map_phases, ones_op, scaled_op, substituted
from meshwright.rules.contractions import linear, matmul, outer_sum
from meshwright.rules.fused import projected_loss
from meshwright.rules.normalization import softmax_loss_backward, sum_exp
from meshwright.rules.pointwise import cast

aten = torch.ops.aten

_NEUTRAL = (cast, aten.reshape.default, aten.contiguous.default)


@register
class FuseLoss(Pass):
    """Forward makes the two gradients for a cotangent of one, and backward scales them."""

    name = "fuse_loss"
    kind = Kind.FUSION
    fusion_order = 0

    def why_not(self, programs: Programs, context: Context) -> str | None:
        if _fusions(programs.step):
            return None
        return "no projection without a bias or a sharded vocabulary feeds a cross-entropy and nothing else"

    def run(self, programs: Programs, context: Context) -> Programs:
        new = _fusions(programs.step)
        step = map_phases(programs.step, lambda ops: (made for op in ops for made in new.get(op, (op,))))
        return replace(programs, step=without_dead_ops(map_phases(step, in_dependency_order)))


def _fusions(step: Program) -> dict[Op, list[Op]]:
    losses = [op for op in step.ops if op.target is softmax_loss_backward]
    flow = Flow(step) if losses else None
    return {old: ops for op in losses if flow for old, ops in _fuse(op, step, flow).items()}


def _fuse(backward: Op, step: Program, flow: Flow) -> dict[Op, list[Op]]:
    logits = source = backward["logits"]
    while (op := flow.made_by(source, *_NEUTRAL)) and flow.only_reader(op.inputs[0]):
        source = op.inputs[0]
    grad = backward.output
    while op := flow.only_reader(grad, *_NEUTRAL):
        grad = op.output
    projection = flow.made_by(source, linear)
    readers = {op.target: op for op in flow.readers[logits]}
    products = {op.target: op for op in flow.readers[grad] if op.inputs[0] is grad}
    if (
        projection is None
        or source.shape[-1] != logits.shape[-1]
        or source.layout.dims[-1]
        or source.layout.partial
        or flow.returned & {logits, grad}
        or len(flow.readers[logits]) != 4
        or readers.keys() != {aten.amax.default, aten.gather.default, sum_exp, softmax_loss_backward}
        or readers[aten.gather.default]["index"] is not backward["target"]
        or len(products) != len(flow.readers[grad])
        or not products.keys() <= {matmul, outer_sum}
        or (grad.shape, grad.layout) != (source.shape, source.layout)
        or any(
            op.inputs[1].layout != projection.inputs[i].layout
            for i, kind in enumerate((outer_sum, matmul))
            if (op := products.get(kind))
        )
    ):
        return {}
    hoisted = _hoisted(backward, step, logits)
    if hoisted is None:
        return {}
    ops, shares, cotangent = hoisted
    statistics = [readers[target] for target in (aten.amax.default, sum_exp, aten.gather.default)]
    wide = [replace(op.output, dtype=shares.dtype) for op in statistics]
    unscaled = {
        kind: products[kind].output.twin() if cotangent else products[kind].output
        for kind in (matmul, outer_sum)
        if kind in products
    }
    wanted = (matmul in products, outer_sum in products)
    args = {**projection.args, "target": backward["target"], "grad": shares, "wanted": wanted}
    slots = (0, 1, 2, *(slot for slot, is_wanted in zip((3, 4), wanted) if is_wanted))
    fused = Op(
        projected_loss,
        args,
        (*wide, *unscaled.values()),
        projection.module,
        slots,
        extents=projection.extents,
    )
    new = {projection: [projection, *ops, fused]}
    for op, value in zip(statistics, wide):
        new[op] = [Op(cast, {"x": value, "dtype": op.output.dtype}, op.outputs, op.module)]
    for kind, op in products.items():
        new[op] = (
            [scaled_op(aten.mul.Tensor, unscaled[kind], cotangent, op.module, op.output)] if cotangent else []
        )
    return new


def _hoisted(backward: Op, step: Program, logits: Value) -> tuple[list[Op], Value, Value | None] | None:
    """Forward ops that give each row's share of the loss, that value, and the cotangent left out of it."""
    needed = {backward["grad"]}
    early = live_ops(step.backward, needed)
    cotangents = [port.value for port in step.ports(Role.COTANGENT) if port.value in needed]
    earlier = live_ops(step.forward, needed)
    is_plain = all(not isinstance(op.target, str) for op in early) and all(
        not value.ndim for value in cotangents
    )
    if logits in needed or len(cotangents) != bool(early) or not is_plain or backward in earlier:
        return None
    ops = [ones_op(value) for value in cotangents]
    copies = {value: op.output for value, op in zip(cotangents, ops)}
    for op in early:
        ops.append(replace(substituted(op, copies), outputs=tuple(value.twin() for value in op.outputs)))
        copies.update(zip(op.outputs, ops[-1].outputs))
    return ops, copies.get(backward["grad"], backward["grad"]), next(iter(cotangents), None)
