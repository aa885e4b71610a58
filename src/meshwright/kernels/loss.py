"""Kernels for cross-entropy, alone or fused with the projection before it, and for the CTC loss.

A *row* is one token's logits. `top` is its largest logit, and `total` its sum of `exp(logits - top)`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import pad

from meshwright.kernels.linear import linear_with_bias, matmul


def loss_chunk_rows(features: int, projections: int = 1) -> int:
    """Returns how many rows a chunked loss takes at a time.

    That is enough for an efficient matmul, and few enough that a chunk's logits are about the size of one
    weight.
    """
    return min(max(features // projections, 256), 2048)


class Projection:
    """Computes `linear(x, weight, bias)` and its gradients in chunks, so that the full logits never exist.

    For each chunk of rows, call `logits` and then `backward`. Call `gradients` at the end. `wanted` says
    whether `x` and `weight` need gradients.
    """

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, wanted: Sequence[bool]) -> None:
        self._shape, self._rows, self.classes = x.shape, x.flatten(0, -2), len(weight)
        if x.dtype.itemsize == 2 and self.classes % 8:  # Tensor cores are several times slower if unaligned.
            weight = pad(weight, (0, 0, 0, -self.classes % 64))
            bias = None if bias is None else pad(bias, (0, -self.classes % 64))
        self._weight, self._bias, self._wants_weight_grad = weight, bias, wanted[1]
        self._x_grad = self._rows.new_empty(self._rows.shape) if wanted[0] else None
        self._weight_grad: Tensor | None = None

    def logits(self, chunk: slice) -> Tensor:
        """Returns one chunk's logits. Any columns after the first `classes` are padding."""
        return linear_with_bias(self._rows[chunk], self._weight, self._bias)

    def backward(self, chunk: slice, grad: Tensor) -> None:
        """Accumulates the gradients for one chunk, given that of its logits, with or without the padding."""
        if self._x_grad is not None:
            self.add_x_gradient(chunk, grad)
        if self._wants_weight_grad:
            self.add_weight_gradient(chunk, grad)

    def add_x_gradient(self, chunk: slice, grad: Tensor) -> None:
        assert self._x_grad is not None
        if grad.is_cpu:
            self._x_grad[chunk] = matmul(self._padded(grad), self._weight)
        else:  # It saves a launch.
            torch.mm(self._padded(grad), self._weight, out=self._x_grad[chunk])

    def add_weight_gradient(self, chunk: slice, grad: Tensor) -> None:
        if len(grad) == len(self._rows):
            self._weight_grad = self._padded(grad).T @ self._rows
        else:
            self._weight_grad = _add_matmul(self._weight_grad, self._padded(grad).T, self._rows[chunk])

    def _padded(self, grad: Tensor) -> Tensor:
        missing = len(self._weight) - grad.shape[1]
        return pad(grad, (0, missing)) if missing else grad

    def gradients(self) -> tuple[Tensor | None, Tensor | None]:
        """Returns the gradients of `x` and `weight`, or None for one that is not wanted."""
        if self._wants_weight_grad and self._weight_grad is None:
            self._weight_grad = torch.zeros_like(self._weight)
        return (
            None if self._x_grad is None else self._x_grad.view(self._shape),
            None if self._weight_grad is None else self._weight_grad[: self.classes].to(self._weight.dtype),
        )


