"""The module that `mw.parallelize` returns."""

import copy
import functools
import inspect
import warnings
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshwright import torch_internals as internals
from meshwright.capture.batch import Batch
from meshwright.data.lazy_batch import for_runtime, is_unread
from meshwright.data.loader import Loader
from meshwright.distributed.host_copies import to_host
from meshwright.distributed.job import checksum, digest, gather_numbers
from meshwright.distributed.rank import Rank
from meshwright.errors import BatchError, UsageError
from meshwright.ir.layout import Layout
from meshwright.ir.program import Role
from meshwright.ir.sizes import Bindings
from meshwright.passes.mixed_precision import LOSS_SCALE
from meshwright.report.plan import Plan
from meshwright.runtime.executable import ForwardRun
from meshwright.training.backward import BackwardLink
from meshwright.training.loss_scale import LossScale
from meshwright.training.optimizer_hook import before_each_step
from meshwright.training.optimizers import check_optimizer
from meshwright.training.parameters import Holders, sharded_like
from meshwright.training.remote import without_absent_gradients
from meshwright.training.step_cache import CachedStep, StepCache

_UNKNOWN = -1  # No checksum is negative.
# These read the weights past the compiled step. On shards they fail obscurely, or wait for other ranks.
_NEED_WHOLE_WEIGHTS = {
    "save_pretrained": "Call mw.export(path, model) on every rank.",
    "generate": "Load mw.full_state_dict(model), or the files of mw.export, into a plain model.",
}


class _ModelCall(NamedTuple):
    batch: Batch
    variant: CachedStep
    sizes: Bindings
    deferred: tuple[CachedStep, Bindings] | str | None = (
        None  # The program for a backward, or why it has none.
    )
    seed: int = 0
    on_host: Mapping[str, Tensor] = {}  # By key, the copies that the program reads on the host.

    @property
    def fingerprint(self) -> int:
        return self.variant.fingerprint + (
            self.deferred[0].fingerprint if isinstance(self.deferred, tuple) else 0
        )


