"""Layer norm's backward on shards. Batch norm and RMS norm have modules of their own."""

import torch
from torch import Tensor

aten = torch.ops.aten


def layer_norm_backward(mean: Tensor, rstd: Tensor, **rest: object) -> tuple[Tensor, ...]:
    """Calls ATen's kernel with contiguous statistics, because it ignores their strides."""
    return aten.native_layer_norm_backward(mean=mean.contiguous(), rstd=rstd.contiguous(), **rest)
