"""Attention as one op on every device: `[batch, heads, length, dim]`, with grouped KV heads."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from meshwright.ir.program import Op
from meshwright.rules.registry import rule
from meshwright.rules.rule import Kind, Rule, factors

aten = torch.ops.aten


def _has_flash_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> bool:
    if q.shape[-1] != v.shape[-1]:
        return False
    if not q.is_cuda:
        return True
    with torch.enable_grad():  # The backward kernel takes fewer head sizes than the forward one.
        grouped = q.shape[1] != k.shape[1]
        params = torch.backends.cuda.SDPAParams(q.detach().requires_grad_(), k, v, mask, 0.0, causal, grouped)
        return q.shape[-1] % 8 == 0 and torch.backends.cuda.can_use_flash_attention(params)


def _dense_rows(*tensors: Tensor) -> list[Tensor]:
    return [x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format) for x in tensors]


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)


def _stock(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    return scaled_dot_product_attention(
        q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Any:
    """The result, and each row's log-sum-exp where the backward kernel needs it."""
    q, k, v = _dense_rows(q, k, v)
    if not _has_flash_kernel(q, k, v, mask, causal):
        statistics = q.new_zeros(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))
        return _stock(q, k, v, mask, causal, scale), statistics
    if q.is_cuda:
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]
    mask = _additive(mask, q.dtype)
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=mask, scale=scale)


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
    grad, q, k, v, out = _dense_rows(grad, q, k, v, out)
    if mask_grad or not _has_flash_kernel(q, k, v, mask, causal):
        # Running forward again lets PyTorch pick the device's kernel for both directions.
        leaves: list[Any] = [x.detach().requires_grad_() for x in (q, k, v)]
        leaves.append(None if mask is None else mask.detach().requires_grad_(mask_grad))
        with torch.enable_grad():
            result = _stock(leaves[0], leaves[1], leaves[2], leaves[3], causal, scale)
            return torch.autograd.grad(result, leaves[: 3 + mask_grad], grad)
    if q.is_cuda:
        unused = torch.zeros(2, dtype=torch.uint64, device=q.device)  # The state of dropout, which is off.
        return aten._scaled_dot_product_flash_attention_backward(
            grad, q, k, v, out, lse.contiguous(), None, None, q.shape[2], k.shape[2], 0.0, causal,
            unused, unused[0], scale=scale,
        )  # fmt: skip
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, q, k, v, out, lse, 0.0, causal, attn_mask=_additive(mask, q.dtype), scale=scale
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
