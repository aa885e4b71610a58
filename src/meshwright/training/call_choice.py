"""Chooses how one call of a parallel model runs, and checks that all ranks choose the same."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.capture.batch import Batch
from meshwright.distributed.handshakes import check_same_batch
from meshwright.distributed.job import gather_numbers
from meshwright.errors import CaptureError
from meshwright.ir.program import Role
from meshwright.ir.sizes import Bindings
from meshwright.passes.mixed_precision import LOSS_SCALE
from meshwright.runtime.eager.tensor import full_values
from meshwright.training.agreement import call_name, check_same_call, read_on_host
from meshwright.training.eager_runner import EagerRunner
from meshwright.training.fallback import Fallback, Way
from meshwright.training.sharded_state import ShardedState
from meshwright.training.step_cache import CachedStep, StepCache
from meshwright.training.weight_replicas import WeightReplicas

_UNKNOWN = -1  # No checksum is negative.


class CompiledCall(NamedTuple):
    """A call's batch, and the compiled step that will run it."""

    batch: Batch
    step: CachedStep
    sizes: Bindings
    # For a call in eval mode with gradients enabled: the step that its backward would run, or why none can.
    deferred: tuple[CachedStep, Bindings] | str | None = None
    seed: int = 0  # For the step's random ops.
    on_host: Mapping[str, Tensor] = {}  # By key, the copies that the program reads on the host.

    @property
    def fingerprint(self) -> int:
        """A checksum of the programs that the call may run."""
        if isinstance(self.deferred, tuple):
            return self.step.fingerprint + self.deferred[0].fingerprint
        return self.step.fingerprint


class EagerCall(NamedTuple):
    """A call that has no compiled step."""

    kind: Hashable
    way: Way
    failure: CaptureError | None = None  # Set if its capture has just failed.


class CallChooser:
    """Finds the compiled step of a call, or finds that it has none."""

    def __init__(
        self,
        state: ShardedState,
        step_cache: StepCache,
        eager: EagerRunner,
        replicas: WeightReplicas,
        fallback: Fallback,
        path: str,
    ) -> None:
        self._path = path
        self._state, self._rank, self._step_cache = state, state.rank, step_cache
        self._eager, self._replicas, self._fallback = eager, replicas, fallback
        self._has_peers, self._is_split = len(state.rank.mesh) > 1, state.is_split

    def kind(self, batch: Batch) -> Hashable:
        """Returns a call's kind. If one call cannot be captured, no other of its kind is tried."""
        return batch.signature, torch.is_grad_enabled(), self._state.module.training

    def inputs(self, step: CachedStep, batch: Batch) -> dict[str, Tensor]:
        """Returns the step's input tensors by key: the model's, the batch's and the loss scale."""
        inputs = step.state | {Role.BATCH.key(name): tensor for name, tensor in batch.tensors.items()}
        if self._is_split:  # A buffer or a constant may have been computed from a parameter.
            for key in inputs.keys() - self._state.layouts.keys():
                inputs[key] = full_values(inputs[key], "the model's forward")
        if self._state.loss_scale is not None:
            inputs[Role.CONSTANT.key(LOSS_SCALE)] = self._state.loss_scale.value
        return inputs

    def agree_on_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CompiledCall | EagerCall:
        """Returns the call with its step and rank 0's seed. Raises unless all ranks make the same call."""
        contents, wanted = _UNKNOWN, {}
        try:
            batch = Batch.of_call(self._state.module, args, kwargs, self._path)
            way = self._fallback.way(kind := self.kind(batch))
            if self._eager.executor.state.needs_whole_calls and kind in self._eager.partial.examples:
                way = Way.EAGER
            if way is not Way.CAPTURED:
                return EagerCall(kind, way)
            try:
                with self._eager.capturing():
                    call = self._eager.partial.capturing(kind, lambda: self._choose_step(batch))
                if call.step.calls_modules and call.step.is_random and not self._eager.settings.draws_locally:
                    raise CaptureError(
                        "A compiled step does not draw the very numbers that one device would."
                    )
                if self._path and (call.step.is_random or call.step.writes):
                    # The caller may run it again, as checkpointing does, and that run would be eager.
                    raise CaptureError("A submodule that draws random numbers or writes is not captured.")
                inputs = self.inputs(call.step, batch)
                wanted = {Role.HOST.key(key): inputs[key] for key in call.step.read_on_host}
            finally:  # If the choice has failed, a batch that differs is the better reason to give.
                compared = list(batch.tensors.values()) if self._has_peers else []
                contents, on_host = read_on_host(batch.signature, compared, wanted)
        except Exception as error:
            batches, programs, _ = self._exchange(contents, _UNKNOWN, 0)  # The others wait for this rank.
            check_same_batch(batches)
            if isinstance(error, CaptureError) and self._fallback.is_allowed and set(programs) == {_UNKNOWN}:
                return EagerCall(kind, self._fallback.way_after_failure(kind), error)
            raise
        seed = int(torch.randint(1 << 62, (), device="cpu")) if call.step.is_random else 0
        self._replicas.queue_check(call.step.trace.program, inputs)
        batches, programs, seeds = self._exchange(contents, call.fingerprint, seed)
        check_same_call(batches, programs)
        return call._replace(seed=seeds[0], on_host=on_host)

    def _choose_step(self, batch: Batch) -> CompiledCall:
        """Returns the call with the step to run. In eval mode that is an evaluation, if possible.

        An evaluation returns every output, and has no backward of its own.
        """
        has_grad, find = torch.is_grad_enabled(), self._step_cache.find
        if self._state.module.training or self._path or not has_grad:
            return CompiledCall(batch, *find(batch, has_grad))
        step, sizes = find(batch, False)
        if not any(x.requires_grad for x in self.inputs(step, batch).values()):
            return CompiledCall(batch, step, sizes)
        # A deferred backward runs forward again, which would see other random numbers or changed buffers.
        if step.is_random or step.writes:
            return CompiledCall(batch, *find(batch, True))
        return CompiledCall(batch, step, sizes, self._step_cache.find_backward(step, batch))

    def _exchange(self, contents: int, program: int, seed: int) -> list[list[int]]:
        """Returns all ranks' checksums of the batch, their checksums of the program, and their seeds."""
        return list(
            map(list, zip(*gather_numbers(self._rank, [contents, program, seed], call_name(self._path))))
        )
