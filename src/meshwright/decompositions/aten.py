"""Decompositions of ATen ops that hide a sum, a count or a bias, into ops that each have a simple rule.

They run below autograd, so PyTorch's own gradient formulas still apply. A function that returns
`NotImplemented` leaves its op as it is.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshwright.decompositions import selections
from meshwright.errors import CaptureError
from meshwright.rules.pointwise import ELEMENTWISE_LOSS_GRADIENTS, ELEMENTWISE_LOSSES
from meshwright.torch_internals import OpOverload, schema, stock_decomposition

aten = torch.ops.aten

NO_REDUCTION, MEAN = 0, 1  # Values of a loss's `reduction` in ATen.
_MAX_ISIN_MEMBERS = 64


def _with_bias(
    multiply: Callable[..., Tensor], bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    """Computes `addmm` or `baddbmm` as a matmul and a separate add."""
    result = multiply(a, b) if alpha == 1 else multiply(a, b) * alpha
    return result if beta == 0 else torch.add(result, bias, alpha=beta)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    if bias is None:
        return NotImplemented
    return aten.convolution(x, weight, None, *rest) + bias.view(-1, *[1] * (x.ndim - 2))


def _convolution_backward(grad: Tensor, *rest: Any) -> Any:
    """Computes the bias's gradient as a separate sum."""
    *options, wanted = rest
    if not wanted[2]:
        return NotImplemented
    grads = aten.convolution_backward(grad, *options, [*wanted[:2], False]) if any(wanted[:2]) else [None] * 2
    return *grads[:2], grad.sum([0, *range(2, grad.ndim)])


def _count(x: Tensor, dims: Any) -> Any:
    """Returns the number of elements that a reduction over `dims` combines. No dims means all of them."""
    return math.prod(x.shape[dim] for dim in dims or range(x.ndim)) if x.ndim else 1


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype to accumulate in: `dtype`, promoted to at least fp32."""
    return torch.promote_types(dtype, torch.float32)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """Computes a mean as a sum divided by the full count, which stays right when the sum is partial."""
    dtype = dtype or x.dtype
    return (aten.sum.dim_IntList(x, dim, keepdim, dtype=wide_type(dtype)) / _count(x, dim)).to(dtype)


def _variance_and_mean(
    x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    upcast = x.to(wide_type(x.dtype))
    mean = _mean(upcast, dim, True)
    deviation = upcast - mean
    degrees_of_freedom = torch.sym_max(_count(x, dim) - (1 if correction is None else correction), 0)
    squares = (deviation * deviation.conj()).real if x.is_complex() else deviation * deviation
    variance = aten.sum.dim_IntList(squares, dim, keepdim) / degrees_of_freedom
    return variance.to(x.dtype.to_real()), mean.reshape(variance.shape).to(x.dtype)


def _loss(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Computes an element-wise loss, or its backward, with the sum or the mean as a separate op."""
    named = schema(op).bind(args, kwargs)
    if named["reduction"] == NO_REDUCTION:
        return NotImplemented
    is_mean = named["reduction"] == MEAN
    if "grad_output" in named:
        grad = named["grad_output"] / named["self"].numel() if is_mean else named["grad_output"]
        return op(**{**named, "grad_output": grad.expand_as(named["self"]), "reduction": NO_REDUCTION})
    losses = op(**{**named, "reduction": NO_REDUCTION})
    return losses.mean() if is_mean else losses.sum()


def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Any:
    if not x.ndim or index.ndim != 1:
        return NotImplemented
    return aten.index_put(
        x, [*[None] * (dim % x.ndim), index], source if alpha == 1 else source * alpha, True
    )


