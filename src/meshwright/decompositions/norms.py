"""Batch norm and RMS norm, recorded either as plain arithmetic or as a few steps that have their own kernels.

Either way, each sum that may be sharded is a separate op, so that an all-reduce can follow it. Where none
does, the pass `native_kernels` joins the steps into one kernel again.
"""

import math
from typing import Any

import torch
from torch import Tensor

from meshwright.decompositions.aten import wide_type
from meshwright.decompositions.emitter import defined_by, differentiable_gradients
from meshwright.kernels.batch_norm import (
    batch_norm_input_backward,
    batch_norm_statistics,
    batch_norm_sums,
    batch_norm_weight_backward,
    batch_normalize,
    running_statistics,
)
from meshwright.kernels.rms_norm import (
    rms_norm_input_backward,
    rms_norm_rstd,
    rms_norm_sum,
    rms_norm_sums_backward,
    rms_normalize,
)


def plain_batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    **_: Any,
) -> Tensor:
    """Computes batch norm in ordinary ops, and updates the running statistics in training."""
    x, dims = input.to(wide_type(input.dtype)), [0, *range(2, input.ndim)]
    per_channel = [-1, *[1] * (input.ndim - 2)]
    mean = x.mean(dims) if training else running_mean
    centred = x - mean.view(per_channel)
    variance = (centred * centred).mean(dims) if training else running_var
    if training and running_mean is not None:
        count = math.prod(x.shape[dim] for dim in dims)
        running_mean.copy_(running_mean * (1 - momentum) + mean.detach() * momentum)
        running_var.copy_(running_var * (1 - momentum) + variance.detach() * count / (count - 1) * momentum)
    scale = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
    result = centred * scale.view(per_channel)
    return (result if bias is None else result + bias.view(per_channel)).to(input.dtype)


