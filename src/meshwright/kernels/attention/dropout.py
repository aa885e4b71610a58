"""Attention with dropout, in two forms.

`dropped_attention` takes the random dropout mask as an operand, so forward and backward agree under any
layouts. `drawing_attention` generates the mask itself, which lets it use a fused kernel.
"""

from typing import Any

import torch
from torch import Tensor

from meshwright.kernels.attention import cuda as attention_cuda
from meshwright.kernels.attention import unfused as attention_math


def dropped_attention(**operands: Any) -> tuple[Tensor, Tensor]:
    """Runs unfused attention with dropout.

    It takes the operands of `attention`, the rate `dropout`, and `survivors`: whether each score is kept.
    """
    return attention_math.forward(**operands)


def dropped_attention_backward(out: Tensor, lse: Tensor, **operands: Any) -> tuple[Tensor, ...]:
    """Returns the gradients of `dropped_attention`, from scores that it computes again."""
    return attention_math.backward(**operands)


def _random_survivors(q: Tensor, k: Tensor, dropout: float, **_: Any) -> Tensor:
    return q.new_empty(*q.shape[:3], k.shape[2], dtype=torch.bool).bernoulli_(1 - dropout)


def drawing_attention(mask_grad: bool, **operands: Any) -> tuple[Tensor, ...]:
    """Runs attention with dropout that is generated inside the kernel.

    Returns the result, `lse`, the number of the fused kernel, and its RNG seed and offset. The last three are
    -1 if no fused kernel supports the call.
    """
    if call := attention_cuda.prepare(**operands, mask_grad=mask_grad):
        out, lse, *drawn = attention_cuda.forward(call, operands["v"].shape[-1])
        return out, lse, torch.tensor(call.kernel, device="cpu"), *drawn
    out, lse = attention_math.forward(**operands, survivors=_random_survivors(**operands))
    return out, lse, *torch.full((3,), -1, device="cpu")


def drawing_attention_backward(
    grad: Tensor, out: Tensor, lse: Tensor, drawn: list[Tensor], **operands: Any
) -> tuple[Tensor, ...]:
    """Returns the gradients of `drawing_attention`, whose last three results are `drawn`.

    It must run on the same shard as forward, and with the generator seeded as it was for forward.
    """
    if call := attention_cuda.prepare(**operands, kernel=int(drawn[0])):
        inputs = [operands["q"], operands["k"], operands["v"]]
        if operands["mask_grad"]:
            inputs.append(operands["mask"])
        return attention_cuda.backward(call, grad, out, lse, inputs, drawn[1:])
    return attention_math.backward(grad, **operands, survivors=_random_survivors(**operands))
