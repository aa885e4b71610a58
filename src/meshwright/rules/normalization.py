"""Normalisation layers, the halves of a softmax loss whose classes may be sharded, and the CTC loss."""

from typing import Any

import torch

from meshwright.ir.program import Op
from meshwright.ir.sizes import product
from meshwright.kernels.batch_norm import (
    batch_norm_input_backward,
    batch_norm_statistics,
    batch_norm_sums,
    batch_norm_weight_backward,
    batch_normalize,
    running_statistics,
)
from meshwright.kernels.loss import ctc_loss, softmax_loss_backward, sum_exp
from meshwright.kernels.normalization import layer_norm_backward
from meshwright.kernels.rms_norm import (
    rms_norm_input_backward,
    rms_norm_rstd,
    rms_norm_sum,
    rms_norm_sums_backward,
    rms_normalize,
)
from meshwright.rules.registry import rule
from meshwright.rules.rule import OpShard, Rule, einsum, factors, numbered

aten = torch.ops.aten


@rule(aten.native_layer_norm.default, aten.native_layer_norm_backward.default)
def _layer_norm(op: Op) -> Rule:
    count = len(op["normalized_shape"])
    rows, features = numbered(op["input"].ndim, without=range(-count, 0)), [None] * count
    inputs = dict.fromkeys(("grad_out", "input", "mean", "rstd"), rows) | {
        "weight": features,
        "bias": features,
    }
    is_forward = op.target is aten.native_layer_norm.default
    outputs = [rows] * 3 if is_forward else [rows, features, features]
    # The backward kernel reads its statistics as if they were contiguous.
    lower = None if is_forward else lambda shard: op.with_args(layer_norm_backward, **op.args)
    return factors(op, inputs, outputs, lower=lower)  # type: ignore[arg-type]


@rule(aten.native_group_norm.default, aten.native_group_norm_backward.default)
def _group_norm(op: Op) -> Rule:
    channels, statistics = [("group", "channel")], ["batch", "group"]
    x = ["batch", *channels, *[None] * (op["input"].ndim - 2)]
    inputs: dict[str, Any] = {"grad_out": x, "input": x, "mean": statistics, "rstd": statistics}
    inputs |= {"weight": channels, "bias": channels}
    is_forward = op.target is aten.native_group_norm.default
    outputs: list[Any] = [x, statistics, statistics] if is_forward else [x, channels, channels]

    def lower(shard: OpShard) -> Op:
        groups = shard.size("group")
        return op.with_args(N=shard.size("batch"), C=product((groups, shard.size("channel"))), group=groups)

    sizes = {"group": (op.outputs[1] if is_forward else op["mean"]).shape[1]}
    return factors(op, inputs, outputs, sizes=sizes, pinned=["channel"], dense=True, lower=lower)


@rule(sum_exp)
def _sum_exp(op: Op) -> Rule:
    return einsum(op, "... class, ... _ -> ... _")


@rule(softmax_loss_backward)
def _softmax_loss_backward(op: Op) -> Rule:
    notation = "... _, ... class, ... _, ... _, ... _ -> ... class"
    return einsum(
        op, notation, ranged=["class"], lower=lambda shard: op.with_args(start=shard.start("class"))
    )


@rule(ctc_loss)
def _ctc_loss(op: Op) -> Rule:
    return einsum(op, "_ b _, b _, b, b -> b, _ b _", dense=True)


@rule(
    batch_norm_sums,
    batch_norm_statistics,
    batch_normalize,
    running_statistics,
    batch_norm_weight_backward,
    batch_norm_input_backward,
)
def _batch_norm_step(op: Op) -> Rule:
    """A result that has only channels is a sum over the batch, or follows from such sums."""
    channels = ["channel"]
    x = ["batch", *channels, *numbered(op["x"].ndim - 2)] if "x" in op.args else []
    inputs: dict[str, Any] = dict.fromkeys(op.args, channels) | {"x": x, "grad": x, "sums": [None, *channels]}
    if op.target is batch_norm_sums:
        return factors(op, inputs, [inputs["sums"]])
    return factors(op, inputs, [channels if value.ndim == 1 else x for value in op.outputs])


@rule(rms_norm_sum, rms_norm_rstd, rms_normalize, rms_norm_sums_backward, rms_norm_input_backward)
def _rms_norm_step(op: Op) -> Rule:
    """Every tensor broadcasts against the input. A result that lacks some of its dims is a sum over them."""
    dims = numbered(op.inputs[0].ndim)
    return factors(op, [dims] * len(op.inputs), [dims] * len(op.outputs))