def _add_matmul(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Returns `total + left @ right` in at least fp32. A 16-bit sum would lose the later chunks' terms."""
    if left.dtype.itemsize > 2:
        return left @ right if total is None else total.addmm_(left, right)
    if not left.is_cuda or torch.version.hip:  # Only cuBLAS multiplies 16-bit operands into an fp32 result.
        return (left @ right).float() if total is None else total.add_(left @ right)
    if total is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def projected_loss(
    x: Tensor, weight: Tensor, target: Tensor, grad: Tensor, bias: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Computes the cross-entropy of `linear(x, weight, bias)` and its gradients, one chunk of rows at a time.

    Returns each row's `top`, `total` and target logit, and then the gradients of `x`, `weight` and `bias`, or
    None for those not `wanted`. `grad` is the gradient of each row's loss. It is known in advance, so the
    logits need not be computed again in backward.
    """
    projection = Projection(x, weight, bias, wanted)
    targets, grads, classes = target.reshape(-1, 1), grad.reshape(-1, 1), len(weight)
    statistics = [grads.new_empty(grads.shape) for _ in range(3)]
    bias_grad = grads.new_zeros(classes) if wanted[2] else None
    step = loss_chunk_rows(x.shape[-1])
    for chunk in (slice(start, start + step) for start in range(0, len(targets), step)):
        logits = projection.logits(chunk)
        if logits.shape[1] > classes:
            logits[:, classes:].fill_(-torch.inf)
        for full, piece in zip(
            statistics, _overwrite_with_gradient(logits, targets[chunk], grads[chunk], classes)
        ):
            full[chunk] = piece
        projection.backward(chunk, logits)
        if bias_grad is not None:
            bias_grad += logits[:, :classes].sum(0, dtype=bias_grad.dtype)
        del logits
    return (
        *(value.view(target.shape) for value in statistics),
        *projection.gradients(),
        None if bias_grad is None else bias_grad.to(x.dtype).view(*[1] * (x.ndim - 1), classes),
    )


def _overwrite_with_gradient(
    logits: Tensor, targets: Tensor, grads: Tensor, classes: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Overwrites the logits with their gradient, and returns each row's `top`, `total` and target logit.

    The gradient is computed in the dtype of `grads`, and rounded only once.
    """
    top, picked = logits.amax(-1, keepdim=True).to(grads.dtype), logits[:, :classes].gather(-1, targets)
    exps = (logits.sub_(top) if logits.dtype == top.dtype else logits - top).exp_()
    total = exps.sum(-1, keepdim=True)
    torch.mul(exps.scatter_add_(-1, targets, -total), grads / total, out=logits)
    return top, total, picked


def sum_exp(logits: Tensor, top: Tensor) -> Tensor:
    """Returns each row's sum of `exp(logits - top)`."""
    return (logits - top).exp_().sum(-1, keepdim=True)


def softmax_loss_backward(
    grad: Tensor, logits: Tensor, top: Tensor, total: Tensor, target: Tensor, start: int
) -> Tensor:
    """Returns `grad * (softmax - one_hot(target))`, for a shard that holds the classes from `start` on."""
    result = (logits - top).exp_().mul_(grad / total)
    local = target - start
    clamped = local.clamp(0, logits.shape[-1] - 1)
    return result.scatter_add_(-1, clamped, torch.where(clamped == local, -grad, 0)).to(logits.dtype)


def at_target(values: Tensor, target: Tensor, start: int, classes: int) -> Tensor:
    """Returns `values * one_hot(target)`, for a shard that holds so many `classes` from `start` on."""
    return torch.where(torch.arange(classes, device=target.device) == target - start, values, 0)


def elementwise_softmax_loss_backward(
    grad: Tensor, logits: Tensor, top: Tensor, total: Tensor, target: Tensor, start: int
) -> Tensor:
    """Computes `softmax_loss_backward` with no scatter, so that Inductor can fuse it into one kernel."""
    softmax_term = (logits - top).exp() * (grad / total)
    return (softmax_term - at_target(grad, target, start, logits.shape[-1])).to(logits.dtype)


def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """Returns each example's CTC loss, and its gradient.

    Both come from one kernel because PyTorch's own op saves a tensor whose shape depends on the data.
    """
    with torch.enable_grad():
        source = log_probs.detach().requires_grad_()
        losses = F.ctc_loss(source, targets, input_lengths, target_lengths, reduction="none", **options)
        return losses.detach(), torch.autograd.grad(losses.sum(), source)[0]
