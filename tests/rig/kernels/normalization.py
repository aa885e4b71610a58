"""CUDA's norms keep their statistics in fp32, whatever the input's dtype."""

import torch

from tests.rig.kernels import stand_in

aten = torch.ops.aten


def _to(dtype, *tensors):
    return tuple(None if x is None else x.to(dtype) for x in tensors)


@stand_in(aten.native_layer_norm.default)
def layer_norm(x, shape, weight, bias, eps):
    wide, weight, bias = _to(torch.promote_types(x.dtype, torch.float32), x, weight, bias)
    out, mean, rstd = aten.native_layer_norm(wide, shape, weight, bias, eps)
    return out.to(x.dtype), mean, rstd


@stand_in(aten.native_layer_norm_backward.default)
def layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted):
    grad, wide, weight, bias = _to(mean.dtype, grad, x, weight, bias)
    return _to(x.dtype, *aten.native_layer_norm_backward(grad, wide, shape, mean, rstd, weight, bias, wanted))
