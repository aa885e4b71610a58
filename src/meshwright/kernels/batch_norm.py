"""Batch norm, in two forms: one kernel for each direction, and separate steps.

The steps are for a sharded batch, whose sums must be all-reduced between them. Weights and statistics are in
at least fp32, whatever the input's dtype. `invstd` is `rsqrt(variance + eps)`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from meshwright.torch_internals import is_traced, runs_on_cuda

aten = torch.ops.aten


def _batch_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.ndim - 2))


def _contiguous(*vectors: Tensor | None) -> list[Tensor | None]:
    return [None if vector is None else vector.contiguous() for vector in vectors]


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    """Returns batch norm in training mode, with the mean and `invstd` that it used."""
    if not is_traced(x):  # A compiler would round the native op's statistics to a CPU input's dtype.
        return aten.native_batch_norm(x, *_contiguous(weight, bias), None, None, True, 0.0, eps)
    variance, mean = torch.var_mean(x.to(weight.dtype), _batch_dims(x), correction=0)
    invstd = (variance + eps).rsqrt()
    return batch_normalize(x, mean, invstd, weight, bias), mean, invstd


def batch_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, input_grad: bool = True
) -> tuple[Tensor, ...]:
    """Returns the gradients of the input (None unless `input_grad`), the weight and the bias."""
    wanted = [input_grad, True, True]
    eps = 0.0  # In training mode the kernel reads `invstd`, and ignores `eps`.
    return aten.native_batch_norm_backward(
        grad, x, *_contiguous(weight, None, None, mean, invstd), True, eps, wanted
    )


def batch_norm_sums(x: Tensor, eps: float) -> Tensor:
    """Returns `[2, channels]`: the sums of `x` and of `x**2 + eps`, which one all-reduce can add up.

    They are computed in float64 from the shard's own mean and variance, so that a large mean loses no
    precision.
    """
    if runs_on_cuda(x):
        moments = torch.stack(aten.batch_norm_stats(x, eps)).double()
        moments[1].pow_(-2).addcmul_(moments[0], moments[0])
    else:
        upcast = x.to(torch.promote_types(x.dtype, torch.float32))
        if is_traced(x):
            variance, mean = torch.var_mean(upcast, _batch_dims(x), correction=0)
        else:
            mean, variance = aten.batch_norm_update_stats(upcast, None, None, 0.0)
        moments = torch.stack([mean.double(), variance.double() + eps + mean.double().square()])
    return moments * (x.numel() // x.shape[1])


def batch_norm_statistics(sums: Tensor, count: int, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the mean and `invstd`, from the full batch's `batch_norm_sums` over `count` elements."""
    mean, square = sums / count
    invstd = torch.addcmul(square, mean, mean, value=-1).clamp(min=eps).rsqrt()
    return mean.to(dtype, copy=True), invstd.to(dtype)


def batch_normalize(x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `(x - mean) * invstd * weight + bias`, in the dtype of `x`."""
    if runs_on_cuda(x):
        return aten.batch_norm_elemt(x, *_contiguous(weight, bias, mean, invstd), 0.0)
    if not is_traced(x):
        return aten.native_batch_norm(x, *_contiguous(weight, bias, mean, invstd.pow(-2)), False, 0.0, 0.0)[0]
    result = (x - _per_channel(mean, x)) * _per_channel(invstd * weight, x)
    return (result if bias is None else result + _per_channel(bias, x)).to(x.dtype)


def batch_norm_weight_backward(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor
) -> tuple[Tensor, ...]:
    """Returns the gradients of the weight and the bias. `batch_norm_input_backward` needs both sums too."""
    return batch_norm_backward(grad, x, mean, invstd, weight, input_grad=False)[1:]


def batch_norm_input_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor,
    weight_grad: Tensor,
    bias_grad: Tensor,
    count: int,
) -> Tensor:
    """Returns the input's gradient, given the full batch's weight and bias gradients.

    `count` is the number of elements of each channel in the full batch.
    """
    if runs_on_cuda(x):
        # The kernel's own count has only 32 bits, so it gets means and a count of one.
        means = bias_grad / count, weight_grad / invstd / count
        one = x.new_ones(1, dtype=torch.int32)
        return aten.batch_norm_backward_elemt(grad, x, *_contiguous(mean, invstd, weight, *means), one)
    scale = invstd * weight
    share = scale / -count
    through_statistics = batch_normalize(
        x.to(mean.dtype), mean, invstd, share * weight_grad, share * bias_grad
    )
    return through_statistics.addcmul_(grad, _per_channel(scale, x)).to(x.dtype)


def running_statistics(
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    invstd: Tensor,
    count: int,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Returns the running mean and variance, updated with one batch's statistics."""
    unbiased = (invstd.pow(-2) - eps).clamp(min=0) * count / (count - 1)
    return running_mean.lerp(mean, momentum), running_var.lerp(unbiased, momentum)


def all_running_statistics(
    running_mean: Sequence[Tensor],
    running_var: Sequence[Tensor],
    mean: Sequence[Tensor],
    invstd: Sequence[Tensor],
    count: Sequence[int],
    momentum: Sequence[float],
    eps: Sequence[float],
) -> list[Tensor]:
    """Computes `running_statistics` for many layers in a few `_foreach` kernels.

    Returns all the new means, followed by all the new variances.
    """
    if is_traced(mean[0]):
        pairs = [*map(running_statistics, running_mean, running_var, mean, invstd, count, momentum, eps)]
        return [new_mean for new_mean, _ in pairs] + [new_var for _, new_var in pairs]
    unbiased = aten._foreach_pow.Scalar(invstd, -2)
    aten._foreach_sub_.ScalarList(unbiased, eps)
    aten._foreach_clamp_min_.Scalar(unbiased, 0)
    aten._foreach_mul_.ScalarList(unbiased, [n / (n - 1) for n in count])
    return aten._foreach_lerp.ScalarList([*running_mean, *running_var], [*mean, *unbiased], [*momentum] * 2)


def incremented(counters: Sequence[Tensor]) -> list[Tensor]:
    """Returns each counter plus one. It updates many layers' `num_batches_tracked` in one kernel."""
    if is_traced(counters[0]):
        return [counter + 1 for counter in counters]
    return aten._foreach_add.Scalar(counters, 1)
