"""The `fuse_loss` pass, which runs output projections and their loss in chunks of rows.

The full logits then never exist. This file matches a plain cross-entropy, which has a kernel of its own.
`chunk_loss.py` handles other losses.
"""

import weakref
from collections import Counter
from dataclasses import dataclass, replace

import torch

from meshwright.ir.analysis import Flow, same_contents
from meshwright.ir.primitives import cast
from meshwright.ir.program import Op, Program, Role, Value, live_ops, without_dead_ops
from meshwright.ir.rewrite import copied, in_dependency_order, map_phases, ones_op, scaled_op
from meshwright.kernels.indexing import index_sum
from meshwright.kernels.linear import linear, matmul, outer_sum
from meshwright.kernels.loss import projected_loss, softmax_loss_backward, sum_exp
from meshwright.passes.base import Context, Kind, NotApplicable, Pass, Programs, register
from meshwright.passes.blocks import BlockOf
from meshwright.passes.chunk_loss import with_chunked_losses
from meshwright.passes.compile import Compile
from meshwright.passes.linearity import first_nonlinear
from meshwright.passes.loss_head import candidates
from meshwright.passes.loss_softmax import REWRITTEN, with_shardable_softmaxes
from meshwright.passes.masked_rows import without_picked_logits
from meshwright.passes.mixed_precision import LOSS_SCALE
from meshwright.rules.registry import is_matmul

aten = torch.ops.aten

_NEUTRAL = (cast, aten.reshape.default, aten.contiguous.default)
_STATISTICS = (aten.amax.default, sum_exp, aten.gather.default)
_GRADIENT_MATMULS = (matmul, outer_sum)  # They give the gradients of the projection's input and weight,
_GRADIENTS = (*_GRADIENT_MATMULS, aten.sum.dim_IntList)  # and this one that of its bias.
# A search prepares one program many times, and caches what it derives from the result. None means unchanged.
_PREPARED: weakref.WeakKeyDictionary[Program, Program | None] = weakref.WeakKeyDictionary()


@register
class FuseLoss(Pass):
    """Fuses output projections with their loss, so that only a chunk of the logits exists at a time.

    Where it can, forward also computes the projection's gradients for a cotangent of one, and backward only
    scales them. Older saved plans get `plain_only=True`.
    """

    name = "fuse_loss"
    kind = Kind.FUSION
    fusion_order = 0

    plain_only: bool = False  # Whether to fuse only a plain cross-entropy over an unsharded vocabulary.

    def prepare(self, captured: Program, context: Context) -> Program:
        if self.plain_only:
            return captured
        if captured not in _PREPARED:
            program, block_of = captured, _outside_heads(captured, context)
            targets = {op.target for op in program.ops if not block_of(op)}
            if index_sum in targets:
                program = without_picked_logits(program, list(candidates(program, block_of)), context.mesh)
            if not targets.isdisjoint(REWRITTEN):
                program = with_shardable_softmaxes(program, list(candidates(program, block_of)), context.mesh)
            _PREPARED[captured] = None if program is captured else program
        return _PREPARED[captured] or captured

    def run(self, programs: Programs, context: Context) -> Programs:
        step = programs.step
        # The plain loss's kernel works in place, which on a CPU in fp32 is as fast as the compiled loop.
        is_compiled = any(isinstance(chosen, Compile) for chosen in context.chosen)
        has_16_bit_weights = any(op.target is linear and op.output.dtype.itemsize == 2 for op in step.forward)
        prefers_loop = is_compiled and (has_16_bit_weights or context.pricer(step).device.type != "cpu")
        if (self.plain_only or not prefers_loop) and (new := _fusions(step)):
            step = map_phases(step, lambda ops: (made for op in ops for made in new.get(op, (op,))))
            step = without_dead_ops(map_phases(step, in_dependency_order))
        if not self.plain_only:
            step = with_chunked_losses(step, context.mesh, _outside_heads(step, context))
        if step is programs.step:
            raise NotApplicable("no projection feeds only a loss that treats each row apart")
        return replace(programs, step=step)


def _outside_heads(step: Program, context: Context) -> BlockOf:
    """Returns a function that names an op's block. A head that ends a `Sequential` counts as no block."""
    matmuls = Counter(map(context.block_of, filter(is_matmul, step.forward)))
    return lambda op: block if matmuls[block := context.block_of(op)] > 1 else ""


@dataclass(frozen=True)
class _PlainHead:
    """The ops on the logits of a plain cross-entropy, and on their gradient."""

    projection: Op
    bias: Value | None
    statistics: list[Op]  # They give each row's largest logit, sum of exponentials and target logit.
    backward: Op  # It gives the gradient of the logits.
    gradient_ops: dict[object, Op]  # The projection's backward, by kernel.


@dataclass(frozen=True)
class _RowWeights:
    """Forward ops that compute each row's weight in the loss, which is the gradient of that row's loss.

    The true weights are `value` times `scalar`, which only backward knows.
    """

    ops: list[Op]
    value: Value
    scalar: Value | None


