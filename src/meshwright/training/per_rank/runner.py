"""Chooses how a per-rank call runs, so that all ranks make the same collectives whatever their batches."""

import contextlib
import itertools
import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from meshwright import torch_internals as internals
from meshwright.capture.batch import Batch
from meshwright.distributed.collectives import NativeTransport
from meshwright.distributed.handshakes import differing_ranks
from meshwright.distributed.job import gather_numbers
from meshwright.errors import CaptureError, UsageError
from meshwright.plans.record import PlanRecord
from meshwright.runtime.eager.lost_aliases import warn_of_lost_writes
from meshwright.runtime.eager.tensor import prepare_torch
from meshwright.runtime.eager_executor.averaging import Averaging
from meshwright.runtime.per_rank.replica import Replica
from meshwright.runtime.per_rank.unreduced import UnreducedGradients
from meshwright.training.agreement import call_name
from meshwright.training.eager_runner import EagerRunner
from meshwright.training.fallback import Fallback
from meshwright.training.per_rank.compiled_call import CompiledCall, MemberStep
from meshwright.training.per_rank.eager_call import Arguments, EagerCall
from meshwright.training.per_rank.whole_weights import WholeWeights
from meshwright.training.sharded_state import ShardedState
from meshwright.training.step_cache import StepCache
from meshwright.training.weight_replicas import WeightReplicas

_NOT_CAPTURED = -1  # No checksum is negative.


class PerRankRunner:
    """The forward of a `ParallelModule` whose ranks each pass a batch of their own."""

    def __init__(
        self,
        state: ShardedState,
        plan: PlanRecord,
        step_cache: StepCache,
        eager: EagerRunner,
        replicas: WeightReplicas,
    ) -> None:
        self._state, self._rank, self.step_cache = state, state.rank, step_cache
        self._eager, self._weight_replicas, self._fallback = eager, replicas, Fallback(plan)
        self._replica, self._whole = Replica(state.rank), WholeWeights(state, eager.settings)
        self._unreduced = UnreducedGradients(dict(state.module.named_parameters()), state.rank)
        self._paths = {module: path for path, module in state.module.named_modules()}
        self._is_split, self._reduces = state.is_split, True
        self._uncaptured: set[Hashable] = set()
        eager.direct_call, eager.after_method = self._call_directly, self._whole.free
        self._open_groups()

    def _open_groups(self) -> None:
        """Makes every process group now. All ranks must make one together, and their programs may differ."""
        mesh = self._rank.mesh
        axes = [axis for axis in mesh.axes if mesh.size(axis) > 1]
        if isinstance(transport := self._rank.transport, NativeTransport):
            for count in range(len(axes)):
                for each in itertools.combinations(axes, count + 1):
                    transport.group(each)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._reduces = self._reduces, False
        try:
            yield
        finally:
            self._reduces = before

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs this rank's batch, and those of the other ranks of its replica. Returns its own result."""
        return self._call(self._state.module, (args, kwargs), may_capture=self._fallback.is_captured)

    def _call_directly(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a call of a split model's submodule, or of the model from one of its methods."""
        if self._whole.are_in_place:
            return internals.plain_call(module)(*args, **kwargs)
        if torch.is_grad_enabled() or not self._whole.fit:
            return self._call(module, (args, kwargs), may_capture=False)
        with self._whole.in_place():
            return internals.plain_call(module)(*args, **kwargs)

    def _call(self, module: nn.Module, arguments: Arguments, may_capture: bool) -> Any:
        has_grad, name = torch.is_grad_enabled(), call_name(self._paths[module])
        self._whole.free()
        if self._is_split:
            warn_of_lost_writes()
        if len(self._replica.members) > 1:
            _check_can_be_shared(Batch.of_call(module, *arguments))
        calls = self._replica.share(arguments, name)
        members = self._compiled_steps(calls) if may_capture else None
        own = members[self._replica.own].step if members else None
        seed = int(torch.randint(1 << 62, (), device="cpu")) if own and own.is_random else 0
        writes = any(each.step.writes for each in members) if members else module.training
        # With no weight split and no backward, a rank needs no other, and may evaluate alone.
        if has_grad or self._is_split or len(calls) > 1:
            is_captured, seeds, writes = self._agree(name, members, seed, writes)
        else:
            is_captured, seeds, writes = members is not None, [seed], False
        if members and is_captured:
            result = CompiledCall(
                self._state, self._replica, self._unreduced, members, self._reduces
            ).forward(seeds)
        else:
            prepare_torch()
            averaging = Averaging(self._unreduced, self._reduces or not self._rank.mesh.replica_axes)
            result = EagerCall(self._state, self._replica, self._eager.executor, module, averaging).forward(
                calls
            )
        if writes:
            self._take_first_ranks_buffers(module)
        return result

    def _compiled_steps(self, calls: Sequence[Arguments]) -> list[MemberStep] | None:
        """Returns the step for each batch of the replica, or None if one cannot be captured."""
        model, members = self._state.module, []
        for args, kwargs in calls:
            batch = Batch.of_call(model, args, kwargs)
            if (kind := (batch.signature, torch.is_grad_enabled(), model.training)) in self._uncaptured:
                return None
            try:
                with self._eager.capturing():
                    members.append(MemberStep(batch, *self.step_cache.find(batch, torch.is_grad_enabled())))
            except CaptureError as error:
                if not self._fallback.is_allowed:
                    raise
                self._uncaptured.add(kind)
                self._fallback.warn(str(error))
                return None
        return members

    def _agree(
        self, name: str, members: Sequence[MemberStep] | None, seed: int, writes: bool
    ) -> tuple[bool, list[int], bool]:
        """Returns whether all ranks can run compiled, each batch's seed, and whether buffers change."""
        self._weight_replicas.queue_check()
        traffic = zlib.crc32(repr([each.traffic for each in members]).encode()) if members else _NOT_CAPTURED
        mode = torch.is_grad_enabled() + 2 * self._reduces
        numbers = gather_numbers(self._rank, [mode, traffic, seed, writes], name)
        modes, traffics, seeds, writers = zip(*numbers)
        if others := differing_ranks(modes):
            raise UsageError(f"Of ranks 0 and {others[0]}, only one is under torch.no_grad() or no_sync().")
        is_captured = len(set(traffics)) == 1
        if not is_captured and _NOT_CAPTURED not in traffics:
            reason = "The ranks' batches take paths that use the weights in different orders."
            if not self._fallback.is_allowed:
                raise UsageError(f"{reason} Drop eager=False.")
            self._fallback.warn(reason)
        return is_captured, [seeds[member] for member in self._replica.members], any(writers)

    def _take_first_ranks_buffers(self, module: nn.Module) -> None:
        """Broadcasts rank 0's buffers, such as batch norm's statistics. Those that are not saved stay."""
        buffers = internals.saved_buffers(module)
        if not buffers or len(self._rank.mesh) == 1:
            return
        flat = [x.detach().contiguous().view(-1).view(torch.uint8) for x in buffers]
        first = self._state.job.from_first_rank(torch.cat(flat))
        for buffer, data in zip(buffers, first.split([len(x) for x in flat])):
            buffer.data = data.clone().view(buffer.dtype).view(buffer.shape)


def _check_can_be_shared(batch: Batch) -> None:
    if batch.opaque:
        raise UsageError(
            f"{batch.opaque[0]}, and under per_rank=True the ranks of a replica pass each other their "
            "batches. Pass only tensors and plain values, or use a mesh of only dp and fsdp."
        )
