"""CUDA's `histc` also counts integers."""

import torch

from tests.rig.kernels import stand_in


@stand_in(torch.ops.aten.histc.default)
def histc(x, bins=100, low=0, high=0):
    return torch.histc(x.double(), bins, low, high).to(x.dtype)