def plain_rms_norm(input: Tensor, normalized_shape: Any, weight: Any, eps: float | None) -> Tensor:
    """Computes RMS norm in ordinary ops."""
    x = input.to(wide_type(input.dtype))
    mean_square = x.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    result = x * (mean_square + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (result if weight is None else result * weight).to(input.dtype)


class _BatchNorm(torch.autograd.Function):
    """Records the normalisation by given statistics, and a backward that also differentiates through them.

    `count` is the number of elements in each channel. It is None in evaluation, where the statistics are
    constants.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, mean: Tensor, invstd: Tensor, count: Any, eps: float
    ) -> Tensor:
        ctx.count, ctx.eps = count, eps
        ctx.save_for_backward(x, mean, invstd, weight)
        operands = {"x": x, "mean": mean, "invstd": invstd, "weight": weight, "bias": bias}
        return defined_by(batch_normalize, torch.empty_like(x), **operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, mean, invstd, weight = ctx.saved_tensors
        per_channel = [-1, *[1] * (x.ndim - 2)]

        def without_bias(x: Tensor, weight: Tensor) -> Tensor:
            if ctx.count is None:
                return ((x - mean.view(per_channel)) * (invstd * weight).view(per_channel)).to(x.dtype)
            return plain_batch_norm(x, weight, None, None, None, True, 0.0, ctx.eps)

        if torch.is_grad_enabled():
            x_grad, weight_grad = differentiable_gradients(without_bias, (x, weight), (grad,))
            bias_grad = grad.sum([0, *range(2, x.ndim)], dtype=weight.dtype)
        else:
            saved = {"grad": grad, "x": x, "mean": mean, "invstd": invstd, "weight": weight}
            vectors = torch.empty_like(mean), torch.empty_like(mean)
            weight_grad, bias_grad = defined_by(batch_norm_weight_backward, vectors, **saved)
            if ctx.count is None:
                x_grad = (grad * (invstd * weight).view(per_channel)).to(x.dtype)
            else:
                sums = {"weight_grad": weight_grad, "bias_grad": bias_grad, "count": ctx.count}
                x_grad = defined_by(batch_norm_input_backward, torch.empty_like(x), **saved, **sums)
        return x_grad, weight_grad, bias_grad if ctx.needs_input_grad[2] else None, *[None] * 4


def batch_norm_in_steps(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    **_: Any,
) -> Tensor:
    """Records batch norm as the steps in `kernels/batch_norm.py` or, for unusual arguments, as plain ops."""
    running = [x for x in (running_mean, running_var) if x is not None]
    vectors = [x for x in (weight, bias, *running) if x is not None]
    is_usual = input.ndim > 1 and input.is_floating_point() and input.numel() != 0
    if (
        not is_usual
        or any(x.shape != input.shape[1:2] for x in vectors)
        or any(x.requires_grad for x in running)
    ):
        return plain_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)
    dtype, channels = wide_type(input.dtype), input.shape[1]

    def vector() -> Tensor:
        return input.new_empty(channels, dtype=dtype)

    weight = input.new_ones(channels, dtype=dtype) if weight is None else weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    if not training:
        # A copy, since a later call in training may write to the buffer before backward reads it.
        mean, invstd = running_mean.to(dtype, copy=True), (running_var.to(dtype) + eps).rsqrt()
        return _BatchNorm.apply(input, weight, bias, mean, invstd, None, eps)
    count = math.prod((input.shape[0], *input.shape[2:]))
    sums = defined_by(batch_norm_sums, input.new_empty(2, channels, dtype=torch.float64), x=input, eps=eps)
    mean, invstd = defined_by(
        batch_norm_statistics, (vector(), vector()), sums=sums, count=count, eps=eps, dtype=dtype
    )
    result = _BatchNorm.apply(input, weight, bias, mean, invstd, count, eps)
    if running:
        old = {"running_mean": running_mean.to(dtype), "running_var": running_var.to(dtype)}
        batch = {"mean": mean, "invstd": invstd, "count": count, "momentum": momentum, "eps": eps}
        for buffer, new in zip(running, defined_by(running_statistics, (vector(), vector()), **old, **batch)):
            buffer.copy_(new)
    return result


class _RmsNorm(torch.autograd.Function):
    """Records the steps of RMS norm's forward and backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, dims: int, eps: float) -> Tensor:
        ctx.dims, ctx.eps, ctx.count = dims, eps, math.prod(x.shape[-dims:])
        total = x.new_empty(*x.shape[:-dims], *[1] * dims, dtype=wide_type(x.dtype))
        defined_by(rms_norm_sum, total, x=x, dims=dims)
        rstd = defined_by(rms_norm_rstd, torch.empty_like(total), square_sum=total, count=ctx.count, eps=eps)
        ctx.save_for_backward(x, rstd, weight)
        return defined_by(rms_normalize, x.new_empty(x.shape), x=x, rstd=rstd, weight=weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, rstd, weight = ctx.saved_tensors
        if torch.is_grad_enabled():
            grads = differentiable_gradients(
                lambda x, weight: plain_rms_norm(x, x.shape[-ctx.dims :], weight, ctx.eps),
                (x, weight),
                (grad,),
            )
            return *grads, None, None
        saved = {"grad": grad, "x": x, "rstd": rstd, "weight": weight}
        is_trained = ctx.needs_input_grad[1]
        sums: tuple[Tensor, ...] = (torch.empty_like(rstd),)
        if is_trained:
            sums += (weight.new_empty(weight.shape),)
        defined_by(rms_norm_sums_backward, sums, **saved, dims=ctx.dims, weight_grad=is_trained)
        x_grad = defined_by(
            rms_norm_input_backward, x.new_empty(x.shape), **saved, dot=sums[0], count=ctx.count
        )
        return x_grad, sums[1] if is_trained else None, None, None


def rms_norm_in_steps(input: Tensor, normalized_shape: Any, weight: Any, eps: float | None) -> Tensor:
    """Records RMS norm as the steps in `kernels/rms_norm.py` or, for unusual arguments, as plain ops."""
    dims, shape = len(normalized_shape), tuple(normalized_shape)
    fits = input.shape[-dims:] == shape and (weight is None or weight.shape == shape)
    if not dims or not fits or not input.is_floating_point() or input.numel() == 0:
        return plain_rms_norm(input, normalized_shape, weight, eps)
    return _RmsNorm.apply(
        input, weight, dims, torch.finfo(wide_type(input.dtype)).eps if eps is None else eps
    )
