"""Dropout as one kernel."""

import torch
from torch import Tensor


def dropout(x: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    """The result, and which elements survived.

    CUDA's draws depend on the input's strides and alignment, which a recomputed input need not share.
    """
    if x.storage_offset() or not x.is_contiguous():
        x = x.clone(memory_format=torch.contiguous_format)
    return torch.ops.aten.native_dropout(x, rate, True)