def _fusions(step: Program) -> dict[Op, list[Op]]:
    """Returns the replacements that fuse each plain cross-entropy with its projection."""
    losses = [op for op in step.ops if op.target is softmax_loss_backward]
    if all(op["logits"].layout.dims[-1] for op in losses):
        return {}
    flow, logits = Flow(step), {op["logits"] for op in losses}
    new: dict[Op, list[Op]] = {}
    for head in filter(None, (_head(loss, flow) for loss in losses)):
        if row_weights := _row_weights(head, step, logits):
            new |= _fused(head, row_weights)
    return new


def _head(backward: Op, flow: Flow) -> _PlainHead | None:
    """Returns the head around a `softmax_loss_backward`, or None if it is not a plain cross-entropy's."""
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
    gradient_ops = {op.target: op for op in flow.readers[grad] if op.inputs[0] is grad}
    has_full_rows = source.shape[-1] == logits.shape[-1] and not (
        source.layout.dims[-1] or source.layout.partial
    )
    feeds_only_the_loss = (
        len(flow.readers[logits]) == len(readers)
        and readers.keys() == {*_STATISTICS, softmax_loss_backward}
        and readers[aten.gather.default]["index"] is backward["target"]
    )
    # A hand-written backward may multiply the gradient by something else.
    factors = dict(zip(_GRADIENT_MATMULS, (projection["weight"], projection["x"])))
    feeds_only_gradient_ops = (
        len(gradient_ops) == len(flow.readers[grad])
        and (grad.shape, grad.layout) == (source.shape, source.layout)
        and all(
            same_contents(op.inputs[1], factors[kind], flow) if kind in factors else biased and _sums_rows(op)
            for kind, op in gradient_ops.items()
        )
    )
    if not (has_full_rows and feeds_only_the_loss and feeds_only_gradient_ops):
        return None
    in_order: dict[object, Op] = {kind: gradient_ops[kind] for kind in _GRADIENTS if kind in gradient_ops}
    bias = biased["other"] if biased else None
    return _PlainHead(projection, bias, [readers[target] for target in _STATISTICS], backward, in_order)


def _bias_add(logits: Value, flow: Flow) -> Op | None:
    """Returns the op that makes `logits` by adding a bias, or None."""
    add = flow.made_by(logits, aten.add.Tensor)
    if add is None or len(add.inputs) != 2 or add["alpha"] != 1 or not flow.only_reader(add["self"]):
        return None
    projected, bias = add.inputs
    is_same = (projected.shape, projected.dtype, projected.layout) == (
        logits.shape,
        logits.dtype,
        logits.layout,
    )
    return add if is_same and (bias.shape, bias.dtype) == (logits.shape[-1:], logits.dtype) else None


def _sums_rows(op: Op) -> bool:
    """Whether the op sums the logits' gradient over all rows, which gives the gradient of the bias."""
    grad = op.inputs[0]
    shape = (*[1] * (grad.ndim - 1), grad.shape[-1])
    return op.target is aten.sum.dim_IntList and (op.output.shape, op.output.dtype) == (shape, grad.dtype)


def _row_weights(head: _PlainHead, step: Program, logits: set[Value]) -> _RowWeights | None:
    """Returns ops that compute the row weights in forward, or None if that is not possible.

    It looks for the first scalar in backward in which the weights are linear. Apart from that scalar, they
    must depend on no cotangent and on no logits.
    """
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


def _hoisted(ops: tuple[Op, ...], grad: Value, scalar: Value | None) -> _RowWeights:
    """Returns copies of backward's `ops` that can run in forward, with one in place of `scalar`."""
    made = [ones_op(scalar)] if scalar else []
    copies = {scalar: made[0].output} if scalar else {}
    for op in ops:
        made.append(copied(op, copies))
        copies.update(zip(op.outputs, made[-1].outputs))
    return _RowWeights(made, copies.get(grad, grad), scalar)


def _fused(head: _PlainHead, row_weights: _RowWeights) -> dict[Op, list[Op]]:
    """Returns the replacements that compute the head's statistics and gradients in one `projected_loss`."""
    projection, scalar = head.projection, row_weights.scalar
    upcast = [replace(op.output, dtype=row_weights.value.dtype) for op in head.statistics]
    unscaled = [op.output.twin() if scalar else op.output for op in head.gradient_ops.values()]
    wanted = tuple(kind in head.gradient_ops for kind in _GRADIENTS)
    args = {**projection.args, "target": head.backward["target"], "grad": row_weights.value}
    args |= {"bias": head.bias, "wanted": wanted}
    slots = (0, 1, 2, *(slot for slot, is_wanted in zip((3, 4, 5), wanted) if is_wanted))
    fused = Op(
        projected_loss, args, (*upcast, *unscaled), projection.module, slots, extents=projection.extents
    )
    new = {projection: [projection, *row_weights.ops, fused]}
    for op, value in zip(head.statistics, upcast):
        new[op] = [Op(cast, {"x": value, "dtype": op.output.dtype}, op.outputs, op.module)]
    for op, value in zip(head.gradient_ops.values(), unscaled):
        new[op] = [scaled_op(aten.mul.Tensor, value, scalar, op.module, op.output)] if scalar else []
    return new
