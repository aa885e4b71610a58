"""Calls PyTorch's fused attention kernel for CPUs.

That kernel scores 512 keys at a time, so a causal mask saves it no work on a short sequence. We therefore
split causal attention into blocks, and leave out those above the diagonal.
"""

import torch
from torch import Tensor

from meshwright.kernels.attention.unfused import additive
from meshwright.torch_internals import cpu_has_arithmetic

aten = torch.ops.aten

_MIN_BLOCK, _MAX_BLOCKS = 64, 8
_MAX_BLOCKED_LENGTH = 2048  # Beyond this length, the kernel's own skipping is as good as ours.
# Below this length backward works on small tiles, whose 16-bit matmuls take longer to start than to run.
_MIN_16_BIT_LENGTH = 768


def takes(q: Tensor, v: Tensor) -> bool:
    """Whether the CPU kernel supports these operands."""
    return q.is_cpu and q.shape[-1] == v.shape[-1]


def _with_contiguous_features(*tensors: Tensor) -> list[Tensor]:
    return [x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format) for x in tensors]


def _blocks(q: Tensor, k: Tensor, causal: bool) -> list[slice]:
    """Returns the blocks to split the sequence into, or none if a single call is as fast."""
    length = q.shape[2]
    if not causal or k.shape[2] != length or not 2 * _MIN_BLOCK <= length <= _MAX_BLOCKED_LENGTH:
        return []
    size = _MIN_BLOCK * -(-length // (_MIN_BLOCK * _MAX_BLOCKS))
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def joined(pieces: list[Tensor]) -> Tensor:
    """Concatenates along the length. As in the kernel's own results, memory is `[batch, length, heads]`."""
    return torch.cat([x.transpose(1, 2) for x in pieces], 1).transpose(1, 2)


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Returns the result and `lse`. Each block of queries is run against the keys up to its own end."""
    kernel = aten._scaled_dot_product_flash_attention_for_cpu.default
    (q, k, v), bias = _with_contiguous_features(q, k, v), additive(mask, q.dtype)
    if not (blocks := _blocks(q, k, causal)):
        return kernel(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
    length, results = q.shape[2], []
    for block in blocks:
        seen = slice(block.stop)
        # The kernel's own causal mask starts at the first key, and this block's diagonal starts later.
        block_bias = q.new_full((block.stop - block.start, block.stop), -torch.inf).triu_(block.start + 1)
        if bias is not None:
            block_bias = block_bias + bias.expand(-1, -1, length, length)[:, :, block, seen]
        results.append(
            kernel(q[:, :, block], k[:, :, seen], v[:, :, seen], attn_mask=block_bias, scale=scale)
        )
    outs, lses = zip(*results)
    return joined(list(outs)), joined(list(lses))


def backward(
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
    """Returns the gradients of `q`, `k` and `v`.

    Each block of keys is run against the queries from its own start on.
    """
    dtype = q.dtype
    is_16_bit = dtype.itemsize == 2
    if is_16_bit and (q.shape[2] < _MIN_16_BIT_LENGTH or not cpu_has_arithmetic(dtype)):
        mask = mask.float() if mask is not None and mask.is_floating_point() else mask
        grads = backward(grad.float(), q.float(), k.float(), v.float(), mask, out.float(), lse, causal, scale)
        return tuple(x.to(dtype) for x in grads)
    kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    (grad, q, k, v, out), bias = _with_contiguous_features(grad, q, k, v, out), additive(mask, dtype)
    if is_16_bit or not (blocks := _blocks(q, k, causal)):
        return kernel(grad, q, k, v, out, lse, 0.0, causal, attn_mask=bias, scale=scale)
    length, k_grads, v_grads = q.shape[2], [], []
    for block in blocks:
        later = (slice(None), slice(None), slice(block.start, None))
        block_bias = None if bias is None else bias.expand(-1, -1, length, length)[later][..., block]
        operands = grad[later], q[later], k[:, :, block], v[:, :, block], out[later], lse[later]
        q_term, k_grad, v_grad = kernel(*operands, 0.0, True, attn_mask=block_bias, scale=scale)
        if block.start == 0:
            q_grad = q_term
        else:
            q_grad[later].add_(q_term)
        k_grads.append(k_grad)
        v_grads.append(v_grad)
    return q_grad, joined(k_grads), joined(v_grads)
