"""Replaces a model's parameters by shards. Outside the step they are DTensors, for stock optimizers."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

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


class _ReplacedParameter(nn.Parameter):
    """What an original parameter becomes once a new one holds its shard. Any use of it raises.

    An optimizer that was built too early would otherwise train nothing, in silence.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise UsageError(
            "This parameter was replaced by its shard. Build the optimizer after mw.parallelize, "
            "from the parameters of the module that it returns."
        )


def storage_of(setup: Program) -> dict[str, Layout]:
    """Returns the layout in which each parameter is stored between steps, by name."""
    return {port.name: port.value.layout for port in setup.outputs}


def distribute(
    model: nn.Module, setup: Program, pp_ranks: PpRanks, job: Job, rank: Rank, shards: dict[str, Tensor]
) -> None:
    """Replaces each parameter by this rank's shard of rank 0's values, and broadcasts rank 0's buffers.

    `shards` are those that the rank has already loaded, which are used as they are. A parameter of another
    pipeline stage becomes a `RemoteTensor`.
    """
    _check_no_shared_memory(model)
    stored = {port.name: port.value for port in setup.outputs}
    for buffer in model.buffers():
        buffer.data = job.from_first_rank(buffer)
    # Optimizers refuse a mix of kinds, so either all parameters are DTensors or none is.
    device_mesh = _device_mesh(rank) if any(value.layout.cut_axes for value in stored.values()) else None
    replacements, places = {}, tensor_places(model)
    for name, parameter in dict(model.named_parameters()).items():
        full = parameter if name in shards else job.from_first_rank(parameter)
        if rank.pp_rank not in pp_ranks[name]:
            shard: Tensor = absent_parameter(name, parameter, stored[name].dtype, rank.device)
        else:
            shard = shards[name] if name in shards else set_up(setup, name, full, rank)
            if device_mesh is not None:
                shard = _as_dtensor(
                    shard, torch.empty(full.shape, device="meta"), stored[name].layout, device_mesh
                )
        if type(shard) is Tensor and not parameter.is_meta:
            parameter.grad, parameter.data = None, shard
        else:
            replacements[id(parameter)] = _replace_parameter(parameter, shard)
    for (container, key), old in places:
        container[key] = replacements.get(id(old), old)


def _device_mesh(rank: Rank) -> Any:
    """Returns the `DeviceMesh` of this rank's pipeline stage."""
    from torch.distributed.device_mesh import DeviceMesh

    axes, grid = rank.mesh.axes, torch.tensor(rank.mesh.ranks).view(rank.mesh.shape)
    full = DeviceMesh(rank.device.type, grid, mesh_dim_names=axes)
    return full[tuple(axis for axis in axes if axis != "pp")] if "pp" in axes else full


class _MemorySpan(NamedTuple):
    device: str
    start: int
    end: int
    name: str


def _check_no_shared_memory(model: nn.Module) -> None:
    """Raises if two parameters overlap in memory. They train as one on one device, but shards would not."""
    spans = sorted(
        _MemorySpan(str(p.device), p.data_ptr(), p.data_ptr() + p.nbytes, name)
        for name, p in model.named_parameters()
        if p.numel()
        and not p.is_meta
        and p.permute(sorted(range(p.ndim), key=p.stride, reverse=True)).is_contiguous()
    )
    for first, second in itertools.pairwise(spans):
        if first.device == second.device and second.start < first.end:
            raise UsageError(
                f"Parameters {first.name} and {second.name} share memory, and their shards would not. "
                "Tie them by assigning one Parameter to both modules, or give each its own copy."
            )


def _replace_parameter(old: nn.Parameter, contents: Tensor) -> nn.Parameter:
    """Returns a parameter of `contents` with the attributes and hooks of `old`, and makes `old` unusable."""
    new = nn.Parameter(contents, old.requires_grad)
    vars(new).update(vars(old))
    if not is_absent(new):
        hooks, post_accumulate_hooks = internals.gradient_hooks(old)
        for hook in hooks:
            new.register_hook(hook)
        for hook in post_accumulate_hooks:
            new.register_post_accumulate_grad_hook(hook)
    old.grad, old.data = None, old.new_empty(0)
    old.__class__ = _ReplacedParameter
    return new


def _as_dtensor(shard: Tensor, full: Tensor, layout: Layout, device_mesh: Any) -> Tensor:
    """Wraps a shard as a DTensor with the placements of `layout`, and the shape and strides of `full`."""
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
        shard, device_mesh, by_axis, run_check=False, shape=full.shape, stride=full.stride()
    )
