"""PyTorch's own ways to train on two ranks, tuned as an expert would: each block compiled."""

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from benchmarks.modes import Mode, ddp, dtensor_tp, fsdp2
from benchmarks.workload import Batch


def compiled(mode: Mode) -> Mode:
    def build(model: nn.Module, batch: Batch) -> tuple[nn.Module, Batch]:
        for layer in model.model.layers:
            layer.compile(dynamic=False)
        return mode(model, batch)

    return build


class _Autocast(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **batch: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(**batch)


def _autocast(mode: Mode) -> Mode:
    def build(model: nn.Module, batch: Batch) -> tuple[nn.Module, Batch]:
        model, batch = mode(model, batch)
        return _Autocast(model), batch

    return build


def tuned_peers(precision: str) -> dict[str, Mode]:
    """In bf16, FSDP2 gathers narrow weights and reduces in fp32, and the others run under autocast."""
    torch.compiler.config.recompile_limit = 64  # All the peers and shapes share one `forward`.
    replicated, split, sharded = ddp, dtensor_tp, fsdp2
    if precision == "bf16":
        replicated, split = _autocast(ddp), _autocast(dtensor_tp)
        sharded = functools.partial(fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return {
        "DDP": replicated,
        "DDP compiled": compiled(replicated),
        "FSDP2 compiled": compiled(sharded),
        "DTensor TP": split,
    }
