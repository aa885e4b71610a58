"""The module that `mw.parallelize` returns."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import torch_internals as internals
from meshwright.capture.batch import Batch
from meshwright.errors import BatchError, MeshwrightError, UsageError
from meshwright.ir.layout import Layout
from meshwright.ir.program import Role
from meshwright.ir.sizes import Bindings
from meshwright.planning.plan import Plan
from meshwright.runtime.executable import Run
from meshwright.runtime.rank import Rank
from meshwright.training.job import checksum, gather_numbers
from meshwright.training.variants import Variant, Variants


class ParallelModule(nn.Module):
    """Shares the model's parameters, buffers, children and attributes, and runs its compiled step."""

    plan: Plan
    _inner: nn.Module
    _rank: Rank
    _storage: Mapping[str, Layout]
    _variants: Variants

    def __init__(
        self, model: nn.Module, plan: Plan, rank: Rank, storage: Mapping[str, Layout], variants: Variants
    ) -> None:
        super().__init__()
        vars(self).update({table: vars(model)[table] for table in internals.MODULE_TABLES})
        vars(self).update(plan=plan, _inner=model, _rank=rank, _storage=storage, _variants=variants)
        del vars(self)["training"]
        # Trainers read the signature to learn which columns the model takes.
        vars(self)["forward"] = forward = functools.partial(ParallelModule.forward, self)
        forward.__signature__ = inspect.signature(model.forward)  # type: ignore[attr-defined]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        batch = Batch.of_call(self._inner, args, kwargs)
        variant, sizes, seed = self._agree(batch)
        inputs = variant.state | {Role.BATCH.key(name): tensor for name, tensor in batch.tensors.items()}
        local = {key: internals.local_part(tensor) for key, tensor in inputs.items()}
        run = variant.executable.forward(self._rank, local, sizes, seed)
        with torch.no_grad():
            for key, contents in run.updates.items():
                local[key].copy_(contents)
        outputs = run.outputs
        if variant.executable.program.ports(Role.GRADIENT):
            outputs = dict(zip(outputs, _Step.apply(variant, run, list(inputs), *inputs.values())))
        return variant.trace.template.fill(outputs, sizes)

    def _agree(self, batch: Batch) -> tuple[Variant, Bindings, int]:
        """Find the program, once sure that every rank is making the same call. Rank 0's seed is the step's."""
        found, failure = None, None
        try:
            found = self._variants.find(batch)
        except MeshwrightError as error:
            failure = error
        seed = int(torch.randint(1 << 62, (), device="cpu")) if found and found[0].is_random else 0
        own = [checksum(batch.signature, batch.tensors.values()), found[0].fingerprint if found else -1, seed]
        everyone = gather_numbers(self._rank, own)
        check_same_batch([numbers[0] for numbers in everyone])
        if failure is not None:
            raise failure
        if found is None or (odd := _odd_ones([numbers[1] for numbers in everyone])):
            raise UsageError(
                f"Ranks 0 and {odd[0]} run different programs. Build the model alike on every rank, unregistered "
                "tensors included, and change its mode or attributes on all of them."
            )
        return *found, everyone[0][2]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner.load_state_dict(*args, **kwargs)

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
            f"Ranks 0 and {odd[0]} passed different batches. Every rank must pass the whole batch, and takes its "
            "own rows from it: drop any DistributedSampler, and seed shuffling alike on all ranks."
        )


class _Step(torch.autograd.Function):
    """Ties a forward run's outputs to its inputs, so that `backward()` runs the program's backward."""

    @staticmethod
    def forward(ctx: Any, variant: Variant, run: Run, keys: list[str], *inputs: Tensor) -> tuple[Tensor, ...]:
        differentiable = {port.name for port in variant.executable.program.ports(Role.COTANGENT)}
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
            internals.wrap_like(found.pop(key).to(x.device), x) if key in found else None
            for key, x in ctx.inputs.items()
        ]
        return None, None, None, *gradients