def _as_strided(x: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """Rewrites `as_strided` to read a contiguous tensor from its start, or raises if that is not possible.

    A program keeps a view's values, but not the storage around them.
    """
    in_memory_order = x.permute(sorted(range(x.ndim), key=lambda dim: -x.stride(dim)))
    if not x.is_contiguous() and in_memory_order.is_contiguous():
        return aten.as_strided(in_memory_order, size, stride, storage_offset)
    if not x.is_contiguous() or (storage_offset is not None and (storage_offset != 0 or x.alias.parent)):
        raise CaptureError(
            "The model calls as_strided on a view, whose memory a program does not keep. Clone it first."
        )
    return NotImplemented if storage_offset is None else aten.as_strided(x, size, stride)


def _conjugate_number(x: Any) -> Any:
    """Conjugates a Python number, as the gradient of a product with one does."""
    if isinstance(x, Tensor):
        return NotImplemented
    return torch.scalar_tensor(x.conjugate(), dtype=torch.complex128)


def _divide_by_size(x: Any, other: Any) -> Any:
    """Divides a complex tensor by a symbolic size, as a mean does. PyTorch would fix the size."""
    if type(other) is not torch.SymInt or not (isinstance(x, Tensor) and x.is_complex()):
        return NotImplemented
    return x / aten.new_full(x, [], other, dtype=wide_type(x.dtype.to_real()))


def _std_and_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _variance_and_mean(*args, **kwargs)
    return variance.sqrt(), mean


def _repeat_interleave(repeats: Tensor, output_size: Any = None) -> Any:
    """Adds the `output_size` that fixes the result's shape, if the call has none."""
    if output_size is not None:
        return NotImplemented
    return aten.repeat_interleave.Tensor(
        repeats, output_size=selections.count(repeats, aten.repeat_interleave)
    )


def _is_in(x: Tensor, members: Tensor, assume_unique: bool = False, invert: bool = False) -> Any:
    """Computes `isin` by comparing with each member, if there are only a few."""
    if not isinstance(members.numel(), int) or members.numel() > _MAX_ISIN_MEMBERS:
        return NotImplemented
    found = (x.unsqueeze(-1) == members.reshape(-1)).any(-1)
    return ~found if invert else found


_STOCK_DECOMPOSITIONS = (
    aten.native_batch_norm.default,
    aten.native_batch_norm_backward.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_no_training.default,
    aten.addmv.default,
    aten.addr.default,
    aten.aminmax.default,
    aten.channel_shuffle.default,
    aten.count_nonzero.default,
    aten.count_nonzero.dim_IntList,
    aten.diag_embed.default,
    aten.dist.default,
    aten.index_copy.default,
    aten.linalg_cross.default,
    aten.nansum.default,
    aten.rot90.default,
    aten.soft_margin_loss.default,
    aten.soft_margin_loss_backward.default,
)

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.addmm.default: functools.partial(_with_bias, torch.mm),
    aten.baddbmm.default: functools.partial(_with_bias, torch.bmm),
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten._conj.default: _conjugate_number,
    aten.div.Tensor: _divide_by_size,
    aten.div.Scalar: _divide_by_size,
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.var_mean.correction: _variance_and_mean,
    aten.var.correction: lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0],
    aten.std.correction: lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0].sqrt(),
    aten.index_add.default: _index_add,
    aten.index_put.default: selections.index_put,
    aten._index_put_impl.default: selections.index_put,
    aten._unsafe_index_put.default: selections.index_put,
    aten._unsafe_index.Tensor: selections.index,
    aten.index.Tensor: selections.index,
    aten.nonzero.default: selections.nonzero,
    aten.masked_select.default: selections.masked_select,
    aten.masked_scatter.default: selections.masked_scatter,
    aten.masked_scatter_backward.default: selections.masked_scatter_backward,
    aten.repeat_interleave.Tensor: _repeat_interleave,
    aten.bincount.default: selections.bincount,
    aten.unique_consecutive.default: selections.unique_consecutive,
    aten._unique2.default: selections.unique,
    aten.trace.default: lambda x: x.diagonal().sum(),
    aten.rsub.Tensor: lambda x, other, alpha=1: torch.sub(other, x, alpha=alpha),
    aten.std_mean.correction: _std_and_mean,
    aten.isin.Tensor_Tensor: _is_in,
    aten.as_strided.default: _as_strided,
    **{op: stock_decomposition(op) for op in _STOCK_DECOMPOSITIONS},
    **{op: functools.partial(_loss, op) for op in ELEMENTWISE_LOSSES + ELEMENTWISE_LOSS_GRADIENTS},
}
