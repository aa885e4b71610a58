"""Kernels that fusion passes put into rank programs. They come after sharding, so they have no rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright.ir.program import Op
from meshwright.rules.attention import attention, attention_backward


def linear_with_bias(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


def mask_form(mask: Tensor, queries: int, keys: int) -> Tensor:
    """On the host: 0 for a mask that hides nothing, 1 for a causal one, else 2."""
    causal = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
    is_causal = (mask == causal).all() & (queries == keys)
    return torch.where(mask.all(), 0, torch.where(is_causal, 1, 2)).cpu()


def _for_form(form: Tensor, mask: Tensor) -> dict[str, Any]:
    return {"mask": mask if int(form) == 2 else None, "causal": int(form) == 1}


def attention_by_form(form: Tensor, mask: Tensor, causal: bool, **rest: Any) -> Any:
    return attention(**rest, **_for_form(form, mask))


def attention_by_form_backward(form: Tensor, mask: Tensor, causal: bool, **rest: Any) -> Any:
    return attention_backward(**rest, **_for_form(form, mask))


BY_FORM: dict[Any, Any] = {attention: attention_by_form, attention_backward: attention_by_form_backward}


def loss_chunk_rows(features: int) -> int:
    """Enough rows for an efficient product, and so few that their logits are about the size of the weight."""
    return min(max(features, 512), 2048)


def projected_loss(
    x: Tensor, weight: Tensor, target: Tensor, grad: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """The softmax loss of `linear(x, weight)`, some rows at a time, so that the logits never exist together.

    Gives each row's largest logit, sum of exponentials and target logit. Since `grad` is each row's share of
    the loss, it also gives the gradients of `x` and `weight`, as `wanted`, with no second product.
    """
    rows, targets, grads = x.reshape(-1, x.shape[-1]), target.reshape(-1, 1), grad.reshape(-1, 1)
    top, total, picked = (grads.new_empty(grads.shape) for _ in range(3))
    x_grad = rows.new_empty(rows.shape) if wanted[0] else None
    weight_grad = None
    step = loss_chunk_rows(x.shape[-1])
    for part in (slice(start, start + step) for start in range(0, max(len(rows), 1), step)):
        logits = (rows[part] @ weight.T).to(grad.dtype)
        top[part], picked[part] = logits.amax(-1, keepdim=True), logits.gather(-1, targets[part])
        total[part] = logits.sub_(top[part]).exp_().sum(-1, keepdim=True)
        logits = (
            logits.mul_(grads[part] / total[part]).scatter_add_(-1, targets[part], -grads[part]).to(x.dtype)
        )
        if x_grad is not None:
            torch.mm(logits, weight, out=x_grad[part])
        if wanted[1] and weight_grad is None:
            weight_grad = logits.T @ rows[part]
        elif weight_grad is not None:
            weight_grad.addmm_(logits.T, rows[part])
        del logits
    statistics = (value.view(target.shape) for value in (top, total, picked))
    return *statistics, None if x_grad is None else x_grad.view(x.shape), weight_grad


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
