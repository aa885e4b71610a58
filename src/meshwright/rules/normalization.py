"""Sharding rules and costs of layer, group, batch and RMS norm."""

from typing import Any

import torch

from meshwright.ir.program import Op
from meshwright.ir.sizes import product
from meshwright.kernels.batch_norm import (
    batch_norm,
    batch_norm_backward,
    batch_norm_input_backward,
    batch_norm_statistics,
    batch_norm_sums,
    batch_norm_weight_backward,
    batch_normalize,
    running_statistics,
)
from meshwright.kernels.normalization import layer_norm_backward
from meshwright.kernels.rms_norm import (
    rms_norm,
    rms_norm_backward,
    rms_norm_input_backward,
    rms_norm_rstd,
    rms_norm_sum,
    rms_norm_sums_backward,
    rms_normalize,
)
from meshwright.rules.op_info import Treatment
from meshwright.rules.registry import register, rule
from meshwright.rules.rule import OpShard, Rule, factors, numbered
from meshwright.rules.work import LocalShapes, Stream, Work

aten = torch.ops.aten


@rule(aten.native_layer_norm.default, treatment=Treatment.REDUCTION)
@rule(aten.native_layer_norm_backward.default)
def _layer_norm(op: Op) -> Rule:
    """Shards every dim but the normalised ones."""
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
    """Shards by batch and by groups, and never inside a group."""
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


@rule(batch_norm_sums, batch_norm_weight_backward, treatment=Treatment.REDUCTION)
@rule(
    batch_norm_statistics,
    batch_normalize,
    running_statistics,
    batch_norm_input_backward,
    treatment=Treatment.ELEMENTWISE,
)
def _batch_norm_step(op: Op) -> Rule:
    """Shards any dim. A result with only a channel dim is a batch sum, or is computed from such sums."""
    channels = ["channel"]
    x = ["batch", *channels, *numbered(op["x"].ndim - 2)] if "x" in op.args else []
    inputs: dict[str, Any] = dict.fromkeys(op.args, channels) | {"x": x, "grad": x, "sums": [None, *channels]}
    if op.target is batch_norm_sums:
        return factors(op, inputs, [inputs["sums"]])
    return factors(op, inputs, [channels if value.ndim == 1 else x for value in op.outputs])


@rule(rms_norm_sum, rms_norm_sums_backward, treatment=Treatment.REDUCTION)
@rule(rms_norm_rstd, rms_normalize, rms_norm_input_backward, treatment=Treatment.ELEMENTWISE)
def _rms_norm_step(op: Op) -> Rule:
    """Shards any dim. All tensors broadcast against the input, and results are summed over dims they lack."""
    dims = numbered(op.inputs[0].ndim)
    return factors(op, [dims] * len(op.inputs), [dims] * len(op.outputs))


def _batch_norm_work(op: Op, shapes: LocalShapes) -> Work:
    """Returns two passes: the kernel reads its operands for the statistics, and again for the result."""
    return Work((Stream(sum(shapes.input_bytes)), Stream(shapes.total_bytes, "broadcast", shapes.elements)))


def _rms_norm_work(op: Op, shapes: LocalShapes) -> Work:
    return Work((Stream(shapes.total_bytes, "rows", shapes.elements),))


# These kernels enter a program after it is sharded, so they need no rule.
register(layer_norm_backward, treatment=Treatment.REDUCTION)
register(batch_norm, batch_norm_backward, work=_batch_norm_work, treatment=Treatment.REDUCTION)
register(rms_norm, rms_norm_backward, work=_rms_norm_work, treatment=Treatment.REDUCTION)
