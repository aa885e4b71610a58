"""Sharding rules of pooling, resizing, padding and patch ops, which split by batch and channels."""

import functools

import torch

from meshwright.ir.program import Op
from meshwright.ir.sizes import magnitude
from meshwright.rules.registry import rule
from meshwright.rules.rule import FIRST, LooseDims, OpShard, Rule, einsum, factors, numbered

aten = torch.ops.aten

# Each of these has a gradient op of the same name with `_backward`.
_BY_SPATIAL_DIMS = {
    1: "upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d reflection_pad1d replication_pad1d",
    2: "upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d reflection_pad2d "
    "replication_pad2d max_pool2d_with_indices avg_pool2d adaptive_max_pool2d _adaptive_avg_pool2d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
    3: "upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d reflection_pad3d replication_pad3d "
    "max_pool3d_with_indices avg_pool3d adaptive_max_pool3d _adaptive_avg_pool3d",
}


def _each_channel(spatial_dims: int, op: Op) -> Rule:
    """Shards every dim but the last `spatial_dims`."""

    def lower(shard: OpShard) -> Op:
        return op.with_args(input_size=shard.shape) if "input_size" in op.args else op

    dims = numbered(op.output.ndim, without=range(-spatial_dims, 0))
    return factors(op, [dims] * len(op.inputs), [dims] * len(op.outputs), dense=True, lower=lower)


for _count, _names in _BY_SPATIAL_DIMS.items():
    _ops = [getattr(aten, name + suffix).default for name in _names.split() for suffix in ("", "_backward")]
    rule(*_ops)(functools.partial(_each_channel, _count))
rule(aten.max_unpool2d.default)(functools.partial(_each_channel, 2))
rule(aten.max_unpool3d.default)(functools.partial(_each_channel, 3))


@rule(aten.im2col.default)
def _to_patches(op: Op) -> Rule:
    sizes = {"c": op["self"].shape[-3]}
    return einsum(op, "... c _ _ -> ... (c patch) _", sizes=sizes, pinned=["patch"], linear=FIRST)


@rule(aten.col2im.default)
def _from_patches(op: Op) -> Rule:
    sizes = {"c": op.output.shape[-3]}
    return einsum(op, "... (c patch) _ -> ... c _ _", sizes=sizes, pinned=["patch"], linear=FIRST)


@rule(aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
def _shuffle_pixels(op: Op) -> Rule:
    sides = ["... (c patch) _ _", "... c _ _"]
    notation = " -> ".join(sides if op.target is aten.pixel_shuffle.default else reversed(sides))
    sizes = {"c": min(op["self"].shape[-3], op.output.shape[-3], key=magnitude)}
    return einsum(op, notation, sizes=sizes, pinned=["patch"], linear=FIRST)


@rule(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def _sample_grid(op: Op) -> Rule:
    samples, image, grid = _grid_dims(op)
    return factors(op, [image, grid], [samples], dense=True)


@rule(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def _sample_grid_backward(op: Op) -> Rule:
    samples, image, grid = _grid_dims(op)
    return factors(op, [samples, image, grid], [image, grid], dense=True)


def _grid_dims(op: Op) -> list[LooseDims]:
    """Returns the factors of the sampled result, of the image and of the grid."""
    points = numbered(op["input"].ndim - 2)
    return [
        ["batch", "channel", *points],
        ["batch", "channel", *[None] * len(points)],
        ["batch", *points, None],
    ]
