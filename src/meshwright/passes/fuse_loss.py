"""Fuses the output projection with its softmax loss, so that the logits of all rows never exist together."""

from dataclasses import dataclass, replace

import torch

from meshwright.ir.analysis import Flow
from meshwright.ir.primitives import cast
from meshwright.ir.program import Op, Program, Role, Value, live_ops, without_dead_ops
from meshwright.ir.rewrite import copied, in_dependency_order, map_phases, ones_op, scaled_op
from meshwright.kernels.linear import linear, matmul, outer_sum
from meshwright.kernels.loss import projected_loss, softmax_loss_backward, sum_exp
from meshwright.passes.base import Context, Kind, NotApplicable, Pass, Programs, register
from meshwright.passes.blocks import compound_blocks
from meshwright.passes.chunk_loss import with_chunked_losses
from meshwright.passes.compile import Compile
from meshwright.passes.linearity import first_nonlinear
from meshwright.passes.mixed_precision import LOSS_SCALE

aten = torch.ops.aten

_NEUTRAL = (cast, aten.reshape.default, aten.contiguous.default)
_STATISTICS = (aten.amax.default, sum_exp, aten.gather.default)
_PRODUCTS = (matmul, outer_sum)  # They give the gradients of the projection's input and weight,
_GRADIENTS = (*_PRODUCTS, aten.sum.dim_IntList)  # and this one that of its bias.


@register
class FuseLoss(Pass):
    """Forward makes the projection's gradients for a cotangent of one, and backward scales them."""

    name = "fuse_loss"
    kind = Kind.FUSION
    fusion_order = 0

    plain_only: bool = (
        False  # Whether to fuse only a plain cross-entropy over a vocabulary that is not split.
    )

    def run(self, programs: Programs, context: Context) -> Programs:
        step = programs.step
        # The plain loss has a kernel of its own, which works in place. Only a GPU's compiled loop is faster.
        is_compiled = any(isinstance(chosen, Compile) for chosen in context.chosen)
        prefers_loop = is_compiled and context.pricer(step).device.type != "cpu"
        if (self.plain_only or not prefers_loop) and (new := _fusions(step)):
            step = map_phases(step, lambda ops: (made for op in ops for made in new.get(op, (op,))))
            step = without_dead_ops(map_phases(step, in_dependency_order))
        if not self.plain_only:
            step = with_chunked_losses(step, context.mesh, compound_blocks(step, context))
        if step is programs.step:
            raise NotApplicable("no projection feeds only a softmax loss that treats each row apart")
        return replace(programs, step=step)


@dataclass(frozen=True)
class _PlainHead:
    """The ops that touch one loss's logits or their gradient."""

    projection: Op
    bias: Value | None
    statistics: list[Op]
    backward: Op
    products: dict[object, Op]


@dataclass(frozen=True)
class _Shares:
    """Forward ops that give each row's share of the loss, but for a scalar that only backward knows."""

    ops: list[Op]
    value: Value
    scalar: Value | None


def _fusions(step: Program) -> dict[Op, list[Op]]:
    losses = [op for op in step.ops if op.target is softmax_loss_backward]
    if all(op["logits"].layout.dims[-1] for op in losses):
        return {}
    flow, logits = Flow(step), {op["logits"] for op in losses}
    new: dict[Op, list[Op]] = {}
    for head in filter(None, (_head(loss, flow) for loss in losses)):
        if shares := _shares(head, step, logits):
            new |= _fused(head, shares)
    return new


def _head(backward: Op, flow: Flow) -> _PlainHead | None:
    logits = source = backward["logits"]
    while (op := flow.made_by(source, *_NEUTRAL)) and flow.only_reader(op.inputs[0]):
        source = op.inputs[0]
    grad = backward.output
    while op := flow.only_reader(grad, *_NEUTRAL):
        grad = op.output
    biased = _bias_add(source, flow)
    projection = flow.made_by(biased["self"] if biased else source, linear)
    if projection is None or flow.returned & {logits, grad}:
        return None
    readers = {op.target: op for op in flow.readers[logits]}
    products = {op.target: op for op in flow.readers[grad] if op.inputs[0] is grad}
    has_whole_rows = source.shape[-1] == logits.shape[-1] and not (
        source.layout.dims[-1] or source.layout.partial
    )
    feeds_only_the_loss = (
        len(flow.readers[logits]) == len(readers)
        and readers.keys() == {*_STATISTICS, softmax_loss_backward}
        and readers[aten.gather.default]["index"] is backward["target"]
    )
    layouts = dict(zip(_PRODUCTS, (projection["weight"].layout, projection["x"].layout)))
    feeds_only_the_products = (
        len(products) == len(flow.readers[grad])
        and (grad.shape, grad.layout) == (source.shape, source.layout)
        and all(
            op.inputs[1].layout == layouts[kind] if kind in layouts else biased and _sums_rows(op)
            for kind, op in products.items()
        )
    )
    if not (has_whole_rows and feeds_only_the_loss and feeds_only_the_products):
        return None
    in_order: dict[object, Op] = {kind: products[kind] for kind in _GRADIENTS if kind in products}
    bias = biased["other"] if biased else None
    return _PlainHead(projection, bias, [readers[target] for target in _STATISTICS], backward, in_order)


