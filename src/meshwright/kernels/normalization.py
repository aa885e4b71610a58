"""Normalisation layers."""

import torch
from torch import Tensor

aten = torch.ops.aten


def layer_norm_backward(mean: Tensor, rstd: Tensor, **rest: object) -> tuple[Tensor, ...]:
    return aten.native_layer_norm_backward(mean=mean.contiguous(), rstd=rstd.contiguous(), **rest)
