"""The kernels behind `nn.SyncBatchNorm`. Statistics are in fp32 or wider."""

import torch

from tests.rig.kernels import stand_in

aten = torch.ops.aten


def _per_channel(x, *vectors):
    wide = torch.promote_types(x.dtype, torch.float32)
    assert all(v.dtype == wide and v.is_contiguous() and v.shape == x.shape[1:2] for v in vectors)
    return [vector.view(-1, *[1] * (x.ndim - 2)) for vector in vectors]


@stand_in(aten.batch_norm_stats.default)
def statistics(x, eps):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
    return mean, (variance + eps).rsqrt()


@stand_in(aten.batch_norm_elemt.default)
def normalize(x, weight, bias, mean, invstd, eps):
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    weight, bias, mean, invstd = _per_channel(x, weight, bias, mean, invstd)
    return ((x - mean) * invstd * weight + bias).to(x.dtype)


@stand_in(aten.batch_norm_backward_elemt.default)
def input_gradient(grad, x, mean, invstd, weight, sum_dy, sum_dy_xmu, count):
    assert count.dtype == torch.int32 and grad.dtype == x.dtype
    mean, invstd, weight, sum_dy, sum_dy_xmu = _per_channel(x, mean, invstd, weight, sum_dy, sum_dy_xmu)
    through_statistics = (sum_dy + (x - mean) * invstd.square() * sum_dy_xmu) / count.sum()
    return ((grad - through_statistics) * invstd * weight).to(x.dtype)
