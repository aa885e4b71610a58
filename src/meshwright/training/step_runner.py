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
from meshwright.runtime.executable import ForwardRun
from meshwright.training.backward import BackwardLink
from meshwright.training.sharded_state import ShardedState
from meshwright.training.step_cache import CachedStep, StepCache

_UNKNOWN = -1  # No checksum is negative.


class _ModelCall(NamedTuple):
    """A call's batch, and the compiled step that will run it."""

    batch: Batch
    variant: CachedStep
    sizes: Bindings
    # For a call in eval mode with gradients enabled: the step that its backward would run, or why none can.
    deferred: tuple[CachedStep, Bindings] | str | None = None
    seed: int = 0
    on_host: Mapping[str, Tensor] = {}  # By key, the copies that the program reads on the host.

    @property
    def fingerprint(self) -> int:
        """A checksum of the programs that the call may run."""
        if isinstance(self.deferred, tuple):
            return self.variant.fingerprint + self.deferred[0].fingerprint
        return self.variant.fingerprint


class StepRunner:
    """The forward of a `ParallelModule`."""

    def __init__(self, state: ShardedState, step_cache: StepCache) -> None:
        self._state, self._rank, self.step_cache = state, state.rank, step_cache

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._agree(args, kwargs)
        variant, inputs = call.variant, self._inputs(call.variant, call.batch)
        run = self._run(variant, {**inputs, **call.on_host}, call.sizes, call.seed)
        outputs, updates = run.outputs, run.updates
        run.outputs, run.updates = {}, {}
        with torch.no_grad():
            internals.copy_each([internals.local_part(inputs[key]) for key in updates], [*updates.values()])
        if call.deferred is not None:
            outputs = self._tie_to_deferred(outputs, call)
        elif variant.trained:
            outputs = BackwardLink.of_run(variant, run).tie(outputs, inputs)
        return variant.trace.template.fill(outputs, call.sizes)

    def _inputs(self, variant: CachedStep, batch: Batch) -> dict[str, Tensor]:
        inputs = variant.state | {Role.BATCH.key(name): tensor for name, tensor in batch.tensors.items()}
        if self._state.loss_scale is not None:
            inputs[Role.CONSTANT.key(LOSS_SCALE)] = self._state.loss_scale.value
        return inputs

    def _run(
        self, variant: CachedStep, inputs: Mapping[str, Tensor], sizes: Bindings, seed: int
    ) -> ForwardRun:
        local = {key: for_runtime(tensor) for key, tensor in inputs.items()}
        return variant.executable.forward(self._rank, local, sizes, seed)

    def _tie_to_deferred(self, outputs: dict[str, Tensor], call: _ModelCall) -> dict[str, Tensor]:
        """An evaluation saves nothing. Should a backward come after all, the training program runs then."""
        deferred = call.deferred
        inputs = self._inputs(deferred[0] if isinstance(deferred, tuple) else call.variant, call.batch)

        def gradients(cotangents: dict[str, Tensor], keep: bool) -> dict[str, Tensor]:
            if not isinstance(deferred, tuple):
                raise UsageError(f"This call in eval() mode has no backward. {deferred}")
            variant, sizes = deferred
            for name in cotangents.keys() - variant.returned:
                raise UsageError(
                    f"Backward came through {name!r}, which has a gradient only if it is among the outputs. "
                    f"Pass outputs=[{name.split('.')[0]!r}] to mw.parallelize or mw.plan."
                )
            warnings.warn(
                "Training in eval() mode, as from_pretrained leaves a model, gathers every output and runs "
                "forward twice. Call model.train(), and eval() on any modules that need it.",
                stacklevel=1,
            )
            used = {name: x for name, x in cotangents.items() if name in variant.executable.differentiable}
            return variant.executable.backward(self._run(variant, inputs, sizes, 0), used) if used else {}

        differentiable = frozenset(
            name for name, x in outputs.items() if x.is_floating_point() or x.is_complex()
        )
        trained = frozenset(key for key, x in inputs.items() if x.requires_grad)
        if isinstance(deferred, tuple):
            trained = deferred[0].trained
            differentiable -= deferred[0].returned - deferred[0].executable.differentiable
        return BackwardLink(differentiable, trained, frozenset(inputs), gradients).tie(outputs, inputs)

    def _agree(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _ModelCall:
        """Find the program, once sure that all ranks make the same call. Rank 0's seed is the step's."""
        contents, wanted = _UNKNOWN, {}
        try:
            batch = Batch.of_call(self._state.module, args, kwargs)
            try:
                call = self._choose(batch)
                inputs = self._inputs(call.variant, batch)
                wanted = {Role.HOST.key(key): inputs[key] for key in call.variant.read_on_host}
            finally:  # If the choice has failed, a batch that differs is the better reason to give.
                contents, on_host = _read_on_host(batch, wanted, is_compared=len(self._rank.mesh) > 1)
        except Exception:
            self._compare(contents, _UNKNOWN, 0)  # The others are waiting to hear from this rank.
            raise
        seed = int(torch.randint(1 << 62, (), device="cpu")) if call.variant.is_random else 0
        programs, seeds = self._compare(contents, call.fingerprint, seed)
        if odd := differing_ranks(programs):
            raise UsageError(
                f"Ranks 0 and {odd[0]} run different programs. Build the model alike on every rank, "
                "unregistered tensors included, and change its mode or attributes on all of them."
            )
        return call._replace(seed=seeds[0], on_host=on_host)

    def _choose(self, batch: Batch) -> _ModelCall:
        """In eval mode a call is an evaluation, which returns every output."""
        has_grad, find = torch.is_grad_enabled(), self.step_cache.find
        if self._state.module.training or not has_grad:
            return _ModelCall(batch, *find(batch, has_grad))
        variant, sizes = find(batch, False)
        if not any(x.requires_grad for x in self._inputs(variant, batch).values()):
            return _ModelCall(batch, variant, sizes)
        # A second run would draw other numbers, or see the buffers that the first one wrote.
        if variant.is_random or variant.writes:
            return _ModelCall(batch, *find(batch, True))
        return _ModelCall(batch, variant, sizes, self.step_cache.find_backward(variant, batch))

    def _compare(self, contents: int, program: int, seed: int) -> tuple[list[int], list[int]]:
        batches, programs, seeds = map(list, zip(*gather_numbers(self._rank, [contents, program, seed])))
        check_same_batch(batches)
        return programs, seeds


def _read_on_host(
    batch: Batch, wanted: Mapping[str, Tensor], is_compared: bool
) -> tuple[int, dict[str, Tensor]]:
    """The batch's checksum, and host copies of those `wanted` that lie on a GPU, with one wait for both.

    The loader has compared the rows of a tensor that no rank has whole.
    """
    tensors: list[Any] = list(batch.tensors.values()) if is_compared else []
    digests = [digest(for_runtime(x)) for x in tensors if not is_unread(x) and not x.is_meta]
    on_gpu = {key: for_runtime(x) for key, x in wanted.items() if x.is_cuda and not is_unread(x)}
    copies = to_host([*on_gpu.values(), *digests])
    described = [(x.reading.identity, x.field, x.casts) if is_unread(x) else x.shape for x in tensors]
    return checksum(batch.signature + repr(described), copies[len(on_gpu) :]), dict(zip(on_gpu, copies))
