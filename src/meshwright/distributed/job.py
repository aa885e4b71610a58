"""This process's place in the job, and keeping the ranks in agreement."""

import atexit
import functools
import math
import secrets
import socket
import warnings
import weakref
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from meshwright.cluster import Cluster
from meshwright.distributed import faults
from meshwright.distributed.collectives import NativeTransport, PairwiseTransport, time_limit
from meshwright.distributed.heap import keep_freed_memory
from meshwright.distributed.launchers import Launch, current_launch
from meshwright.distributed.placement import Placement, RankReport, place
from meshwright.distributed.rank import Rank
from meshwright.distributed.rendezvous import agree_on_placement, open_store
from meshwright.errors import MeshError
from meshwright.files import bytes_of
from meshwright.ir.mesh import Mesh
from meshwright.torch_internals import default_store

_DIGEST_FROM, _DIGEST_WORDS = 1 << 20, 256
_MEMORY_GRAIN = 256 << 20

_placements: weakref.WeakKeyDictionary[Any, Placement] = weakref.WeakKeyDictionary()  # By default group.
_started_here: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class Job:
    rank: int
    size: int
    device: torch.device

    @classmethod
    def join(cls, model: nn.Module | None = None) -> "Job":
        """Join the process group, or start it from the launcher's environment. Alone, there is none."""
        launch = current_launch()
        if dist.is_initialized():
            placement = _adopt_group(launch, model)
        elif launch.size > 1:
            placement = _start_group(launch)
        else:
            placement = place([_report(launch, on_gpu=not launch.wants_cpu)])
        rank = dist.get_rank() if dist.is_initialized() else 0
        if not placement.gpus:
            keep_freed_memory()
            return cls(rank, job_size(), torch.device("cpu"))
        device = torch.device("cuda", placement.gpus[rank])
        torch.cuda.set_device(device)
        return cls(rank, job_size(), device)

    def cluster(self) -> Cluster:
        """Rank 0's view, so that all ranks plan alike."""
        return Cluster.from_dict(self.gather_objects(local_cluster(self.size).to_dict())[0])

    def with_free_memory(self, cluster: Cluster, model: nn.Module | None) -> Cluster:
        """Its GPUs have only the memory that is free on the fullest one, and what `model` holds there.

        That is rounded down, so that a restarted job is likely to make the same plan.
        """
        if self.device.type == "cpu":
            return cluster
        tensors = [*model.parameters(), *model.buffers()] if model is not None else []
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        free = torch.cuda.mem_get_info(self.device)[0] + cached
        free += sum(tensor.nbytes for tensor in tensors if tensor.device == self.device)
        least = min(self.gather_objects(free))
        return cluster.with_devices(memory=max(least // _MEMORY_GRAIN, 1) * _MEMORY_GRAIN)

    def check_mesh(self, mesh: Mesh) -> None:
        if sorted(mesh.ranks) != list(range(self.size)):
            product = " x ".join(map(str, mesh.shape))
            raise MeshError(
                f"{mesh} has {product} = {len(mesh)} ranks, and this job has ranks 0 to {self.size - 1}. "
                f"Give a mesh of {self.size}, or start {len(mesh)} processes, as with torchrun."
            )

    def on(self, mesh: Mesh) -> Rank:
        # DTensor orders shards by rank, whatever its mesh says.
        ascending = mesh.ascending()
        if ascending is None:
            raise MeshError(
                f"{mesh} cannot run, since PyTorch needs ranks to ascend along each axis. Reorder them."
            )
        mesh = ascending
        transport = PairwiseTransport(mesh, self.rank) if self.device.type == "cpu" else NativeTransport(mesh)
        return Rank(mesh, self.rank, self.device, transport)

    def gather_objects(self, own: Any) -> list[Any]:
        gathered = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(gathered, own)
        return gathered

    def from_first_rank(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach().to(self.device).contiguous()
        if self.size > 1 and tensor.numel():
            dist.broadcast(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8), src=0)
        return tensor


def job_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else current_launch().size


def local_cluster(ranks: int) -> Cluster:
    return Cluster.local(ranks, _ranks_per_machine() if ranks == job_size() else None)


def _ranks_per_machine() -> int | None:
    """Asks no other rank, since one may call `mw.plan` alone."""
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
    count = torch.cuda.device_count() if on_gpu else 0
    # With one visible GPU a rank, every index is 0. Only the UUIDs tell whether ranks share one.
    gpus = tuple(str(torch.cuda.get_device_properties(index).uuid) for index in range(count))
    current = torch.cuda.current_device() if gpus else 0
    bound = dist.group.WORLD and dist.group.WORLD.bound_device_id  # From `init_process_group(device_id=)`.
    return RankReport(
        socket.gethostname(), launch.node, launch.local_rank, gpus, bound.index if bound else current
    )


def _start_group(launch: Launch) -> Placement:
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
    """For a group that the script has started, or an earlier call. Its back end decides the device."""
    known, has_nccl = _placements.get(dist.group.WORLD), _backends().get("cuda") == "nccl"
    on_gpu = has_nccl or (model is not None and any(p.is_cuda for p in model.parameters()))
    if known and (dist.group.WORLD in _started_here or bool(known.gpus) == on_gpu):
        return known
    placement = place(gather_on_hosts(_report(launch, on_gpu)), needs_own_gpus=has_nccl)
    if launch.launcher and job_size() > 1 and not faults.is_watched():
        faults.watch(dist.PrefixStore(gather_on_hosts(secrets.token_hex(8))[0], default_store()))
    _remember(placement)
    return placement


def _remember(placement: Placement) -> None:
    _placements[dist.group.WORLD] = placement
    if not placement.is_regular and dist.get_rank() == 0:
        warnings.warn(
            "The machines do not hold equal numbers of consecutive ranks, so the job is planned as machines "
            f"of {placement.ranks_per_machine}. For a faster plan, start as many ranks on each, in blocks "
            "(srun --distribution=block, mpirun --map-by slot), or pass cluster=.",
            stacklevel=1,
        )


def _backends() -> dict[str, str]:
    """By type of device. `get_backend` says "undefined" of a group that was started with no back end."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config().split(","))
    return {device: backend for device, _, backend in pairs}


def _leave() -> None:
    """Under NCCL, destroying a group waits for the peers, which after a failure wait in a collective."""
    if dist.is_initialized() and not faults.has_failed():
        dist.destroy_process_group()


def checksum(text: str, tensors: Iterable[torch.Tensor] = ()) -> int:
    total = zlib.crc32(text.encode())
    for tensor in tensors:
        total = zlib.crc32(str(tensor.shape).encode(), total)
        if tensor.numel() and not tensor.is_meta:
            total = zlib.crc32(bytes_of(digest(tensor)).data, total)
    return total


def digest(tensor: torch.Tensor) -> torch.Tensor:
    """A large tensor shrinks on its own device, so that a batch of images need not go to the host."""
    if tensor.nbytes < _DIGEST_FROM:
        return tensor
    flat = tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8)
    padded = torch.cat([flat, flat.new_zeros(-len(flat) % (4 * _DIGEST_WORDS))])
    words = padded.view(torch.int32).view(-1, _DIGEST_WORDS)
    # Odd weights, so that any one change shows. Integers wrap around alike on every device.
    weights = torch.arange(1, 2 * _DIGEST_WORDS, 2, dtype=torch.int32, device=tensor.device) ** 3
    return words.mul_(weights).sum(1, dtype=torch.int32)


def gather_on_hosts(own: Any) -> list[Any]:
    """Each rank's object, in order of rank, without waiting for a GPU."""
    gathered = [own] * job_size()
    if len(gathered) > 1:
        dist.all_gather_object(gathered, own, _host_group(dist.group.WORLD))
    return gathered


@functools.cache
def _host_group(world: Any) -> Any:
    return world if "cpu" in _backends() else dist.new_group(backend="gloo", timeout=time_limit())


def gather_numbers(rank: Rank, numbers: list[int]) -> list[list[int]]:
    """Each rank's numbers, in order of rank. They travel between the hosts, so no GPU is waited for."""
    count = len(rank.mesh)
    if count == 1:
        return [numbers]
    piece = torch.tensor(numbers, device="cpu")
    if rank.device.type != "cpu":
        pieces = list(piece.new_empty(count, len(numbers)))
        dist.all_gather(pieces, piece, _host_group(dist.group.WORLD))
        return torch.stack(pieces).tolist()
    return rank.transport.all_gather(piece, [len(numbers)] * count, rank.mesh.axes)().view(count, -1).tolist()
