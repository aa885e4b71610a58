"""Attention as one op on every device: `[batch, heads, length, dim]`, with grouped KV heads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.kernels.attention import cuda as attention_cuda
from meshwright.kernels.attention import unfused as attention_math
from meshwright.kernels.attention.masks import Recipe, built_mask
from meshwright.kernels.attention.unfused import additive

aten = torch.ops.aten


def _dense_rows(*tensors: Tensor) -> list[Tensor]:
    return [x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format) for x in tensors]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    parts: Sequence[Tensor] = (),
    recipe: Recipe | None = None,
    first_query: int = 0,
) -> Any:
    """The result, and each row's log-sum-exp. A `recipe` over `parts` may stand for the mask."""
    mask = built_mask(parts, recipe, first_query, q.shape[2]) if recipe else mask
    if call := attention_cuda.prepare(q, k, v, mask, causal, scale):
        return attention_cuda.forward(call, v.shape[-1])[:2]
    if not q.is_cpu or q.shape[-1] != v.shape[-1]:
        return attention_math.forward(q, k, v, mask, causal, scale)
    return aten._scaled_dot_product_flash_attention_for_cpu(
        *_dense_rows(q, k, v), 0.0, causal, attn_mask=additive(mask, q.dtype), scale=scale
    )


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
    mask_grad: bool,
    parts: Sequence[Tensor] = (),
    recipe: Recipe | None = None,
    first_query: int = 0,
) -> Any:
    """The gradients of `q`, `k`, `v` and, if asked, `mask`."""
    mask = built_mask(parts, recipe, first_query, q.shape[2]) if recipe else mask
    if call := attention_cuda.prepare(q, k, v, mask, causal, scale, mask_grad):
        inputs = [q, k, v, mask] if mask is not None and mask_grad else [q, k, v]
        return attention_cuda.backward(call, grad, out, lse, inputs)
    if mask_grad or not q.is_cpu or q.shape[-1] != v.shape[-1]:
        return attention_math.backward(grad, q, k, v, mask, causal, scale, mask_grad)
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *_dense_rows(grad, q, k, v, out), lse, 0.0, causal, attn_mask=additive(mask, q.dtype), scale=scale
    )


def attention_backward_in_part(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
) -> Any:
    """The terms of the gradients that come from some of the keys, given `out` and `lse` for all of them."""
    if call := attention_cuda.prepare(q, k, v, mask, causal, scale):
        return attention_cuda.backward(call, grad, out, lse, [q, k, v])
    if q.is_cpu and q.shape[-1] == v.shape[-1]:
        return attention_backward(grad, q, k, v, mask, out, lse, causal, scale, False)
    return attention_math.backward_in_part(grad, q, k, v, mask, out, lse, causal, scale)
