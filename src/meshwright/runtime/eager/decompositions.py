"""The decompositions that let an op on split tensors run by rules, where it would otherwise gather them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshwright.decompositions.aten import DECOMPOSITIONS, MEAN, NO_REDUCTION, wide_type
from meshwright.rules.pointwise import ELEMENTWISE_LOSS_GRADIENTS, ELEMENTWISE_LOSSES

aten = torch.ops.aten

# Those of capture's decompositions that need nothing from a tracer.
_SHARED = (
    *(aten.mean.default, aten.mean.dim, aten.var.correction, aten.std.correction),
    *(aten.var_mean.correction, aten.std_mean.correction, aten.aminmax.default, aten.nansum.default),
    *(aten.count_nonzero.default, aten.count_nonzero.dim_IntList, aten.dist.default, aten.rsub.Tensor),
    *(aten.convolution.default, aten.convolution_backward.default),
    *(aten.native_batch_norm.default, aten.native_batch_norm_backward.default),
    *ELEMENTWISE_LOSSES,
    *ELEMENTWISE_LOSS_GRADIENTS,
)


def _is_16_bit(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


def _sum(func: Any, x: Tensor, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
    """Adds up 16-bit numbers in fp32, so that the sum is rounded once, and not on each rank."""
    if not _is_16_bit(dtype or x.dtype):
        return NotImplemented
    return func(x, *args, dtype=torch.float32, **kwargs).to(dtype or x.dtype)


def _with_bias(func: Any, bias: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Separates the bias of a matmul, unless that would round a 16-bit result twice."""
    return NotImplemented if _is_16_bit(bias.dtype) else DECOMPOSITIONS[func](bias, *args, **kwargs)


def _put_under_mask(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False) -> Any:
    """Runs `x[mask] = number` as an element-wise op."""
    mask = indices[0] if len(indices) == 1 else None
    if accumulate or values.ndim or mask is None or mask.dtype != torch.bool or mask.shape != x.shape:
        return NotImplemented
    return x.masked_fill_(mask.to(x.device), values)


def _labels(x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> tuple[Tensor, ...]:
    """Returns each row's class as an index into dim 1, whether the row counts, and its weight."""
    counted = target != ignore_index
    index = target.masked_fill(~counted, 0).long()
    return (
        index.unsqueeze(1),
        counted,
        (counted if weight is None else weight[index] * counted).to(wide_type(x.dtype)),
    )


def _nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int) -> Any:
    """Runs the kernel behind `cross_entropy` as a gather and sums. Returns the loss and the total weight."""
    if x.ndim < 2 or target.shape != (x.shape[0], *x.shape[2:]):
        return NotImplemented
    index, counted, weights = _labels(x, target, weight, ignore_index)
    losses, total = (-x.gather(1, index).squeeze(1) * weights).masked_fill(~counted, 0), weights.sum()
    if reduction != NO_REDUCTION:
        losses = losses.sum() / total if reduction == MEAN else losses.sum()
    return losses.to(x.dtype), total.to(x.dtype)


def _nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignore_index: int, total: Tensor
) -> Any:
    if x.ndim < 2:
        return NotImplemented
    index, counted, weights = _labels(x, target, weight, ignore_index)
    of_rows = -grad * (weights / weights.sum() if reduction == MEAN else weights)
    return torch.zeros_like(x).scatter_add(
        1, index, of_rows.masked_fill(~counted, 0).to(x.dtype).unsqueeze(1)
    )


def _foreach_max(tensors: list[Tensor]) -> list[Tensor]:
    return [x.max() for x in tensors]


ON_SPLIT_TENSORS: dict[Any, Callable[..., Any]] = {
    **{func: DECOMPOSITIONS[func] for func in _SHARED},
    **{func: functools.partial(_sum, func) for func in (aten.sum.default, aten.sum.dim_IntList)},
    **{func: functools.partial(_with_bias, func) for func in (aten.addmm.default, aten.baddbmm.default)},
    **dict.fromkeys((aten.nll_loss_forward.default, aten.nll_loss2d_forward.default), _nll_loss),
    **dict.fromkeys((aten.nll_loss_backward.default, aten.nll_loss2d_backward.default), _nll_loss_backward),
    aten.index_put_.default: _put_under_mask,
    aten._foreach_max.default: _foreach_max,
}
