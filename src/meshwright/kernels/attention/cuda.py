"""Calls PyTorch's three fused attention kernels for CUDA, with forward and backward as separate calls.

All three give the same log-sum-exp, so without dropout one kernel's backward may follow another's forward.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from meshwright.kernels.attention.unfused import additive, repeated_heads, summed_heads
from meshwright.torch_internals import attention_backend

aten = torch.ops.aten

CUDNN, FLASH, EFFICIENT = (
    SDPBackend.CUDNN_ATTENTION.value,
    SDPBackend.FLASH_ATTENTION.value,
    SDPBackend.EFFICIENT_ATTENTION.value,
)
_ALIGNMENT = 8  # Of a head's features and a mask's rows, in elements.
_EFFICIENT_ROWS = 32  # The memory-efficient kernel pads its log-sum-exp to a multiple of this.
_CUDNN_TILE = 128


class KernelOperands(NamedTuple):
    """The chosen `kernel`, with the operands padded and aligned as it needs them."""

    kernel: int
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    causal: bool
    scale: float
    dropout: float


def aligned(x: Tensor) -> Tensor:
    """Returns `x` with its last dim zero-padded to a multiple of 8, and copied if its memory is unaligned.

    The kernels load 16 bytes at a time, which a slice of a larger tensor may not allow.
    """
    if missing := -x.shape[-1] % _ALIGNMENT:
        x = pad(x, (0, missing))
    is_aligned = x.stride(-1) == 1 and not any(n % _ALIGNMENT for n in (x.storage_offset(), *x.stride()[:-1]))
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def cut(x: Tensor, size: int) -> Tensor:
    """Returns the first `size` elements of the last dim, which undoes any padding."""
    return x if x.shape[-1] == size else x[..., :size].contiguous()


def _suits_cudnn(q: Tensor, k: Tensor, bias: Tensor | None) -> bool:
    """Whether cuDNN may be used: only with no mask, and with lengths that are multiples of its tile.

    Its backward has given NaN for a last tile that is partly filled, and for a query that sees no key. It
    also takes about a second to plan for each new shape, and lengths that vary are seldom such multiples.
    """
    return bias is None and q.shape[2] % _CUDNN_TILE == 0 and k.shape[2] % _CUDNN_TILE == 0


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    mask_grad: bool = False,
    dropout: float = 0.0,
    kernel: int | None = None,
) -> KernelOperands | None:
    """Picks a fused kernel and prepares its operands. Returns None if no fused CUDA kernel supports the call.

    Unless `kernel` is given, PyTorch picks among those that are safe to use.
    """
    if q.is_cpu:
        return None
    q, k, v = map(aligned, (q, k, v))
    heads, keys, bias = q.shape[1], k.shape[2], additive(mask, q.dtype)
    if bias is not None:
        bias = aligned(bias.to(q.dtype).expand(*bias.shape[:3], keys))[..., :keys]
        bias = bias.expand(q.shape[0], -1, q.shape[2], -1)
    if kernel is None:
        options = bias, causal, dropout, mask_grad, _suits_cudnn(q, k, bias)
        kernel = attention_backend(q, k, v, *options)
        if kernel not in (CUDNN, FLASH, EFFICIENT) and k.shape[1] != heads:
            like_k, like_v = (x[:, :1].expand(-1, heads, -1, -1) for x in (k, v))
            kernel = attention_backend(q, like_k, like_v, *options)
    if kernel == EFFICIENT:
        k, v = repeated_heads(k, heads), repeated_heads(v, heads)
        bias = None if bias is None else bias.expand(-1, heads, -1, -1)
    is_fused = kernel in (CUDNN, FLASH, EFFICIENT)
    return KernelOperands(kernel, q, k, v, bias, causal, scale, dropout) if is_fused else None


def forward(call: KernelOperands, value_dim: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the result, `lse`, and the RNG seed and offset with which backward repeats the dropout."""
    kernel, q, k, v, bias, causal, scale, dropout = call
    if kernel == FLASH:
        returned = aten._scaled_dot_product_flash_attention.default(q, k, v, dropout, causal, scale=scale)
    elif kernel == CUDNN:
        returned = aten._scaled_dot_product_cudnn_attention.default(
            q, k, v, bias, True, dropout, causal, scale=scale
        )
    else:
        returned = aten._scaled_dot_product_efficient_attention.default(
            q, k, v, bias, True, dropout, causal, scale=scale
        )
    seed, offset = returned[2:] if kernel == EFFICIENT else returned[6:8]
    return cut(returned[0], value_dim), cut(returned[1].flatten(2), q.shape[2]), seed, offset


def backward(
    call: KernelOperands, grad: Tensor, out: Tensor, lse: Tensor, inputs: list[Tensor], rng_state: Any = None
) -> tuple[Tensor, ...]:
    """Returns the gradients of `inputs`, which are the unpadded `q`, `k` and `v`, and optionally the mask.

    With dropout, `rng_state` is the seed and offset that `forward` returned.
    """
    kernel, q, k, v, bias, causal, scale, dropout = call
    grad, out, lse = aligned(grad), aligned(out), lse.contiguous()
    seed, offset = rng_state or [q.new_empty(2 if kernel == FLASH else (), dtype=torch.int64)] * 2
    lengths = None, None, q.shape[2], k.shape[2]
    if kernel == FLASH:
        grads = aten._scaled_dot_product_flash_attention_backward.default(
            grad, q, k, v, out, lse, *lengths, dropout, causal, seed.view(torch.uint64), offset, scale=scale
        )
    elif kernel == CUDNN:
        # cuDNN caches its plans by the strides of q, k and v alone, so these two must follow from them.
        grad, out = (_with_dim_order_of(q, x) for x in (grad, out))
        grads = aten._scaled_dot_product_cudnn_attention_backward.default(
            grad, q, k, v, out, lse.unsqueeze(-1), seed, offset, bias, *lengths, dropout, causal, scale=scale
        )
    else:
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
        wanted = [True, True, True, len(inputs) > 3]
        lse = pad(lse, (0, -lse.shape[-1] % _EFFICIENT_ROWS), value=torch.inf)
        grads = aten._scaled_dot_product_efficient_attention_backward.default(
            grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal, scale=scale
        )
    results = [summed_heads(cut(returned, x.shape[-1]), x.shape[1]) for returned, x in zip(grads, inputs[:3])]
    return *results, *(grads[3].sum_to_size(mask.shape).to(mask.dtype) for mask in inputs[3:])


def _with_dim_order_of(q: Tensor, x: Tensor) -> Tensor:
    """Returns `x` with its dims in the same order in memory as those of `q`, and with no gaps."""
    order = [*sorted(range(3), key=q.stride, reverse=True), 3]
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])
