"""Attention as one op on every device: `[batch, heads, length, dim]`, with grouped KV heads."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from meshwright.kernels.attention import cpu as attention_cpu
from meshwright.kernels.attention import cuda as attention_cuda
from meshwright.kernels.attention import unfused as attention_math
from meshwright.kernels.attention.masks import MaskRecipe, built_mask


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    parts: Sequence[Tensor] = (),
    recipe: MaskRecipe | None = None,
    first_query: int = 0,
) -> Any:
    """The result, and each row's log-sum-exp. A `recipe` over `parts` may stand for the mask."""
    mask = built_mask(parts, recipe, first_query, q.shape[2]) if recipe else mask
    if call := attention_cuda.prepare(q, k, v, mask, causal, scale):
        return attention_cuda.forward(call, v.shape[-1])[:2]
    kernels = attention_cpu if attention_cpu.takes(q, v) else attention_math
    return kernels.forward(q, k, v, mask, causal, scale)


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
    recipe: MaskRecipe | None = None,
    first_query: int = 0,
) -> Any:
    """The gradients of `q`, `k`, `v` and, if asked, `mask`."""
    mask = built_mask(parts, recipe, first_query, q.shape[2]) if recipe else mask
    if call := attention_cuda.prepare(q, k, v, mask, causal, scale, mask_grad):
        inputs = [q, k, v, mask] if mask is not None and mask_grad else [q, k, v]
        return attention_cuda.backward(call, grad, out, lse, inputs)
    if mask_grad or not attention_cpu.takes(q, v):
        return attention_math.backward(grad, q, k, v, mask, causal, scale, mask_grad)
    return attention_cpu.backward(grad, q, k, v, mask, out, lse, causal, scale)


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
    if attention_cpu.takes(q, v):
        return attention_cpu.backward(grad, q, k, v, mask, out, lse, causal, scale)
    return attention_math.backward_in_part(grad, q, k, v, mask, out, lse, causal, scale)
