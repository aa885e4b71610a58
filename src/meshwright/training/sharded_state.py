"""`ShardedState`: where a module's parameters live, and how to convert between shards and full tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from meshwright import torch_internals as internals
from meshwright.compiler.options import Options
from meshwright.compiler.step import Step
from meshwright.distributed.job import Job
from meshwright.distributed.rank import Rank
from meshwright.distributed.reshard import Move, Transfer
from meshwright.distributed.slices import shard_of
from meshwright.ir.layout import Layout
from meshwright.ir.program import Reshard
from meshwright.training.loss_scale import LossScale
from meshwright.training.parameters import PpRanks, distribute, storage_of
from meshwright.training.remote import is_absent


@dataclass(frozen=True, eq=False)
class ShardedState:
    """A sharded module as this rank holds it: all that checkpoints, export and clipping need to know.

    It refers to no plan and no compiled step. The mappings' keys are those of `module.named_parameters()`.
    """

    module: nn.Module  # The user's own, with shards in place of its parameters.
    job: Job
    rank: Rank
    layouts: Mapping[str, Layout]  # How each parameter is stored between steps.
    pp_ranks: PpRanks
    # Each parameter's dtype before `precision=` gave it a master copy. Empty where there is no `precision=`.
    loaded_dtypes: Mapping[str, torch.dtype]
    loss_scale: LossScale | None  # Only for `precision="fp16"`.

    @property
    def is_split(self) -> bool:
        """Whether any rank lacks any part of the parameters."""
        return self.rank.mesh.pp_size > 1 or any(layout.cut_axes for layout in self.layouts.values())

    def for_copy(self, module: nn.Module) -> "ShardedState":
        """Returns the state for a deep copy of the module. Its loss scale starts afresh."""
        loss_scale = None if self.loss_scale is None else LossScale(module, self.rank)
        return replace(self, module=module, loss_scale=loss_scale)

    def is_first_replica(self, name: str) -> bool:
        """Whether this is the first of the ranks that hold the same shard of a parameter."""
        split_over = {"pp", *self.layouts[name].axes}
        replica = [index for axis, index in self.rank.coordinates.items() if axis not in split_over]
        return self.rank.pp_rank == self.pp_ranks[name][0] and not any(replica)

    def shard_like(self, parameter: Tensor, tensor: Tensor, layout: Layout) -> Tensor:
        """Returns this rank's shard of a full tensor, with the type, device and dtype of `parameter`.

        A tensor that is already a shard, has another shape or belongs to another stage is returned as it is.
        """
        if internals.local_part(tensor) is not tensor or tensor.shape != parameter.shape:
            return tensor
        if is_absent(parameter) or is_absent(tensor):
            return tensor
        shard = shard_of(tensor.detach(), layout, self.rank.mesh, self.rank.number, {})
        return internals.wrap_like(shard.to(self.rank.device, parameter.dtype).contiguous(), parameter)

    def gather(self, name: str, tensor: Tensor) -> Tensor:
        """Returns a full copy of `tensor`, the parameter `name` or its gradient. Call it on every rank.

        The stages that hold it all-gather it, and the first of them sends it to the other stages.
        """
        rank, layout, holders = self.rank, self.layouts[name], self.pp_ranks[name]
        if rank.pp_rank not in holders:
            full = torch.empty(tensor.shape, dtype=tensor.dtype, device=rank.device)
            return rank.transport.receive(full, rank.peers[holders[0]])()
        local = internals.local_part(tensor).detach()
        if layout.cut_axes:
            axes = tuple(axis for axis in rank.mesh.axes if axis in layout.axes)
            move = Move(Reshard.ALL_GATHER, axes, tuple(tensor.shape), layout, Layout.replicated(tensor.ndim))
            transfer = Transfer(move, rank.mesh, rank.number, rank.device, {})
            full = transfer.start(local, rank.transport, False)()
        else:
            full = local.clone(memory_format=torch.contiguous_format)
        if rank.pp_rank == holders[0]:
            receivers = [peer for pp_rank, peer in enumerate(rank.peers) if pp_rank not in holders]
            for wait in [rank.transport.send(full, peer) for peer in receivers]:
                wait()
        return full


def shard_module(
    module: nn.Module, step: Step, options: Options, job: Job, rank: Rank, shards: dict[str, Tensor]
) -> ShardedState:
    """Replaces the module's parameters by this rank's shards, as `step` stores them, and returns its state.

    `shards` are those that the rank has already loaded. The rest are cut from rank 0's parameters.
    """
    distribute(module, step.setup, step.pp_ranks, job, rank, shards)
    return ShardedState(
        module=module,
        job=job,
        rank=rank,
        layouts=storage_of(step.setup),
        pp_ranks=step.pp_ranks,
        loaded_dtypes=step.fixed_decisions.dtypes if options.precision else {},
        loss_scale=LossScale(module, rank) if options.precision == "fp16" else None,
    )
