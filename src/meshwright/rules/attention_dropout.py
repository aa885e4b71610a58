"""Attention with dropout. Its draw is an operand, so both directions agree under any layouts."""

from typing import Any

import torch
from torch import Tensor

from meshwright.ir.program import Op
from meshwright.rules import attention_cuda, attention_math
from meshwright.rules.registry import rule
from meshwright.rules.rule import Kind, Rule, factors


def dropped_attention(**operands: Any) -> tuple[Tensor, Tensor]:
    """Takes `attention`'s operands, the rate of `dropout`, and `survivors`: a boolean for each score."""
    return attention_math.forward(**operands)


def dropped_attention_backward(out: Tensor, lse: Tensor, **operands: Any) -> tuple[Tensor, ...]:
    return attention_math.backward(**operands)


@rule(dropped_attention, dropped_attention_backward)
def _dropped_attention(op: Op) -> Rule:
    rows = ["batch", ("kv", "group"), "query"]
    q, out, scores = [*rows, "dim"], [*rows, "value_dim"], [*rows, "key"]
    k, v = ["batch", "kv", "key", "dim"], ["batch", "kv", "key", "value_dim"]
    inputs: dict[str, Any] = {"grad": out, "q": q, "k": k, "v": v, "out": out, "lse": rows}
    inputs |= {"mask": scores, "survivors": scores}
    outputs: list[Any] = [out, rows] if op.target is dropped_attention else [q, k, v, scores]
    pinned = ["key", "dim", "value_dim", *(["query"] if op["causal"] else [])]
    return factors(op, inputs, outputs, sizes={"kv": op["k"].shape[1]}, pinned=pinned, kind=Kind.ATTENTION)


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
