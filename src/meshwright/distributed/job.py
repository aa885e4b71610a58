"""`Job`: this process's rank and device, and how it exchanges objects and errors with the other ranks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from meshwright.cluster import Cluster
from meshwright.distributed.calls import meet
from meshwright.distributed.collectives import NativeTransport, PairwiseTransport, time_limit
from meshwright.distributed.heap import keep_freed_memory
from meshwright.distributed.process_group import (
    all_gather_object,
    job_size,
    join_process_group,
    local_cluster,
)
from meshwright.distributed.rank import Rank
from meshwright.errors import MeshError, MeshwrightError
from meshwright.ir.mesh import Mesh

Result = TypeVar("Result")

_MEMORY_GRANULARITY = 256 << 20


@dataclass(frozen=True)
class Job:
    """This process's place among the ranks that run together. A method that communicates needs all ranks."""

    rank: int
    size: int
    device: torch.device
    group: Any = field(default=None, repr=False)  # A process group, set only by `for_background_thread`.

    @classmethod
    def join(cls, model: nn.Module | None = None) -> "Job":
        """Joins the process group, or starts it from the launcher's environment. One process needs none."""
        placement = join_process_group(model)
        rank = dist.get_rank() if dist.is_initialized() else 0
        if not placement.gpus:
            keep_freed_memory()
            return cls(rank, job_size(), torch.device("cpu"))
        device = torch.device("cuda", placement.gpus[rank])
        torch.cuda.set_device(device)
        return cls(rank, job_size(), device)

    def all_gather_object(self, own: Result) -> list[Result]:
        """Returns every rank's object, in order of rank. They pass between CPUs, so no GPU is waited for."""
        if self.size > 1 and self.group is None:
            meet()
        return all_gather_object(own, self.size, self.group)

    def run_on_all(
        self,
        action: Callable[[], Result],
        failure: str,
        kind: type[MeshwrightError],
        *,
        reraise: bool = False,
    ) -> Result:
        """Calls `action` on every rank, and returns this rank's result. If it raises on any, all raise.

        Otherwise a failure on one rank alone, such as a full disk, would leave the others waiting in their
        next collective. All ranks raise `kind("{failure} (on rank 1): {reason}")`. With `reraise`, a rank
        that failed raises its own exception, and the others raise `kind("Rank 1 {failure}: {reason}")`.
        """
        cause, own_reason = None, None
        try:
            result = action()
        except Exception as error:
            cause = error
            is_ours = isinstance(error, MeshwrightError)
            own_reason = str(error) if is_ours else f"{type(error).__name__}: {error}"
        reasons = self.all_gather_object(own_reason)
        if reraise and cause is not None:
            raise cause
        for rank, reason in enumerate(reasons):
            if reason is None:
                continue
            if reraise:
                raise kind(f"Rank {rank} {failure}: {reason}")
            where = "" if len(set(reasons)) == 1 else f" (on rank {rank})"
            raise kind(f"{failure}{where}: {reason}") from cause
        return result

    def run_on_first(
        self, action: Callable[[], Result], failure: str, kind: type[MeshwrightError]
    ) -> Result | None:
        """As `run_on_all`, but only rank 0 calls `action`. The others wait for it, and get None."""
        return self.run_on_all(lambda: action() if self.rank == 0 else None, failure, kind)

    def for_background_thread(self) -> "Job":
        """Returns the same job on a process group of its own. Call it on every rank, in the main thread.

        A thread's collectives must not mix with those of the steps that run meanwhile.
        """
        return replace(self, group=_background_group(dist.group.WORLD)) if dist.is_initialized() else self

    def cluster(self) -> Cluster:
        """Returns the job's cluster as rank 0 sees it, so that all ranks plan alike."""
        return Cluster.from_dict(self.all_gather_object(local_cluster(self.size).to_dict())[0])

    def with_free_memory(self, cluster: Cluster, model: nn.Module | None) -> Cluster:
        """Returns the cluster with each GPU's memory set to the least that any rank can use.

        That is the GPU's free memory, plus what `model` holds there. It is rounded down, so that a restarted
        job is likely to make the same plan.
        """
        if self.device.type == "cpu":
            return cluster
        tensors = [*model.parameters(), *model.buffers()] if model is not None else []
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        free = torch.cuda.mem_get_info(self.device)[0] + cached
        free += sum(tensor.nbytes for tensor in tensors if tensor.device == self.device)
        least = min(self.all_gather_object(free))
        return cluster.with_devices(memory=max(least // _MEMORY_GRANULARITY, 1) * _MEMORY_GRANULARITY)

    def check_mesh(self, mesh: Mesh) -> None:
        """Raises unless the mesh has exactly this job's ranks."""
        if sorted(mesh.ranks) != list(range(self.size)):
            product = " x ".join(map(str, mesh.shape))
            raise MeshError(
                f"{mesh} has {product} = {len(mesh)} ranks, and this job has ranks 0 to {self.size - 1}. "
                f"Give a mesh of {self.size}, or start {len(mesh)} processes, as with torchrun."
            )

    def on(self, mesh: Mesh) -> Rank:
        """Returns this process as a `Rank` of the mesh, with the transport for its device."""
        # DTensor orders shards by rank, whatever its mesh says.
        ascending = mesh.ascending()
        if ascending is None:
            raise MeshError(
                f"{mesh} cannot run, since PyTorch needs ranks to ascend along each axis. Reorder them."
            )
        mesh = ascending
        transport = PairwiseTransport(mesh, self.rank) if self.device.type == "cpu" else NativeTransport(mesh)
        return Rank(mesh, self.rank, self.device, transport)

    def from_first_rank(self, tensor: torch.Tensor) -> torch.Tensor:
        """Broadcasts rank 0's values of a tensor, and returns them on this rank's device."""
        tensor = tensor.detach().to(self.device).contiguous()
        if self.size > 1 and tensor.numel():
            dist.broadcast(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8), src=0)
        return tensor


def gather_numbers(rank: Rank, numbers: list[int], call: str | None = None) -> list[list[int]]:
    """Returns each rank's few integers, in order of rank. See `calls.meet`."""
    return meet(call, numbers) if len(rank.mesh) > 1 else [numbers]


@functools.cache
def _background_group(world: object) -> Any:
    """Returns the gloo group for background threads. `world` is only the cache's key."""
    return dist.new_group(backend="gloo", timeout=time_limit())
