"""Ops that hide a sum, a count or a bias, written out so that each part has a plain rule.

These run below autograd, so they keep PyTorch's own gradient formulas. `NotImplemented` keeps the op.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshwright.errors import CaptureError
from meshwright.rules.pointwise import ELEMENTWISE_LOSS_GRADIENTS, ELEMENTWISE_LOSSES
from meshwright.torch_internals import OpOverload, schema

aten = torch.ops.aten

NO_REDUCTION, MEAN = 0, 1


def _with_bias(
    multiply: Callable[..., Tensor], bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    result = multiply(a, b) if alpha == 1 else multiply(a, b) * alpha
    return result if beta == 0 else torch.add(result, bias, alpha=beta)


def _count(x: Tensor, dims: Any) -> Any:
    return math.prod(x.shape[dim] for dim in dims or range(x.ndim)) if x.ndim else 1


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or x.dtype
    return (aten.sum.dim_IntList(x, dim, keepdim, dtype=_wide(dtype)) / _count(x, dim)).to(dtype)


def _variance_and_mean(
    x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    wide = x.to(_wide(x.dtype))
    mean = _mean(wide, dim, True)
    deviation = wide - mean
    freedom = torch.sym_max(_count(x, dim) - (1 if correction is None else correction), 0)
    variance = aten.sum.dim_IntList(deviation * deviation, dim, keepdim) / freedom
    return variance.to(x.dtype), mean.reshape(variance.shape).to(x.dtype)


def _loss(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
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


def _index_put(
    x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Any:
    mask = indices[0]
    if len(indices) > 1 or mask.dtype != torch.bool or values.ndim > x.ndim - mask.ndim or accumulate:
        return NotImplemented
    return torch.where(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), values.to(x.dtype), x)


def _as_strided(x: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    if not x.is_contiguous() or (storage_offset is not None and (storage_offset != 0 or x.alias.parent)):
        raise CaptureError(
            "The model calls as_strided on a view, whose memory a program does not keep. Clone it first."
        )
    return NotImplemented if storage_offset is None else aten.as_strided(x, size, stride)


def _hidden_update(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any
) -> Any:
    if training and mean is not None:
        raise CaptureError(
            "The model calls a batch-norm kernel directly. Call torch.nn.functional.batch_norm instead."
        )
    return NotImplemented


def _conjugate(x: Any) -> Tensor:
    """Stand-ins have no bit that marks a lazy conjugate. A number arrives here unwrapped."""
    if isinstance(x, Tensor):
        return aten._conj_physical(x)
    return torch.scalar_tensor(x.conjugate(), dtype=torch.complex128)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.addmm.default: functools.partial(_with_bias, torch.mm),
    aten.baddbmm.default: functools.partial(_with_bias, torch.bmm),
    aten._conj.default: _conjugate,
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.var_mean.correction: _variance_and_mean,
    aten.var.correction: lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0],
    aten.std.correction: lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0].sqrt(),
    aten.index_add.default: _index_add,
    aten.index_put.default: _index_put,
    aten._index_put_impl.default: _index_put,
    aten.as_strided.default: _as_strided,
    aten.native_batch_norm.default: _hidden_update,
    **{op: functools.partial(_loss, op) for op in ELEMENTWISE_LOSSES + ELEMENTWISE_LOSS_GRADIENTS},
}
