"""The CTC loss never takes the kernel of cuDNN or MIOpen, as on a GPU when the targets are there too."""

import torch

from tests.rig.kernels import stand_in

aten = torch.ops.aten


@stand_in(aten._use_miopen_ctc_loss.default, aten._use_miopen_ctc_loss.Tensor, raw=True)
@stand_in(aten._use_cudnn_ctc_loss.default, aten._use_cudnn_ctc_loss.Tensor, raw=True)
def use_cudnn(*args):
    return False