def _bias_add(logits: Value, flow: Flow) -> Op | None:
    add = flow.made_by(logits, aten.add.Tensor)
    if add is None or len(add.inputs) != 2 or add["alpha"] != 1 or not flow.only_reader(add["self"]):
        return None
    product, bias = add.inputs
    is_same = (product.shape, product.dtype, product.layout) == (logits.shape, logits.dtype, logits.layout)
    return add if is_same and (bias.shape, bias.dtype) == (logits.shape[-1:], logits.dtype) else None


def _sums_rows(op: Op) -> bool:
    grad = op.inputs[0]
    shape = (*[1] * (grad.ndim - 1), grad.shape[-1])
    return op.target is aten.sum.dim_IntList and (op.output.shape, op.output.dtype) == (shape, grad.dtype)


def _shares(head: _PlainHead, step: Program, logits: set[Value]) -> _Shares | None:
    """Leave out the first scalar after which the shares follow linearly from values that need no logits."""
    grad = head.backward["grad"]
    early = live_ops(step.backward, reached := {grad})
    cotangents = [port.value for port in step.inputs if port.is_backward and port.value in reached]
    scales = {port.value for port in step.ports(Role.CONSTANT) if port.name == LOSS_SCALE}
    live = dict.fromkeys(cotangents)
    for op in early:
        live |= dict.fromkeys(op.outputs if live.keys() & op.inputs else ())
    scalars: list[Value | None] = [value for value in live if not value.ndim and not value.layout.partial]
    for scalar in scalars if early else [None]:
        ops = live_ops([op for op in early if scalar not in op.outputs], needed := {grad})
        live_ops(step.forward, needed)
        left_out = [scalar] if scalar else []
        if (
            needed.issuperset(left_out)
            and needed.isdisjoint({*logits, *cotangents}.difference(left_out))
            and not any(isinstance(op.target, str) for op in ops)
            and not first_nonlinear(ops, left_out)
            # In fp16 the gradient of the logits underflows unless the loss scale is in it from the start.
            and (head.projection.output.dtype != torch.float16 or not needed.isdisjoint(scales))
        ):
            return _hoisted(ops, grad, scalar)
    return None


def _hoisted(ops: tuple[Op, ...], grad: Value, scalar: Value | None) -> _Shares:
    made = [ones_op(scalar)] if scalar else []
    copies = {scalar: made[0].output} if scalar else {}
    for op in ops:
        made.append(copied(op, copies))
        copies.update(zip(op.outputs, made[-1].outputs))
    return _Shares(made, copies.get(grad, grad), scalar)


def _fused(head: _PlainHead, shares: _Shares) -> dict[Op, list[Op]]:
    projection, scalar = head.projection, shares.scalar
    wide = [replace(op.output, dtype=shares.value.dtype) for op in head.statistics]
    unscaled = [op.output.twin() if scalar else op.output for op in head.products.values()]
    wanted = tuple(kind in head.products for kind in _GRADIENTS)
    args = {**projection.args, "target": head.backward["target"], "grad": shares.value}
    args |= {"bias": head.bias, "wanted": wanted}
    slots = (0, 1, 2, *(slot for slot, is_wanted in zip((3, 4, 5), wanted) if is_wanted))
    fused = Op(projected_loss, args, (*wide, *unscaled), projection.module, slots, extents=projection.extents)
    new = {projection: [projection, *shares.ops, fused]}
    for op, value in zip(head.statistics, wide):
        new[op] = [Op(cast, {"x": value, "dtype": op.output.dtype}, op.outputs, op.module)]
    for op, value in zip(head.products.values(), unscaled):
        new[op] = [scaled_op(aten.mul.Tensor, value, scalar, op.module, op.output)] if scalar else []
    return new
