"""Kernels that fusion passes put into rank programs. They come after sharding, so they have no rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from meshwright.ir.program import Op
from meshwright.rules.attention import attention, attention_backward
from meshwright.rules.attention_dropout import drawing_attention, drawing_attention_backward


def linear_with_bias(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


def mask_form(mask: Tensor, queries: int, keys: int) -> Tensor:
    """On the host: 0 for a mask that hides nothing, 1 for a causal one, else 2."""
    causal = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
    is_causal = (mask == causal).all() & (queries == keys)
    return torch.where(mask.all(), 0, torch.where(is_causal, 1, 2)).cpu()


def _by_form(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def call(form: Tensor, mask: Tensor, causal: bool, **rest: Any) -> Any:
        return kernel(**rest, mask=mask if int(form) == 2 else None, causal=int(form) == 1)

    call.__name__ = kernel.__name__.replace("attention", "attention_by_form")
    return call


BY_FORM: dict[Any, Any] = {
    kernel: _by_form(kernel)
    for kernel in (attention, attention_backward, drawing_attention, drawing_attention_backward)
}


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


@dataclass(frozen=True, eq=False)
class Region:
    """A run of ops that has become one callable, which is priced as those ops."""

    function: Callable[..., Sequence[Tensor]]
    ops: tuple[Op, ...]
    is_compiled: bool  # Then only products cost what they did; all else is one pass over memory.

    __name__ = "region"

    def __call__(self, operands: Sequence[Any]) -> list[Tensor]:
        seen = {x.untyped_storage().data_ptr() for x in operands if isinstance(x, Tensor)}
        results = []
        for result in self.function(*operands):  # The program takes each result for new memory.
            results.append(result.clone() if result.untyped_storage().data_ptr() in seen else result)
            seen.add(results[-1].untyped_storage().data_ptr())
        return results
