"""Attention that looks at its boolean mask first, since a causal or empty mask has a faster kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshwright.kernels.attention.dropout import drawing_attention, drawing_attention_backward
from meshwright.kernels.attention.sdpa import attention, attention_backward


def mask_form(mask: Tensor, queries: int, keys: int) -> Tensor:
    """On the host: 0 for a mask that hides nothing, 1 for a causal one, else 2."""
    causal = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
    is_causal = (mask == causal).all() & (queries == keys)
    return torch.where(mask.all(), 0, torch.where(is_causal, 1, 2)).cpu()


def _by_form(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def call(form: Tensor, mask: Tensor, causal: bool, **rest: Any) -> Any:
        return kernel(**rest, mask=mask if int(form) == 2 else None, causal=int(form) == 1)

    call.__name__ = kernel.__name__.replace("attention", "attention_by_form")
    return call


BY_FORM: dict[Any, Any] = {
    kernel: _by_form(kernel)
    for kernel in (attention, attention_backward, drawing_attention, drawing_attention_backward)
}
