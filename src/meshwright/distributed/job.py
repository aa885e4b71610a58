"""This process's place in the job, and keeping the ranks in agreement."""

import atexit
import functools
import os
import secrets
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
from meshwright.distributed.rank import Rank
from meshwright.errors import MeshError
from meshwright.files import bytes_of
from meshwright.ir.mesh import Mesh
from meshwright.torch_internals import default_store

_DIGEST_FROM, _DIGEST_WORDS = 1 << 20, 256


@dataclass(frozen=True)
class Job:
    rank: int
    size: int
    device: torch.device

    @classmethod
    def join(cls, model: nn.Module | None = None) -> "Job":
        """Join the process group, or start it from torchrun's environment. Alone, there is none."""
        gpus, local_rank = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
        if dist.is_initialized():
            on_gpu = "nccl" in str(dist.get_backend()) or (
                model is not None and any(p.is_cuda for p in model.parameters())
            )
        else:
            on_gpu = gpus > 0
        if on_gpu and "LOCAL_RANK" in os.environ:
            torch.cuda.set_device(local_rank % gpus)
        device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        if not dist.is_initialized() and job_size() > 1:
            # NCCL refuses two ranks on one GPU.
            has_own_gpu = gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            faults.start_process_group("nccl" if has_own_gpu else "gloo")
            atexit.register(_leave)
        elif dist.is_torchelastic_launched() and job_size() > 1 and not faults.is_watched():
            faults.watch(dist.PrefixStore(gather_on_hosts(secrets.token_hex(8))[0], default_store()))
        if not on_gpu:
            keep_freed_memory()
        return cls(dist.get_rank() if dist.is_initialized() else 0, job_size(), device)

    def cluster(self) -> Cluster:
        """Rank 0's view, so that all ranks plan alike."""
        return Cluster.from_dict(self.gather_objects(local_cluster(self.size).to_dict())[0])

    def check_mesh(self, mesh: Mesh) -> None:
        if sorted(mesh.ranks) != list(range(self.size)):
            product = " x ".join(map(str, mesh.shape))
            raise MeshError(
                f"{mesh} has {product} = {len(mesh)} ranks, and this job has ranks 0 to {self.size - 1}. "
                f"Give a mesh of {self.size}, or start {len(mesh)} processes with torchrun."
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
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def local_cluster(ranks: int) -> Cluster:
    per_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    return Cluster.local(ranks, per_machine if per_machine and ranks == job_size() else None)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def checksum(text: str, tensors: Iterable[torch.Tensor] = ()) -> int:
    total = zlib.crc32(text.encode())
    for tensor in tensors:
        total = zlib.crc32(str(tensor.shape).encode(), total)
        if tensor.numel() and not tensor.is_meta:
            total = zlib.crc32(bytes_of(_digest(tensor)).data, total)
    return total


def _digest(tensor: torch.Tensor) -> torch.Tensor:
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
    return (
        world if "gloo" in str(dist.get_backend()) else dist.new_group(backend="gloo", timeout=time_limit())
    )


def gather_numbers(rank: Rank, numbers: list[int]) -> list[list[int]]:
    """Each rank's numbers, in order of rank."""
    count = len(rank.mesh)
    if count == 1:
        return [numbers]
    piece = torch.tensor(numbers, device=rank.device)
    return rank.transport.all_gather(piece, [len(numbers)] * count, rank.mesh.axes)().view(count, -1).tolist()
