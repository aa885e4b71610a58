"""Starts or adopts the default process group, and finds out which machine and GPU each rank is on."""

import atexit
import functools
import math
import secrets
import socket
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from meshwright.cluster import Cluster
from meshwright.distributed import faults
from meshwright.distributed.collectives import time_limit
from meshwright.distributed.launchers import Launch, current_launch
from meshwright.distributed.placement import Placement, RankReport, place
from meshwright.distributed.rendezvous import agree_on_placement, open_store
from meshwright.torch_internals import default_store

_placements: weakref.WeakKeyDictionary[Any, Placement] = weakref.WeakKeyDictionary()  # By default group.
_started_here: weakref.WeakSet[Any] = weakref.WeakSet()


def join_process_group(model: nn.Module | None) -> Placement:
    """Adopts the default group, or starts it from the launcher's environment. Returns where the ranks are.

    A job of one process gets no group.
    """
    launch = current_launch()
    if dist.is_initialized():
        return _adopt_group(launch, model)
    if launch.size > 1:
        return _start_group(launch)
    return place([_report(launch, on_gpu=not launch.wants_cpu)])


def host_group() -> Any:
    """Returns a group of all ranks that communicates between CPUs, so that it never waits for a GPU."""
    return _host_group(dist.group.WORLD)


@functools.cache
def _host_group(world: Any) -> Any:
    return world if "cpu" in _backends() else dist.new_group(backend="gloo", timeout=time_limit())


def all_gather_object(own: Any, size: int, group: Any = None) -> list[Any]:
    """Returns each of the `size` ranks' objects, in order of rank. The default `group` is `host_group()`."""
    gathered = [own] * size
    if size > 1:
        dist.all_gather_object(gathered, own, host_group() if group is None else group)
    return gathered


def job_size() -> int:
    """Returns the number of ranks, also before the process group has started."""
    return dist.get_world_size() if dist.is_initialized() else current_launch().size


def local_cluster(ranks: int) -> Cluster:
    """Returns a cluster of `ranks` devices like this machine's, grouped as in the job if it has that many."""
    return Cluster.local(ranks, _ranks_per_machine() if ranks == job_size() else None)


def _ranks_per_machine() -> int | None:
    """Returns how many ranks a machine has, or None if that is not known.

    It asks no other rank, since one rank may call `mw.plan` alone.
    """
    if dist.is_initialized() and (placement := _placements.get(dist.group.WORLD)):
        return placement.ranks_per_machine
    size, gpus = job_size(), torch.cuda.device_count()
    if local_size := current_launch().local_size:
        return math.gcd(local_size, size)
    if not 0 < gpus < size:
        return None
    each = math.gcd(gpus, size)
    warnings.warn(
        f"LOCAL_WORLD_SIZE is not set, so the {size} ranks are planned as machines of {each}, going by the "
        "GPUs that this one sees. Set it, pass cluster=, or let mw.parallelize plan.",
        stacklevel=1,
    )
    return each


def _report(launch: Launch, on_gpu: bool) -> RankReport:
    """Describes this rank's machine and GPUs. Without `on_gpu`, it reports no GPUs."""
    count = torch.cuda.device_count() if on_gpu else 0
    # With one visible GPU a rank, every index is 0. Only the UUIDs tell whether ranks share one.
    gpus = tuple(str(torch.cuda.get_device_properties(index).uuid) for index in range(count))
    current = torch.cuda.current_device() if gpus else 0
    bound = dist.group.WORLD and dist.group.WORLD.bound_device_id  # From `init_process_group(device_id=)`.
    return RankReport(
        socket.gethostname(), launch.node, launch.local_rank, gpus, bound.index if bound else current
    )


def _start_group(launch: Launch) -> Placement:
    """Assigns the GPUs, starts the default process group, and watches for faults."""
    store = open_store(launch)
    placement = agree_on_placement(store, launch, _report(launch, on_gpu=not launch.wants_cpu))
    if placement.gpus:
        torch.cuda.set_device(placement.gpus[launch.rank])
    dist.init_process_group(
        placement.backend, store=store, rank=launch.rank, world_size=launch.size, timeout=time_limit()
    )
    _started_here.add(dist.group.WORLD)
    faults.watch(store)
    atexit.register(_leave)
    if placement.shares_gpus and launch.rank == 0:
        warnings.warn(
            "Some ranks share a GPU, which NCCL refuses, so the job communicates over gloo and is slow. "
            "Start one rank for each GPU, and check CUDA_VISIBLE_DEVICES.",
            stacklevel=1,
        )
    _remember(placement)
    return placement


def _adopt_group(launch: Launch, model: nn.Module | None) -> Placement:
    """Returns the placement for a group that the script, or an earlier call, has started.

    The job runs on GPUs if the group has NCCL, or if the model is on one.
    """
    known, has_nccl = _placements.get(dist.group.WORLD), _backends().get("cuda") == "nccl"
    on_gpu = has_nccl or (model is not None and any(p.is_cuda for p in model.parameters()))
    if known and (dist.group.WORLD in _started_here or bool(known.gpus) == on_gpu):
        return known
    placement = place(all_gather_object(_report(launch, on_gpu), job_size()), needs_own_gpus=has_nccl)
    if launch.launcher and job_size() > 1 and not faults.is_watched():
        prefix = all_gather_object(secrets.token_hex(8), job_size())[0]
        faults.watch(dist.PrefixStore(prefix, default_store()))
    _remember(placement)
    return placement


def _remember(placement: Placement) -> None:
    """Stores the default group's placement, and warns if its machines are unequal."""
    _placements[dist.group.WORLD] = placement
    if not placement.is_regular and dist.get_rank() == 0:
        warnings.warn(
            "The machines do not hold equal numbers of consecutive ranks, so the job is planned as machines "
            f"of {placement.ranks_per_machine}. For a faster plan, start as many ranks on each, in blocks "
            "(srun --distribution=block, mpirun --map-by slot), or pass cluster=.",
            stacklevel=1,
        )


def _backends() -> dict[str, str]:
    """Returns the default group's backend for each type of device.

    `dist.get_backend` would say "undefined" for a group that was started without naming one.
    """
    pairs = (pair.partition(":") for pair in dist.get_backend_config().split(","))
    return {device: backend for device, _, backend in pairs}


def _leave() -> None:
    """Destroys the process group at exit, unless this rank has failed.

    Under NCCL that waits for the peers, which after a failure are stuck in a collective.
    """
    if dist.is_initialized() and not faults.has_failed():
        dist.destroy_process_group()
