"""The smallest split model, and plain copies of sharded tensors."""

import torch
from torch import nn

import meshwright as mw

FSDP, TP, PP, DP = {"fsdp": 2}, {"tp": 2}, {"pp": 2}, {"dp": 2}
X = torch.tensor([[1.0], [2.0]])


def three_four(mesh=FSDP):
    """A linear layer whose weight is [[3], [4]], and whose gradient is [[3], [3]]."""
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[3.0], [4.0]])
    hints = {"weight": ("tp", None)} if "tp" in mesh else None
    model = mw.parallelize(model, (X,), mesh=mw.Mesh(**mesh), search=False, hints=hints)
    model(X).sum().backward()
    return model, model.weight


def values(tensor):
    return tensor.flatten().tolist()


def is_first():
    return torch.distributed.get_rank() == 0
