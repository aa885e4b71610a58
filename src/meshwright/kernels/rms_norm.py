"""RMS norm over the last `dims` dims, in two forms: one kernel for each direction, and separate steps.

The steps are for sharded features, whose sums must be all-reduced between them. `rstd` is
`1 / sqrt(mean(x**2) + eps)`, in at least fp32.
"""

import math

import torch
from torch import Tensor

from meshwright.torch_internals import runs_on_cuda

aten = torch.ops.aten


def _has_fused_kernel(x: Tensor, weight: Tensor | None) -> bool:
    return runs_on_cuda(x) and (weight is None or weight.dtype == x.dtype)


def rms_norm(x: Tensor, weight: Tensor | None, dims: int, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the RMS norm of `x`, and `rstd`."""
    if _has_fused_kernel(x, weight):
        return aten._fused_rms_norm(x, x.shape[-dims:], weight, eps)
    rstd = rms_norm_rstd(rms_norm_sum(x, dims), math.prod(x.shape[-dims:]), eps)
    return rms_normalize(x, rstd, weight), rstd


def rms_norm_backward(
    grad: Tensor, x: Tensor, rstd: Tensor, weight: Tensor | None, dims: int, weight_grad: bool
) -> tuple[Tensor, ...]:
    """Returns the input's gradient and, if `weight_grad` is set, the weight's."""
    if _has_fused_kernel(x, weight):
        wanted = [True, weight_grad]
        return aten._fused_rms_norm_backward(grad, x, x.shape[-dims:], rstd.contiguous(), weight, wanted)
    dot, *rest = rms_norm_sums_backward(grad, x, rstd, weight, dims, weight_grad)
    return rms_norm_input_backward(grad, x, rstd, weight, dot, math.prod(x.shape[-dims:])), *rest


def rms_norm_sum(x: Tensor, dims: int) -> Tensor:
    """Returns each row's sum of squares."""
    upcast = x.to(torch.promote_types(x.dtype, torch.float32))
    return (upcast * upcast).sum(list(range(-dims, 0)), keepdim=True)


def rms_norm_rstd(square_sum: Tensor, count: int, eps: float) -> Tensor:
    """Returns `rstd`, from each row's sum of squares over all its `count` features."""
    return (square_sum / count + eps).rsqrt()


def rms_normalize(x: Tensor, rstd: Tensor, weight: Tensor | None) -> Tensor:
    """Returns `x * rstd * weight`, in the dtype of `x`."""
    return (x * rstd if weight is None else (x * rstd).mul_(weight)).to(x.dtype)


def rms_norm_sums_backward(
    grad: Tensor, x: Tensor, rstd: Tensor, weight: Tensor | None, dims: int, weight_grad: bool
) -> tuple[Tensor, ...]:
    """Returns the sums that backward needs: `dot` and, if `weight_grad` is set, the weight's gradient.

    `dot` is each row's dot product of the normalised input with its gradient.
    """
    products = (x * rstd).mul_(grad)
    dot = (products if weight is None else products * weight).sum(list(range(-dims, 0)), keepdim=True)
    if weight is None or not weight_grad:
        return (dot,)
    return dot, products.reshape(-1, *weight.shape).sum(0).to(weight.dtype)


def rms_norm_input_backward(
    grad: Tensor, x: Tensor, rstd: Tensor, weight: Tensor | None, dot: Tensor, count: int
) -> Tensor:
    """Returns the input's gradient, given each row's `dot` over all its `count` features."""
    scaled = grad * rstd if weight is None else (grad * rstd).mul_(weight)
    return scaled.addcmul_(x, dot * rstd * rstd / count, value=-1).to(x.dtype)