class ParallelModule(nn.Module):
    """Shares the model's parameters, buffers, children and attributes, and runs its compiled step."""

    plan: Plan
    _inner: nn.Module
    _rank: Rank
    _storage: Mapping[str, Layout]
    _holders: Holders
    _step_cache: StepCache
    _loss_scale: LossScale | None
    _optimizers: weakref.WeakSet[torch.optim.Optimizer]  # Those that were found to suit the plan.

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        rank: Rank,
        storage: Mapping[str, Layout],
        holders: Holders,
        step_cache: StepCache,
    ) -> None:
        super().__init__()
        vars(self).update({table: vars(model)[table] for table in internals.MODULE_TABLES})
        vars(self).update(
            plan=plan, _inner=model, _rank=rank, _storage=storage, _holders=holders, _step_cache=step_cache
        )
        vars(self)["_loss_scale"] = LossScale(model, rank) if plan.options.precision == "fp16" else None
        vars(self)["_optimizers"] = weakref.WeakSet()
        del vars(self)["training"]
        before_each_step(self, self._before_step)
        # Trainers read the signature to learn which columns the model takes.
        vars(self)["forward"] = forward = functools.partial(ParallelModule.forward, self)
        forward.__signature__ = inspect.signature(model.forward)  # type: ignore[attr-defined]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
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

    def loader(self, dataloader: Iterable[Any]) -> Loader:
        """The same batches, with each rank reading only a part of the dataset. It can resume mid-epoch."""
        return Loader(dataloader, self._rank, self._step_cache.demand)

    def _inputs(self, variant: CachedStep, batch: Batch) -> dict[str, Tensor]:
        inputs = variant.state | {Role.BATCH.key(name): tensor for name, tensor in batch.tensors.items()}
        if self._loss_scale is not None:
            inputs[Role.CONSTANT.key(LOSS_SCALE)] = self._loss_scale.value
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
            batch = Batch.of_call(self._inner, args, kwargs)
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
        if odd := _odd_ones(programs):
            raise UsageError(
                f"Ranks 0 and {odd[0]} run different programs. Build the model alike on every rank, "
                "unregistered tensors included, and change its mode or attributes on all of them."
            )
        return call._replace(seed=seeds[0], on_host=on_host)

    def _choose(self, batch: Batch) -> _ModelCall:
        """In eval mode a call is an evaluation, which returns every output."""
        has_grad, find = torch.is_grad_enabled(), self._step_cache.find
        if self.training or not has_grad:
            return _ModelCall(batch, *find(batch, has_grad))
        variant, sizes = find(batch, False)
        if not any(x.requires_grad for x in self._inputs(variant, batch).values()):
            return _ModelCall(batch, variant, sizes)
        # A second run would draw other numbers, or see the buffers that the first one wrote.
        if variant.is_random or variant.writes:
            return _ModelCall(batch, *find(batch, True))
        return _ModelCall(batch, variant, sizes, self._step_cache.find_backward(variant, batch))

    def _compare(self, contents: int, program: int, seed: int) -> tuple[list[int], list[int]]:
        batches, programs, seeds = map(list, zip(*gather_numbers(self._rank, [contents, program, seed])))
        check_same_batch(batches)
        return programs, seeds

    def _before_step(self, optimizer: torch.optim.Optimizer, afterwards: ExitStack) -> None:
        self._check_optimizer(optimizer)
        if self._loss_scale is not None:
            self._loss_scale.check(optimizer)
        if self._rank.mesh.depth > 1:
            afterwards.enter_context(without_absent_gradients(optimizer))

    def _check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._optimizers:
            own = set(map(id, self._inner.parameters()))
            if held := [p for group in optimizer.param_groups for p in group["params"] if id(p) in own]:
                check_optimizer(optimizer, held, self._rank.mesh.depth > 1)
                self._optimizers.add(optimizer)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Takes shards, as `state_dict` gives them, and whole tensors, as `mw.full_state_dict` does."""
        state: Any = copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)
        layouts = {id(p): self._storage[name] for name, p in self._inner.named_parameters()}
        for name, parameter in self._inner.named_parameters(remove_duplicate=False):
            if isinstance(state.get(name), Tensor):
                state[name] = sharded_like(parameter, state[name], layouts[id(parameter)], self._rank)
        return self._inner.load_state_dict(state, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParallelModule":
        """Programs watch the model that they were captured from, so a copy captures its own."""
        model = copy.deepcopy(self._inner, memo)
        return ParallelModule(
            model, self.plan, self._rank, self._storage, self._holders, self._step_cache.empty_for(model)
        )

    def train(self, mode: bool = True) -> "ParallelModule":
        self._inner.train(mode)
        return self

    def __getattr__(self, name: str) -> Any:
        if "_inner" not in vars(self):
            raise AttributeError(name)
        found = getattr(self._inner, name)
        if name in _NEED_WHOLE_WEIGHTS and callable(found) and self._is_split():
            return functools.partial(_call_with_whole_weights, name, found)
        return found

    def _is_split(self) -> bool:
        return self._rank.mesh.depth > 1 or any(layout.cut_axes for layout in self._storage.values())

    def __setattr__(self, name: str, value: Any) -> None:
        if "_inner" in vars(self) and name not in vars(self):
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)


def _call_with_whole_weights(name: str, method: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("state_dict") is None:
        raise UsageError(
            f"{name} needs whole weights, and this plan splits them. {_NEED_WHOLE_WEIGHTS[name]}"
        )
    return method(*args, **kwargs)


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


def _odd_ones(numbers: list[int]) -> list[int]:
    return [rank for rank, number in enumerate(numbers) if number != numbers[0]]


def check_same_batch(checksums: list[int]) -> None:
    if odd := _odd_ones(checksums):
        raise BatchError(
            f"Ranks 0 and {odd[0]} passed different batches. Every rank must pass the whole batch, and "
            "takes its own rows from it: drop any DistributedSampler, and seed shuffling alike on all ranks."
        )
