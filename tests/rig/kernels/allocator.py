"""The rig never reuses memory early, so there is nothing to tell its allocator."""

import torch

from tests.rig.kernels import stand_in


@stand_in(torch.ops.aten.record_stream.default, raw=True)
def record_stream(x, stream):
    return None
