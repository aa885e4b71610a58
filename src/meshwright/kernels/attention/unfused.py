"""Attention with its scores written out, for the calls that no fused kernel takes."""

import torch
from torch import Tensor

aten = torch.ops.aten


def additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)


def repeated_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def summed_heads(grad: Tensor, heads: int) -> Tensor:
    return grad if grad.shape[1] == heads else grad.unflatten(1, (heads, -1)).sum(2)


def _widened(heads: int, *tensors: Tensor) -> list[Tensor]:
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
    """The result and each row's log-sum-exp. Both are zero for a row that sees no key."""
    queries, keys, values = _widened(q.shape[1], q, k, v)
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
    grad, queries, keys, values = _widened(q.shape[1], grad, q, k, v)
    weights = aten._safe_softmax(_scores(queries, keys, mask, causal, scale), -1)
    for_values = _dropped(weights, survivors, dropout).mT @ grad
    for_scores = _dropped(grad @ values.mT, survivors, dropout).mul_(weights)
    for_scores.addcmul_(weights, for_scores.sum(-1, keepdim=True), value=-1)
    grads = (for_scores @ keys).mul_(scale), (for_scores.mT @ queries).mul_(scale), for_values
    results = [summed_heads(wide, x.shape[1]).to(x.dtype) for wide, x in zip(grads, (q, k, v))]
    if mask is not None and mask_grad:
        results.append(for_scores.sum_to_size(mask.shape).to(mask.dtype))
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
    grad, queries, keys, values = _widened(q.shape[1], grad, q, k, v)
    weights = _scores(queries, keys, mask, causal, scale).sub_(lse.unsqueeze(-1)).exp_()
    for_scores = (grad @ values.mT).sub_((grad * out).sum(-1, keepdim=True)).mul_(weights).mul_(scale)
    grads = for_scores @ keys, for_scores.mT @ queries, weights.mT @ grad
    return tuple(summed_heads(wide, x.shape[1]) for wide, x in zip(grads, (q, k, v)))
