"""Parameters as shards. Outside the step they are DTensors, so stock optimizers take them."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import torch_internals as internals
from meshwright.capture.guards.attributes import tensor_places
from meshwright.distributed.job import Job
from meshwright.distributed.rank import Rank
from meshwright.errors import UsageError
from meshwright.ir.layout import Layout
from meshwright.ir.program import Program
from meshwright.runtime.setup import set_up
from meshwright.training.remote import absent_parameter, is_absent

PpRanks = Mapping[str, tuple[int, ...]]  # For each parameter, the pp ranks that hold it.


class _Replaced(nn.Parameter):
    """What is left of a parameter once it is sharded. Whatever still holds it must not go on in silence."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise UsageError(
            "This parameter was replaced by its shard. Build the optimizer after mw.parallelize, "
            "from the parameters of the module that it returns."
        )


def storage_of(setup: Program) -> dict[str, Layout]:
    return {port.name: port.value.layout for port in setup.outputs}


def distribute(
    model: nn.Module, setup: Program, pp_ranks: PpRanks, job: Job, rank: Rank, shards: dict[str, Tensor]
) -> None:
    """Give every rank its share of rank 0's weights, in place, but for the `shards` that it already has."""
    _check_memory_is_apart(model)
    stored = {port.name: port.value for port in setup.outputs}
    for buffer in model.buffers():
        buffer.data = job.from_first_rank(buffer)
    # Optimizers refuse a mix of kinds, so either all parameters are DTensors or none is.
    device_mesh = _device_mesh(rank) if any(value.layout.cut_axes for value in stored.values()) else None
    successors, places = {}, tensor_places(model)
    for name, parameter in dict(model.named_parameters()).items():
        whole = parameter if name in shards else job.from_first_rank(parameter)
        if rank.home not in pp_ranks[name]:
            shard: Tensor = absent_parameter(name, parameter, stored[name].dtype, rank.device)
        else:
            shard = shards[name] if name in shards else set_up(setup, name, whole, rank)
            if device_mesh is not None:
                shard = _as_dtensor(
                    shard, torch.empty(whole.shape, device="meta"), stored[name].layout, device_mesh
                )
        if type(shard) is Tensor and not parameter.is_meta:
            parameter.grad, parameter.data = None, shard
        else:
            successors[id(parameter)] = _succeed(parameter, shard)
    for (container, key), old in places:
        container[key] = successors.get(id(old), old)


def _device_mesh(rank: Rank) -> Any:
    """Of the rank's own stage."""
    from torch.distributed.device_mesh import DeviceMesh

    axes, grid = rank.mesh.axes, torch.tensor(rank.mesh.ranks).view(rank.mesh.shape)
    whole = DeviceMesh(rank.device.type, grid, mesh_dim_names=axes)
    return whole[tuple(axis for axis in axes if axis != "pp")] if "pp" in axes else whole


def _check_memory_is_apart(model: nn.Module) -> None:
    """Two parameters over the same memory train as one on one device, and would come apart here."""
    spans = sorted(
        (str(p.device), p.data_ptr(), p.data_ptr() + p.nbytes, name)
        for name, p in model.named_parameters()
        if p.numel()
        and not p.is_meta
        and p.permute(sorted(range(p.ndim), key=p.stride, reverse=True)).is_contiguous()
    )
    for (device, _, end, name), (next_device, start, _, next_name) in itertools.pairwise(spans):
        if device == next_device and start < end:
            raise UsageError(
                f"Parameters {name} and {next_name} share memory, and their shards would not. Tie them by "
                "assigning one Parameter to both modules, or give each its own copy."
            )


def _succeed(old: nn.Parameter, contents: Tensor) -> nn.Parameter:
    new = nn.Parameter(contents, old.requires_grad)
    vars(new).update(vars(old))
    for hooks, register in zip(
        internals.gradient_hooks(old), (new.register_hook, new.register_post_accumulate_grad_hook)
    ):
        for hook in () if is_absent(new) else hooks:
            register(hook)
    old.grad, old.data = None, old.new_empty(0)
    old.__class__ = _Replaced
    return new


def _as_dtensor(shard: Tensor, whole: Tensor, layout: Layout, device_mesh: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    placements = {
        cut.axis: internals.strided_shard(dim, cut.blocks)
        if len(cuts) == 1 and cut.blocks != 1
        else Shard(dim)
        for dim, cuts in enumerate(layout.dims)
        for cut in cuts
    }
    by_axis = [placements.get(axis, Replicate()) for axis in device_mesh.mesh_dim_names]
    return DTensor.from_local(
        shard, device_mesh, by_axis, run_check=False, shape=whole.shape, stride=whole.stride()
    )
