"""The module that `mw.parallelize` returns."""

import copy
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import torch_internals as internals
from meshwright.capture.batch import Batch
from meshwright.errors import BatchError, UsageError
from meshwright.ir.layout import Layout
from meshwright.ir.program import Role
from meshwright.ir.sizes import Bindings
from meshwright.passes.mixed_precision import LOSS_SCALE
from meshwright.planning.plan import Plan
from meshwright.runtime.executable import Run
from meshwright.runtime.rank import Rank
from meshwright.training.absent import absent_gradient, drop_absent_gradients, is_absent
from meshwright.training.job import checksum, gather_numbers
from meshwright.training.loss_scale import LossScale
from meshwright.training.optimizer_hook import before_each_step
from meshwright.training.parameters import Holders, sharded_like
from meshwright.training.variants import Variant, Variants

_UNKNOWN = -1  # No checksum is negative.


class ParallelModule(nn.Module):
    """Shares the model's parameters, buffers, children and attributes, and runs its compiled step."""

    plan: Plan
    _inner: nn.Module
    _rank: Rank
    _storage: Mapping[str, Layout]
    _holders: Holders
    _variants: Variants
    _loss_scale: LossScale | None

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        rank: Rank,
        storage: Mapping[str, Layout],
        holders: Holders,
        variants: Variants,
    ) -> None:
        super().__init__()
        vars(self).update({table: vars(model)[table] for table in internals.MODULE_TABLES})
        vars(self).update(
            plan=plan, _inner=model, _rank=rank, _storage=storage, _holders=holders, _variants=variants
        )
        vars(self)["_loss_scale"] = LossScale(model, rank) if plan.options.precision == "fp16" else None
        del vars(self)["training"]
        before_each_step(self, self._before_step)
        # Trainers read the signature to learn which columns the model takes.
        vars(self)["forward"] = forward = functools.partial(ParallelModule.forward, self)
        forward.__signature__ = inspect.signature(model.forward)  # type: ignore[attr-defined]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        batch, variant, sizes, seed = self._agree(args, kwargs)
        inputs = variant.state | {Role.BATCH.key(name): tensor for name, tensor in batch.tensors.items()}
        if self._loss_scale is not None:
            inputs[Role.CONSTANT.key(LOSS_SCALE)] = self._loss_scale.value
        local = {key: internals.local_part(tensor) for key, tensor in inputs.items()}
        run = variant.executable.forward(self._rank, local, sizes, seed)
        with torch.no_grad():
            for key, contents in run.updates.items():
                local[key].copy_(contents)
        outputs = run.outputs
        if variant.trained:
            outputs = dict(zip(outputs, _Step.apply(variant, run, list(inputs), *inputs.values())))
        return variant.trace.template.fill(outputs, sizes)

    def _agree(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Batch, Variant, Bindings, int]:
        """Find the program, once sure that all ranks make the same call. Rank 0's seed is the step's."""
        contents = _UNKNOWN
        try:
            batch = Batch.of_call(self._inner, args, kwargs)
            contents = checksum(batch.signature, batch.tensors.values()) if len(self._rank.mesh) > 1 else 0
            variant, sizes = self._variants.find(batch)
        except Exception:
            self._compare(contents, _UNKNOWN, 0)  # The others are waiting to hear from this rank.
            raise
        seed = int(torch.randint(1 << 62, (), device="cpu")) if variant.is_random else 0
        programs, seeds = self._compare(contents, variant.fingerprint, seed)
        if odd := _odd_ones(programs):
            raise UsageError(
                f"Ranks 0 and {odd[0]} run different programs. Build the model alike on every rank, "
                "unregistered tensors included, and change its mode or attributes on all of them."
            )
        return batch, variant, sizes, seeds[0]

    def _compare(self, contents: int, program: int, seed: int) -> tuple[list[int], list[int]]:
        batches, programs, seeds = map(list, zip(*gather_numbers(self._rank, [contents, program, seed])))
        check_same_batch(batches)
        return programs, seeds

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._loss_scale is not None:
            self._loss_scale.check(optimizer)
        if self._rank.mesh.depth > 1:
            drop_absent_gradients(optimizer)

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
            model, self.plan, self._rank, self._storage, self._holders, self._variants.empty_for(model)
        )

    def train(self, mode: bool = True) -> "ParallelModule":
        self._inner.train(mode)
        return self

    def __getattr__(self, name: str) -> Any:
        if "_inner" not in vars(self):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_inner" in vars(self) and name not in vars(self):
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)


def _odd_ones(numbers: list[int]) -> list[int]:
    return [rank for rank, number in enumerate(numbers) if number != numbers[0]]


def check_same_batch(checksums: list[int]) -> None:
    if odd := _odd_ones(checksums):
        raise BatchError(
            f"Ranks 0 and {odd[0]} passed different batches. Every rank must pass the whole batch, and "
            "takes its own rows from it: drop any DistributedSampler, and seed shuffling alike on all ranks."
        )


class _Step(torch.autograd.Function):
    """Ties a forward run's outputs to its inputs, so that `backward()` runs the program's backward."""

    @staticmethod
    def forward(ctx: Any, variant: Variant, run: Run, keys: list[str], *inputs: Tensor) -> tuple[Tensor, ...]:
        differentiable = variant.executable.differentiable
        outputs = {name: tensor.detach() for name, tensor in run.outputs.items()}
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(tensor for name, tensor in outputs.items() if name not in differentiable)
        )
        ctx.executable, ctx.run, ctx.names, ctx.inputs = (
            variant.executable,
            run,
            list(outputs),
            dict(zip(keys, inputs)),
        )
        ctx.trained = variant.trained
        # Autograd then refuses a backward that follows a write to them, or a first backward.
        ctx.save_for_backward(
            *(x for key, x in ctx.inputs.items() if key in variant.executable.read_by_backward)
        )
        run.outputs, run.updates = {}, {}
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise UsageError(
                "A parallel model has no second derivatives. Call backward without create_graph."
            )
        _ = ctx.saved_tensors
        cotangents = {name: grad for name, grad in zip(ctx.names, grads) if grad is not None}
        found = ctx.executable.backward(ctx.run, cotangents, keep=internals.graph_is_retained())
        gradients = [
            internals.wrap_like(found.pop(key).to(x.device), x)
            if key in found
            else absent_gradient(x)
            if key in ctx.trained and is_absent(x)
            else None
            for key, x in ctx.inputs.items()
        ]
        return None, None, None, *gradients
