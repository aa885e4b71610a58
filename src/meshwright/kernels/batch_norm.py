"""Batch norm: as one kernel each way, and in the steps between which a split batch is summed.

Weights and statistics are in fp32 or wider, whatever the input's dtype. `invstd` is `rsqrt(variance + eps)`.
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


def _dense(*vectors: Tensor | None) -> list[Tensor | None]:
    return [None if vector is None else vector.contiguous() for vector in vectors]


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    """The result, the mean and `invstd`."""
    if not is_traced(x):  # A compiler would round the native op's statistics to a CPU input's dtype.
        return aten.native_batch_norm(x, *_dense(weight, bias), None, None, True, 0.0, eps)
    variance, mean = torch.var_mean(x.to(weight.dtype), _batch_dims(x), correction=0)
    invstd = (variance + eps).rsqrt()
    return batch_normalize(x, mean, invstd, weight, bias), mean, invstd


def batch_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, input_grad: bool = True
) -> tuple[Tensor, ...]:
    """The gradients of the input, the weight and the bias."""
    wanted, eps = [input_grad, True, True], 0.0  # Training reads `invstd`, and not `eps`.
    return aten.native_batch_norm_backward(
        grad, x, *_dense(weight, None, None, mean, invstd), True, eps, wanted
    )


def batch_norm_sums(x: Tensor, eps: float) -> Tensor:
    """Each channel's sums of `x` and of `x**2 + eps`, which ranks can add up in one all-reduce.

    They come from the shard's own mean and variance, in float64, so that a large mean costs no digits.
    """
    if runs_on_cuda(x):
        moments = torch.stack(aten.batch_norm_stats(x, eps)).double()
        moments[1].pow_(-2).addcmul_(moments[0], moments[0])
    else:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        if is_traced(x):
            variance, mean = torch.var_mean(wide, _batch_dims(x), correction=0)
        else:
            mean, variance = aten.batch_norm_update_stats(wide, None, None, 0.0)
        moments = torch.stack([mean.double(), variance.double() + eps + mean.double().square()])
    return moments * (x.numel() // x.shape[1])


def batch_norm_statistics(sums: Tensor, count: int, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The mean and `invstd`, from the whole batch's sums."""
    mean, square = sums / count
    invstd = torch.addcmul(square, mean, mean, value=-1).clamp(min=eps).rsqrt()
    return mean.to(dtype, copy=True), invstd.to(dtype)


def batch_normalize(x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if runs_on_cuda(x):
        return aten.batch_norm_elemt(x, *_dense(weight, bias, mean, invstd), 0.0)
    if not is_traced(x):
        return aten.native_batch_norm(x, *_dense(weight, bias, mean, invstd.pow(-2)), False, 0.0, 0.0)[0]
    result = (x - _per_channel(mean, x)) * _per_channel(invstd * weight, x)
    return (result if bias is None else result + _per_channel(bias, x)).to(x.dtype)


def batch_norm_weight_backward(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the weight and the bias. They are also the sums that the input's gradient needs."""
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
    if runs_on_cuda(x):
        # The kernel's own count has only 32 bits, so it gets means and a count of one.
        means = bias_grad / count, weight_grad / invstd / count
        one = x.new_ones(1, dtype=torch.int32)
        return aten.batch_norm_backward_elemt(grad, x, *_dense(mean, invstd, weight, *means), one)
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
    """The new running mean and variance."""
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
    """`running_statistics` of many layers in a few kernels: all the means, and then all the variances."""
    if is_traced(mean[0]):
        pairs = [*map(running_statistics, running_mean, running_var, mean, invstd, count, momentum, eps)]
        return [pair[position] for position in (0, 1) for pair in pairs]
    unbiased = aten._foreach_pow.Scalar(invstd, -2)
    aten._foreach_sub_.ScalarList(unbiased, eps)
    aten._foreach_clamp_min_.Scalar(unbiased, 0)
    aten._foreach_mul_.ScalarList(unbiased, [n / (n - 1) for n in count])
    return aten._foreach_lerp.ScalarList([*running_mean, *running_var], [*mean, *unbiased], [*momentum] * 2)


def incremented(counters: Sequence[Tensor]) -> list[Tensor]:
    """Many layers' counts of batches, each one higher."""
    return (
        [counter + 1 for counter in counters]
        if is_traced(counters[0])
        else aten._foreach_add.Scalar(counters, 1)
    )
