"""Scaled dot-product attention as one op on every device. It picks a CUDA, CPU or unfused kernel."""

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
    """Returns the result of attention, and `lse`.

    The mask may instead be given as a `recipe` over `parts`. `first_query` is then the position of this
    shard's first query in the full sequence.
    """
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
    """Returns the gradients of `q`, `k`, `v` and, if `mask_grad` is set, `mask`."""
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
    """Returns one tile's contribution to the gradients of `q`, `k` and `v`.

    `k` and `v` hold only some of the keys, while `out` and `lse` are those of attention over all of them.
    """
    if call := attention_cuda.prepare(q, k, v, mask, causal, scale):
        return attention_cuda.backward(call, grad, out, lse, [q, k, v])
    if attention_cpu.takes(q, v):
        return attention_cpu.backward(grad, q, k, v, mask, out, lse, causal, scale)
    return attention_math.backward_in_part(grad, q, k, v, mask, out, lse, causal, scale)
