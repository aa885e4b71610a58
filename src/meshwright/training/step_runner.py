"""Runs one call of a parallel model: finds its compiled step, checks that the ranks agree, and runs it."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright import torch_internals as internals
from meshwright.capture.batch import Batch
from meshwright.capture.failures import ModelError
from meshwright.data.lazy_batch import Demand, for_runtime
from meshwright.distributed.handshakes import check_same_batch
from meshwright.distributed.job import gather_numbers
from meshwright.errors import CaptureError, UsageError
from meshwright.ir.layout import Layout, cuts_over
from meshwright.ir.program import Role
from meshwright.ir.sizes import Bindings
from meshwright.passes.mixed_precision import LOSS_SCALE
from meshwright.runtime.eager.lost_aliases import warn_of_lost_writes
from meshwright.runtime.eager.tensor import ShardedTensor, full_values
from meshwright.runtime.executable import ForwardRun
from meshwright.training.agreement import FORWARD, check_same_call, read_on_host
from meshwright.training.backward import BackwardLink
from meshwright.training.eager_runner import EagerRunner
from meshwright.training.fallback import Fallback
from meshwright.training.rerun import Rerun
from meshwright.training.sharded_state import ShardedState
from meshwright.training.step_cache import CachedStep, StepCache
from meshwright.training.weight_replicas import WeightReplicas
from meshwright.trees import map_nested, named_tensors

_UNKNOWN = -1  # No checksum is negative.


class _ModelCall(NamedTuple):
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


class _EagerCall(NamedTuple):
    """A call that has no compiled step."""

    kind: Hashable
    failure: CaptureError | None  # None if an earlier call of this kind has failed to be captured.


class StepRunner:
    """The forward of a `ParallelModule`."""

    def __init__(
        self,
        state: ShardedState,
        step_cache: StepCache,
        eager: EagerRunner,
        replicas: WeightReplicas,
        fallback: Fallback,
    ) -> None:
        self._state, self._rank, self.step_cache = state, state.rank, step_cache
        self._eager, self._replicas, self._fallback = eager, replicas, fallback
        self._has_peers, self._is_split = len(state.rank.mesh) > 1, state.is_split

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a call by its compiled step, or eagerly if it has none, and returns the model's result."""
        model = self._state.module
        if self._is_split:
            warn_of_lost_writes()
        if self._fallback.is_always:
            return self._eager.call(model, args, kwargs)
        if self._is_split:
            args, kwargs = _with_full_tensors((args, kwargs))
        call = self._agree_on_call(args, kwargs)
        if isinstance(call, _ModelCall):
            return self._run_compiled(call)
        try:
            result = self._eager.call(model, args, kwargs)
        except Exception as error:
            if isinstance(call.failure, ModelError):  # The model itself cannot take this batch.
                raise call.failure from error
            raise
        if call.failure is not None:
            self._fallback.add(call.kind, str(call.failure))
        return result

    def _run_compiled(self, call: _ModelCall) -> Any:
        """Runs the call's step, applies its writes to buffers, and returns the model's result."""
        step, inputs = call.step, self._inputs(call.step, call.batch)
        run = self._run(step, {**inputs, **call.on_host}, call.sizes, call.seed)
        outputs, updates = run.outputs, run.updates
        run.outputs, run.updates = {}, {}
        with torch.no_grad():
            internals.copy_each([internals.local_part(inputs[key]) for key in updates], [*updates.values()])
            for key in updates:  # For a sharded buffer, the step has written to a gathered copy.
                if isinstance(step.state.get(key), ShardedTensor) and step.state[key] is not inputs[key]:
                    step.state[key].copy_(inputs[key])
        rerun = Rerun(
            self._eager, self._fallback, self._state.module, step, call.batch, self._kind(call.batch)
        )
        rerun.take_stashes()
        if call.deferred is not None:
            outputs = self._tie_to_deferred(outputs, call, rerun)
        elif step.trained:
            outputs = BackwardLink.of_run(step, run, rerun).tie(outputs, inputs, self._has_peers)
        return step.trace.template.fill(outputs, call.sizes)

    def demand(self, batch_size: int) -> Demand | None:
        """Returns the rows of a batch of this size that each rank is likeliest to need, if that is known."""
        if not self._fallback.is_always:
            return self.step_cache.demand(batch_size)
        rows = Layout((cuts_over(self._eager.settings.batch_axes, 1, batch_size, self._rank.mesh),))
        return Demand(batch_size, None, {self._rank.pp_rank: frozenset([(batch_size, rows)])})

    def _kind(self, batch: Batch) -> Hashable:
        """Returns a call's kind. If one call cannot be captured, no other of its kind is tried."""
        return batch.signature, torch.is_grad_enabled(), self._state.module.training

    def _inputs(self, step: CachedStep, batch: Batch) -> dict[str, Tensor]:
        """Returns the step's input tensors by key: the model's, the batch's and the loss scale."""
        inputs = step.state | {Role.BATCH.key(name): tensor for name, tensor in batch.tensors.items()}
        if self._is_split:  # A buffer or a constant may have been computed from a parameter.
            for key in inputs.keys() - self._state.layouts.keys():
                inputs[key] = full_values(inputs[key], "the model's forward")
        if self._state.loss_scale is not None:
            inputs[Role.CONSTANT.key(LOSS_SCALE)] = self._state.loss_scale.value
        return inputs

    def _run(self, step: CachedStep, inputs: Mapping[str, Tensor], sizes: Bindings, seed: int) -> ForwardRun:
        local = {key: for_runtime(tensor) for key, tensor in inputs.items()}
        return step.executable.forward(self._rank, local, sizes, seed)

    def _tie_to_deferred(
        self, outputs: dict[str, Tensor], call: _ModelCall, rerun: Rerun
    ) -> dict[str, Tensor]:
        """Attaches the outputs of a call in eval mode to autograd.

        An evaluation saves no activations. If a backward comes after all, it runs the training step's forward
        first.
        """
        deferred = call.deferred
        inputs = self._inputs(deferred[0] if isinstance(deferred, tuple) else call.step, call.batch)

        def gradients(cotangents: dict[str, Tensor], keep: bool) -> dict[str, Tensor]:
            if not isinstance(deferred, tuple):
                raise UsageError(f"This call in eval() mode has no backward. {deferred}")
            step, sizes = deferred
            for name in cotangents.keys() - step.returned:
                raise UsageError(
                    f"Backward came through {name!r}, which has a gradient only if it is among the outputs. "
                    f"Pass outputs=[{name.split('.')[0]!r}] to mw.parallelize or mw.plan."
                )
            warnings.warn(
                "Training in eval() mode, as from_pretrained leaves a model, gathers every output and runs "
                "forward twice. Call model.train(), and eval() on any modules that need it.",
                stacklevel=1,
            )
            used = {name: x for name, x in cotangents.items() if name in step.executable.differentiable}
            return step.executable.backward(self._run(step, inputs, sizes, 0), used) if used else {}

        differentiable = frozenset(
            name for name, x in outputs.items() if x.is_floating_point() or x.is_complex()
        )
        trained = frozenset(key for key, x in inputs.items() if x.requires_grad)
        if isinstance(deferred, tuple):
            trained = deferred[0].trained
            differentiable -= deferred[0].returned - deferred[0].executable.differentiable
        return BackwardLink(differentiable, trained, frozenset(inputs), gradients, rerun).tie(
            outputs, inputs, self._has_peers
        )

    def _agree_on_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _ModelCall | _EagerCall:
        """Returns the call with its step and rank 0's seed. Raises unless all ranks make the same call."""
        contents, wanted = _UNKNOWN, {}
        try:
            batch = Batch.of_call(self._state.module, args, kwargs)
            if self._fallback.applies_to(kind := self._kind(batch)):
                return _EagerCall(kind, None)
            try:
                with self._eager.paused():
                    call = self._choose_step(batch)
                inputs = self._inputs(call.step, batch)
                wanted = {Role.HOST.key(key): inputs[key] for key in call.step.read_on_host}
            finally:  # If the choice has failed, a batch that differs is the better reason to give.
                compared = list(batch.tensors.values()) if self._has_peers else []
                contents, on_host = read_on_host(batch.signature, compared, wanted)
        except Exception as error:
            batches, programs, _ = self._exchange(
                contents, _UNKNOWN, 0
            )  # The others are waiting for this rank.
            check_same_batch(batches)
            if isinstance(error, CaptureError) and self._fallback.is_allowed and set(programs) == {_UNKNOWN}:
                return _EagerCall(kind, error)
            raise
        seed = int(torch.randint(1 << 62, (), device="cpu")) if call.step.is_random else 0
        self._replicas.queue_check(call.step.trace.program, inputs)
        batches, programs, seeds = self._exchange(contents, call.fingerprint, seed)
        check_same_call(batches, programs)
        return call._replace(seed=seeds[0], on_host=on_host)

    def _choose_step(self, batch: Batch) -> _ModelCall:
        """Returns the call with the step to run. In eval mode that is an evaluation, if possible.

        An evaluation returns every output, and has no backward of its own.
        """
        has_grad, find = torch.is_grad_enabled(), self.step_cache.find
        if self._state.module.training or not has_grad:
            return _ModelCall(batch, *find(batch, has_grad))
        step, sizes = find(batch, False)
        if not any(x.requires_grad for x in self._inputs(step, batch).values()):
            return _ModelCall(batch, step, sizes)
        # A deferred backward runs forward again, which would see other random numbers or changed buffers.
        if step.is_random or step.writes:
            return _ModelCall(batch, *find(batch, True))
        return _ModelCall(batch, step, sizes, self.step_cache.find_backward(step, batch))

    def _exchange(self, contents: int, program: int, seed: int) -> list[list[int]]:
        """Returns all ranks' checksums of the batch, their checksums of the program, and their seeds."""
        return list(map(list, zip(*gather_numbers(self._rank, [contents, program, seed], FORWARD))))


def _with_full_tensors(arguments: Any) -> Any:
    """Returns a call's arguments with each sharded tensor gathered, such as looked-up embeddings."""
    if not any(isinstance(x, ShardedTensor) for x in named_tensors(arguments).values()):
        return arguments
    return map_nested(lambda _, x: x.full_tensor() if isinstance(x, ShardedTensor) else x, arguments)
