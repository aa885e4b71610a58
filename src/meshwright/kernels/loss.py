"""Kernels that fusion passes put into rank programs. They come after sharding, so they have no rules."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import pad


def loss_chunk_rows(features: int) -> int:
    """Enough rows for an efficient product, and so few that their logits are about the size of the weight."""
    return min(max(features, 512), 2048)


def projected_loss(
    x: Tensor, weight: Tensor, target: Tensor, grad: Tensor, bias: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """The softmax loss of `linear(x, weight, bias)`, some rows at a time, so that no whole logits exist.

    Gives each row's largest logit, sum of exponentials and target logit. Since `grad` is each row's share of
    the loss, it also gives the gradients of `x`, `weight` and `bias`, as `wanted`, with no second product.
    """
    rows, targets, grads = x.reshape(-1, x.shape[-1]), target.reshape(-1, 1), grad.reshape(-1, 1)
    statistics, classes = [grads.new_empty(grads.shape) for _ in range(3)], len(weight)
    if x.dtype.itemsize == 2 and classes % 8:  # Tensor cores run several times slower on such rows.
        weight = pad(weight, (0, 0, 0, -classes % 64))
        bias = None if bias is None else pad(bias, (0, -classes % 64))
    x_grad = rows.new_empty(rows.shape) if wanted[0] else None
    weight_grad, bias_grad = None, grads.new_zeros(len(weight)) if wanted[2] else None
    step = loss_chunk_rows(x.shape[-1])
    for part in (slice(start, start + step) for start in range(0, max(len(rows), 1), step)):
        logits = torch.nn.functional.linear(rows[part], weight, bias)
        logits[:, classes:] = -torch.inf
        for whole, piece in zip(statistics, _into_gradient(logits, targets[part], grads[part])):
            whole[part] = piece
        if x_grad is not None:
            torch.mm(logits, weight, out=x_grad[part])
        if wanted[1] and weight_grad is None:
            weight_grad = logits.T @ rows[part]
        elif weight_grad is not None:
            weight_grad.addmm_(logits.T, rows[part])
        if bias_grad is not None:
            bias_grad += logits.sum(0)
        del logits
    return (
        *(value.view(target.shape) for value in statistics),
        None if x_grad is None else x_grad.view(x.shape),
        None if weight_grad is None else weight_grad[:classes],
        None if bias_grad is None else bias_grad[:classes].to(x.dtype).view(*[1] * (x.ndim - 1), classes),
    )


def _into_gradient(logits: Tensor, targets: Tensor, grads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Overwrites the logits with their gradient, which is rounded once, and returns the rows' statistics."""
    top, picked = logits.amax(-1, keepdim=True).to(grads.dtype), logits.gather(-1, targets)
    wide = (logits.sub_(top) if logits.dtype == top.dtype else logits - top).exp_()
    total = wide.sum(-1, keepdim=True)
    torch.mul(wide.scatter_add_(-1, targets, -total), grads / total, out=logits)
    return top, total, picked


def sum_exp(logits: Tensor, top: Tensor) -> Tensor:
    return (logits - top).exp_().sum(-1, keepdim=True)


def softmax_loss_backward(
    grad: Tensor, logits: Tensor, top: Tensor, total: Tensor, target: Tensor, start: int
) -> Tensor:
    """`grad * (softmax - one_hot(target))`, for the classes from `start` on."""
    result = (logits - top).exp_().mul_(grad / total)
    local = target - start
    held = local.clamp(0, logits.shape[-1] - 1)
    return result.scatter_add_(-1, held, torch.where(held == local, -grad, 0)).to(logits.dtype)


def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient. PyTorch's own op saves a tensor whose shape depends on the data."""
    with torch.enable_grad():
        source = log_probs.detach().requires_grad_()
        losses = F.ctc_loss(source, targets, input_lengths, target_lengths, reduction="none", **options)
        return losses.detach(), torch.autograd.grad(losses.sum(), source)[0]
