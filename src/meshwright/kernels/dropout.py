"""Dropout as one kernel."""

import torch
from torch import Tensor


def dropout(x: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    """Returns the result of dropout, and a boolean mask of the elements that were kept.

    The input is first made contiguous and aligned. On CUDA the random mask depends on its strides and
    alignment, and those may differ when the input is recomputed.
    """
    if x.storage_offset() or not x.is_contiguous():
        x = x.clone(memory_format=torch.contiguous_format)
    return torch.ops.aten.native_dropout(x, rate, True)
