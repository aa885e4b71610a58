"""The ways to train a model on two ranks: PyTorch's own, and ours."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import meshwright as mw
from benchmarks.workload import Batch

RANKS = 2

# Takes a model and the whole batch. Returns the module to train, and what this rank passes to it.
Mode = Callable[[nn.Module, Batch], tuple[nn.Module, Batch]]

MEGATRON = {"*.q_proj.weight": ("tp", None), "*.up_proj.weight": ("tp", None)}
VOCABULARY = {"*.embed_tokens.weight": ("tp", None), "lm_head.weight": ("tp", None)}
SEQUENCE = {"model.layers.?": (None, "tp", None)}

LAYOUTS: dict[str, dict[str, Any]] = {
    "dp": {"mesh": mw.Mesh(dp=RANKS)},
    "fsdp": {"mesh": mw.Mesh(fsdp=RANKS)},
    "tp": {"mesh": mw.Mesh(tp=RANKS), "hints": MEGATRON},
}

# Options of `mw.parallelize`. A mode is compared with the peer of its mesh's axis.
OURS: dict[str, dict[str, Any]] = {
    "dp-plain": LAYOUTS["dp"] | {"passes": []},
    "dp": LAYOUTS["dp"],
    "dp-zero2": LAYOUTS["dp"] | {"zero": 2},
    "fsdp-plain": LAYOUTS["fsdp"] | {"passes": []},
    "fsdp": LAYOUTS["fsdp"],
    "tp-plain": LAYOUTS["tp"] | {"passes": []},
    "tp": LAYOUTS["tp"],
    "tp-vocabulary": LAYOUTS["tp"] | {"hints": MEGATRON | VOCABULARY},
    "tp-sequence": LAYOUTS["tp"] | {"hints": MEGATRON | VOCABULARY | SEQUENCE},
}


def ours(**options: Any) -> Mode:
    return lambda model, batch: (mw.parallelize(model, batch, **{"search": False} | options), batch)


def own_rows(batch: Batch) -> Batch:
    return {name: rows.chunk(dist.get_world_size())[dist.get_rank()] for name, rows in batch.items()}


def ddp(model: nn.Module, batch: Batch) -> tuple[nn.Module, Batch]:
    # The rotary table is the only buffer, and never changes.
    wrapped = nn.parallel.DistributedDataParallel(
        model, broadcast_buffers=False, gradient_as_bucket_view=True
    )
    return wrapped, own_rows(batch)


def fsdp2(model: nn.Module, batch: Batch, **options: Any) -> tuple[nn.Module, Batch]:
    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model, own_rows(batch)


def dtensor_tp(model: nn.Module, batch: Batch) -> tuple[nn.Module, Batch]:
    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    styles = {name: ColwiseParallel() for name in columns}
    styles |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, styles)
    return model, batch


PEERS: dict[str, Mode] = {"DDP": ddp, "FSDP2": fsdp2, "DTensor-TP": dtensor_tp}
_PEER_OF_AXIS = {"dp": "DDP", "fsdp": "FSDP2", "tp": "DTensor-TP"}


def peer_of(name: str) -> str:
    return _PEER_OF_AXIS[OURS[name]["mesh"].axes[0]]
