"""Attention with dropout. Its draw is an operand, so both directions agree under any layouts."""

from typing import Any

import torch
from torch import Tensor

from meshwright.kernels.attention import cuda as attention_cuda
from meshwright.kernels.attention import unfused as attention_math


def dropped_attention(**operands: Any) -> tuple[Tensor, Tensor]:
    """Takes `attention`'s operands, the rate of `dropout`, and `survivors`: a boolean for each score."""
    return attention_math.forward(**operands)


def dropped_attention_backward(out: Tensor, lse: Tensor, **operands: Any) -> tuple[Tensor, ...]:
    return attention_math.backward(**operands)


def _draw(q: Tensor, k: Tensor, dropout: float, **_: Any) -> Tensor:
    return q.new_empty(*q.shape[:3], k.shape[2], dtype=torch.bool).bernoulli_(1 - dropout)


def drawing_attention(mask_grad: bool, **operands: Any) -> tuple[Tensor, ...]:
    """Draws inside the kernel. After the log-sum-exp come the kernel's number, its seed and its offset."""
    if call := attention_cuda.prepare(**operands, mask_grad=mask_grad):
        out, lse, *drawn = attention_cuda.forward(call, operands["v"].shape[-1])
        return out, lse, torch.tensor(call.kernel, device="cpu"), *drawn
    return *attention_math.forward(**operands, survivors=_draw(**operands)), *torch.full(
        (3,), -1, device="cpu"
    )


def drawing_attention_backward(
    grad: Tensor, out: Tensor, lse: Tensor, drawn: list[Tensor], **operands: Any
) -> tuple[Tensor, ...]:
    """It must run on forward's shard, and with the generator seeded as forward's was."""
    if call := attention_cuda.prepare(**operands, kernel=int(drawn[0])):
        inputs = [operands[name] for name in ("q", "k", "v", "mask")[: 3 + operands["mask_grad"]]]
        return attention_cuda.backward(call, grad, out, lse, inputs, drawn[1:])
    return attention_math.backward(grad, **operands, survivors=_draw(**operands))
