"""Attention in plain ops that build the full score matrix, for calls that no fused kernel supports."""

import torch
from torch import Tensor

aten = torch.ops.aten


def additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Converts a boolean mask to a bias of 0 and -inf. Any other mask is returned as it is."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)


def repeated_heads(x: Tensor, heads: int) -> Tensor:
    """Repeats grouped KV heads until there is one for each of the `heads` query heads."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def summed_heads(grad: Tensor, heads: int) -> Tensor:
    """Sums the gradient of repeated KV heads back to `heads` heads: the backward of `repeated_heads`."""
    return grad if grad.shape[1] == heads else grad.unflatten(1, (heads, -1)).sum(2)


def _upcast_and_repeat(heads: int, *tensors: Tensor) -> list[Tensor]:
    """Returns the tensors in at least fp32, each with `heads` heads."""
    return [repeated_heads(x.to(torch.promote_types(x.dtype, torch.float32)), heads) for x in tensors]


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = (q * scale) @ k.mT
    if causal:
        is_later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores.masked_fill_(is_later, -torch.inf)
    return scores if mask is None else scores.add_(additive(mask, scores.dtype))  # type: ignore[arg-type]


def _dropped(x: Tensor, survivors: Tensor | None, dropout: float) -> Tensor:
    return x if survivors is None else (x * survivors).div_(1 - dropout)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    survivors: Tensor | None = None,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns the result and `lse`. Both are zero for a query that sees no key."""
    queries, keys, values = _upcast_and_repeat(q.shape[1], q, k, v)
    scores = _scores(queries, keys, mask, causal, scale)
    lse, weights = scores.logsumexp(-1), aten._safe_softmax(scores, -1)
    del scores
    return (_dropped(weights, survivors, dropout) @ values).to(q.dtype), lse.masked_fill_(lse.isneginf(), 0)


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    mask_grad: bool,
    survivors: Tensor | None = None,
    dropout: float = 0.0,
) -> tuple[Tensor, ...]:
    """Returns the gradients of `q`, `k`, `v` and, if `mask_grad` is set, `mask`."""
    grad, queries, keys, values = _upcast_and_repeat(q.shape[1], grad, q, k, v)
    weights = aten._safe_softmax(_scores(queries, keys, mask, causal, scale), -1)
    v_grad = _dropped(weights, survivors, dropout).mT @ grad
    scores_grad = _dropped(grad @ values.mT, survivors, dropout).mul_(weights)
    scores_grad.addcmul_(weights, scores_grad.sum(-1, keepdim=True), value=-1)
    grads = (scores_grad @ keys).mul_(scale), (scores_grad.mT @ queries).mul_(scale), v_grad
    results = [summed_heads(term, x.shape[1]).to(x.dtype) for term, x in zip(grads, (q, k, v))]
    if mask is not None and mask_grad:
        results.append(scores_grad.sum_to_size(mask.shape).to(mask.dtype))
    return tuple(results)


def backward_in_part(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
) -> tuple[Tensor, ...]:
    """Computes `sdpa.attention_backward_in_part`. The gradients stay in at least fp32."""
    grad, queries, keys, values = _upcast_and_repeat(q.shape[1], grad, q, k, v)
    weights = _scores(queries, keys, mask, causal, scale).sub_(lse.unsqueeze(-1)).exp_()
    scores_grad = (grad @ values.mT).sub_((grad * out).sum(-1, keepdim=True)).mul_(weights).mul_(scale)
    grads = scores_grad @ keys, scores_grad.mT @ queries, weights.mT @ grad
    return tuple(summed_heads(term, x.shape[1]) for term, x in zip(grads, (q, k, v)))
