"""Attention as one op on every device: `[batch, heads, length, dim]`, with grouped KV heads."""

from typing import Any

import torch
from torch import Tensor

from meshwright.ir.program import Op
from meshwright.rules import attention_cuda, attention_math
from meshwright.rules.attention_math import additive
from meshwright.rules.registry import rule
from meshwright.rules.rule import Kind, Rule, factors

aten = torch.ops.aten


def _dense_rows(*tensors: Tensor) -> list[Tensor]:
    return [x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format) for x in tensors]


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Any:
    """The result, and each row's log-sum-exp."""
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
) -> Any:
    """The gradients of `q`, `k`, `v` and, if asked, `mask`."""
    if call := attention_cuda.prepare(q, k, v, mask, causal, scale, mask_grad):
        inputs = [q, k, v, mask] if mask is not None and mask_grad else [q, k, v]
        return attention_cuda.backward(call, grad, out, lse, inputs)
    if mask_grad or not q.is_cpu or q.shape[-1] != v.shape[-1]:
        return attention_math.backward(grad, q, k, v, mask, causal, scale, mask_grad)
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *_dense_rows(grad, q, k, v, out), lse, 0.0, causal, attn_mask=additive(mask, q.dtype), scale=scale
    )


@rule(attention, attention_backward)
def _attention(op: Op) -> Rule:
    rows = ["batch", ("kv", "group"), "query"]
    q, out = [*rows, "dim"], [*rows, "value_dim"]
    k, v, mask = ["batch", "kv", "key", "dim"], ["batch", "kv", "key", "value_dim"], [*rows, "key"]
    inputs: dict[str, Any] = {"grad": out, "q": q, "k": k, "v": v, "mask": mask, "out": out, "lse": rows}
    outputs: list[Any] = [out, rows] if op.target is attention else [q, k, v, mask]
    pinned = ["key", "dim", "value_dim", *(["query"] if op["causal"] else [])]
    return factors(op, inputs, outputs, sizes={"kv": op["k"].shape[1]}, pinned=pinned, kind=Kind.ATTENTION)
