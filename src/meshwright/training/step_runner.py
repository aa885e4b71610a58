"""Runs one call of a parallel model: finds its compiled step, checks that the ranks agree, and runs it."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright import torch_internals as internals
from meshwright.capture.batch import Batch
from meshwright.data.lazy_batch import for_runtime, is_unread
from meshwright.distributed.checksums import checksum, digest
from meshwright.distributed.handshakes import check_same_batch, differing_ranks
from meshwright.distributed.host_copies import to_host
from meshwright.distributed.job import gather_numbers
from meshwright.errors import UsageError
from meshwright.ir.program import Role
from meshwright.ir.sizes import Bindings
from meshwright.passes.mixed_precision import LOSS_SCALE
from meshwright.runtime.eager.lost_aliases import warn_of_lost_writes
from meshwright.runtime.eager.tensor import ShardedTensor, full_values
from meshwright.runtime.executable import ForwardRun
from meshwright.training.backward import BackwardLink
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


class StepRunner:
    """The forward of a `ParallelModule`."""

    def __init__(self, state: ShardedState, step_cache: StepCache) -> None:
        self._state, self._rank, self.step_cache = state, state.rank, step_cache
        self._has_peers, self._replicas = len(state.rank.mesh) > 1, WeightReplicas(state)

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the call's step, applies its writes to buffers, and returns the model's result."""
        if self._state.is_split:
            warn_of_lost_writes()
            args, kwargs = _with_full_tensors((args, kwargs))
        call = self._agree_on_call(args, kwargs)
        step, inputs = call.step, self._inputs(call.step, call.batch)
        run = self._run(step, {**inputs, **call.on_host}, call.sizes, call.seed)
        outputs, updates = run.outputs, run.updates
        run.outputs, run.updates = {}, {}
        with torch.no_grad():
            internals.copy_each([internals.local_part(inputs[key]) for key in updates], [*updates.values()])
        if call.deferred is not None:
            outputs = self._tie_to_deferred(outputs, call)
        elif step.trained:
            outputs = BackwardLink.of_run(step, run).tie(outputs, inputs, self._has_peers)
        return step.trace.template.fill(outputs, call.sizes)

    def _inputs(self, step: CachedStep, batch: Batch) -> dict[str, Tensor]:
        """Returns the step's input tensors by key: the model's, the batch's and the loss scale."""
        inputs = step.state | {Role.BATCH.key(name): tensor for name, tensor in batch.tensors.items()}
        if self._state.is_split:  # A buffer or a constant may have been computed from a parameter.
            for key in inputs.keys() - self._state.layouts.keys():
                inputs[key] = full_values(inputs[key], "the model's forward")
        if self._state.loss_scale is not None:
            inputs[Role.CONSTANT.key(LOSS_SCALE)] = self._state.loss_scale.value
        return inputs

    def _run(self, step: CachedStep, inputs: Mapping[str, Tensor], sizes: Bindings, seed: int) -> ForwardRun:
        local = {key: for_runtime(tensor) for key, tensor in inputs.items()}
        return step.executable.forward(self._rank, local, sizes, seed)

    def _tie_to_deferred(self, outputs: dict[str, Tensor], call: _ModelCall) -> dict[str, Tensor]:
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
        return BackwardLink(differentiable, trained, frozenset(inputs), gradients).tie(
            outputs, inputs, self._has_peers
        )

    def _agree_on_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _ModelCall:
        """Returns the call with its step and rank 0's seed. Raises unless all ranks make the same call."""
        contents, wanted = _UNKNOWN, {}
        try:
            batch = Batch.of_call(self._state.module, args, kwargs)
            try:
                call = self._choose_step(batch)
                inputs = self._inputs(call.step, batch)
                wanted = {Role.HOST.key(key): inputs[key] for key in call.step.read_on_host}
            finally:  # If the choice has failed, a batch that differs is the better reason to give.
                contents, on_host = _read_on_host(batch, wanted, is_compared=self._has_peers)
        except Exception:
            self._compare_with_ranks(contents, _UNKNOWN, 0)  # The others are waiting to hear from this rank.
            raise
        seed = int(torch.randint(1 << 62, (), device="cpu")) if call.step.is_random else 0
        self._replicas.queue_check(call.step.trace.program, inputs)
        programs, seeds = self._compare_with_ranks(contents, call.fingerprint, seed)
        if differing := differing_ranks(programs):
            raise UsageError(
                f"Ranks 0 and {differing[0]} run different programs. Build the model alike on every rank, "
                "unregistered tensors included, and change its mode or attributes on all of them."
            )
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

    def _compare_with_ranks(self, contents: int, program: int, seed: int) -> tuple[list[int], list[int]]:
        """Returns every rank's program checksum and seed. Raises if the batches' checksums differ."""
        numbers = gather_numbers(self._rank, [contents, program, seed], "the model's forward")
        batches, programs, seeds = map(list, zip(*numbers))
        check_same_batch(batches)
        return programs, seeds


def _with_full_tensors(arguments: Any) -> Any:
    """Returns a call's arguments with each sharded tensor gathered, such as looked-up embeddings."""
    if not any(isinstance(x, ShardedTensor) for x in named_tensors(arguments).values()):
        return arguments
    return map_nested(lambda _, x: x.full_tensor() if isinstance(x, ShardedTensor) else x, arguments)


def _read_on_host(
    batch: Batch, wanted: Mapping[str, Tensor], is_compared: bool
) -> tuple[int, dict[str, Tensor]]:
    """Returns the batch's checksum, and host copies of those `wanted` tensors that are on a GPU.

    It waits for the GPU once for both. A lazy tensor counts only by its identity, since the loader has
    already compared its rows.
    """
    tensors: list[Any] = list(batch.tensors.values()) if is_compared else []
    digests = [digest(for_runtime(x)) for x in tensors if not is_unread(x) and not x.is_meta]
    on_gpu = {key: for_runtime(x) for key, x in wanted.items() if x.is_cuda and not is_unread(x)}
    copies = to_host([*on_gpu.values(), *digests])
    described = [(x.reading.identity, x.field, x.casts) if is_unread(x) else x.shape for x in tensors]
    return checksum(batch.signature + repr(described), copies[len(on_gpu) :]), dict(zip(on_gpu, copies))
