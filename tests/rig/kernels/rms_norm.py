"""CUDA's fused RMS norm, which takes a weight only in the input's dtype."""

import torch

from tests.rig.kernels import stand_in

aten = torch.ops.aten


@stand_in(aten._fused_rms_norm.default)
def rms_norm(x, shape, weight, eps):
    assert weight is None or weight.dtype == x.dtype
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = (wide.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (wide * rstd * (1 if weight is None else weight)).to(x.dtype).contiguous(), rstd


@stand_in(aten._fused_rms_norm_backward.default)
def rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    assert grad.dtype == x.dtype and rstd.is_contiguous()
    normed, inner = x * rstd, grad.to(rstd.dtype) * (1 if weight is None else weight)
    x_grad = (inner - normed * (inner * normed).mean(list(range(-len(shape), 0)), keepdim=True)) * rstd
    weight_grad = (grad * normed).reshape(-1, *shape).sum(0).to(x.dtype)
    return x_grad.to(x.dtype) if wanted[0] else None, weight_grad if wanted[1] else None
