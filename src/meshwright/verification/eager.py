"""Checks an eager plan: every rank runs the eager executor in the simulator, on its own copy of the model."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import torch_internals as internals
from meshwright.capture.batch import Batch
from meshwright.capture.guards.attributes import tensor_places
from meshwright.capture.python_state import generators_kept
from meshwright.capture.results import loss_name, returned_names
from meshwright.compiler.step import CompiledPlan
from meshwright.decompositions import flex
from meshwright.distributed.rank import Rank
from meshwright.errors import VerificationError
from meshwright.ir.program import Role
from meshwright.runtime.eager.distribution import Connection, MeshContext, distribution_of
from meshwright.runtime.eager.reshard import own_part
from meshwright.runtime.eager.shard import LocalShard
from meshwright.runtime.eager.tensor import ShardedTensor, full_values, prepare_torch
from meshwright.runtime.eager_executor.executor import EagerExecutor
from meshwright.runtime.eager_executor.settings import EagerSettings
from meshwright.trees import named_tensors
from meshwright.verification.differences import GRADIENT_FLOOR, describe, norm_of, relative_error
from meshwright.verification.reference import in_float64
from meshwright.verification.simulator import Simulator

_MAX_ROUNDING = 0.1  # No larger error is taken for rounding.

Results = dict[str, Tensor | None]  # Outputs, buffers and gradients, by the names that `mw.verify` reports.


def verify_eager(
    model: nn.Module, batch: Batch, compiled: CompiledPlan, tolerances: Mapping[torch.dtype, float]
) -> dict[str, float]:
    """Returns the relative error of each result on the worst rank, or raises if one is past the tolerance.

    Past that of float32, a float64 run decides whether the model's own rounding is the cause.
    """
    settings = replace(EagerSettings.of(compiled, model), draws_locally=False)
    dtypes = {
        settings.compute_dtype,
        *(x.dtype.to_real() for x in model.parameters() if x.dtype in tolerances),
    }
    dtypes |= {value.dtype for op in compiled.step.ops for value in op.outputs}
    tolerance = max(
        (allowed for dtype, allowed in tolerances.items() if dtype in dtypes),
        default=tolerances[torch.float32],
    )
    errors = _errors(model, batch, compiled, settings)
    failed = [name for name, error in errors.items() if not error <= tolerance]
    may_be_rounding = (
        failed and tolerance == tolerances[torch.float32] and max(errors.values()) < _MAX_ROUNDING
    )
    if may_be_rounding and _agree_in_float64(model, batch, compiled, settings, tolerances[torch.float64]):
        warnings.warn(
            f"In float32 the plan differs from one device by up to {max(errors.values()):.2g}. That is this "
            "model's own rounding, since in float64 the two agree.",
            stacklevel=4,
        )
        return errors
    if failed:
        raise VerificationError(
            "The plan does not give the results of one device. The first to differ is "
            f"{describe(failed[0])}, by {errors[failed[0]]:.2g}, where the tolerance is {tolerance:g}. "
            f"{len(failed)} of {len(errors)} results differ. If you registered a rule that acts there, check "
            "it. Simulated ranks share Python's globals, so state that forward keeps in one differs too."
        )
    return errors


def _agree_in_float64(
    model: nn.Module, batch: Batch, compiled: CompiledPlan, settings: EagerSettings, tolerance: float
) -> bool:
    before = torch.get_default_dtype()
    try:
        torch.set_default_dtype(
            torch.float64
        )  # Or each simulated rank would set it, and put it back too early.
        return max(_errors(*in_float64(model, batch), compiled, settings).values()) <= tolerance
    except RuntimeError:  # The model may not run in float64.
        return False
    finally:
        torch.set_default_dtype(before)


def _errors(
    model: nn.Module, batch: Batch, compiled: CompiledPlan, settings: EagerSettings
) -> dict[str, float]:
    prepare_torch()
    with generators_kept(), flex.in_plain_ops():
        reference = copy.deepcopy(model)
        theirs = _step(reference, reference, batch, settings)

    def on_rank(rank: Rank) -> Results:
        context = MeshContext(rank.mesh, rank.number)
        context.connection = Connection(rank, compiled.options.cluster, None)
        own = _sharded_copy(model, context, settings)
        executor = EagerExecutor(own, context, settings)
        for module in own.modules():
            internals.intercept_calls(
                module, lambda *args, _module=module, **kwargs: executor.call_inner(_module, args, kwargs)
            )
        return _step(own, lambda *args, **kwargs: executor.call(own, args, kwargs), batch, settings)

    with generators_kept():
        by_rank = Simulator(compiled.options.mesh, has_own_generators=True).run(on_rank)
    grads = [x for name, x in theirs.items() if name.endswith(".grad") and x is not None]
    floor = GRADIENT_FLOOR * max((norm_of(x.nan_to_num(0, 0, 0)) for x in grads), default=0)
    return {
        name: max(
            relative_error(ours.get(name), theirs.get(name), floor * name.endswith(".grad"))
            for ours in by_rank.values()
        )
        for name in dict.fromkeys([*theirs, *(name for ours in by_rank.values() for name in ours)])
    }


def _sharded_copy(model: nn.Module, context: MeshContext, settings: EagerSettings) -> nn.Module:
    """Returns a copy of the model in which each parameter is this rank's shard."""
    model, shards = copy.deepcopy(model), {}
    for name, full in model.named_parameters():
        stored = distribution_of(context, tuple(full.shape), settings.stored[name], settings.pp_ranks[name])
        shard = LocalShard.of(
            stored, own_part(full.detach(), stored).clone(), stored.contiguous_strides, name
        )
        shards[id(full)] = nn.Parameter(ShardedTensor(shard), full.requires_grad)
        vars(shards[id(full)]).update(vars(full))
    for (container, key), tensor in tensor_places(model):
        container[key] = shards.get(id(tensor), tensor)
    return model


def _step(model: nn.Module, call: Any, batch: Batch, settings: EagerSettings) -> Results:
    """Runs forward and backward through `call`, and returns the model's results as full tensors."""
    model.zero_grad()
    inputs = {name: x.detach().clone().requires_grad_(x.requires_grad) for name, x in batch.tensors.items()}
    with torch.enable_grad():
        outputs = named_tensors(batch.call(call, inputs))
    loss, generator = loss_name(outputs, settings.outputs), torch.Generator().manual_seed(0)
    outputs = {name: outputs[name] for name in returned_names(outputs, settings.outputs, model.training)}
    roots = {name: x for name, x in outputs.items() if x.requires_grad}
    # With ones everywhere, some gradients would cancel by symmetry, and hide errors.
    seeds = [
        torch.ones_like(x)
        if name == loss
        else torch.randn(x.shape, generator=generator).to(x.dtype) / max(x.numel(), 1) ** 0.5
        for name, x in roots.items()
    ]
    torch.autograd.backward(list(roots.values()), seeds)
    leaves = dict(reversed(list(model.named_parameters()))) | {
        Role.BATCH.key(name): x for name, x in inputs.items()
    }
    results = {name or ("loss" if loss == "" else "output"): x for name, x in outputs.items()}
    results |= dict(model.named_buffers())
    results |= {f"{name}.grad": x.grad for name, x in leaves.items() if x.grad is not None}
    return {name: full_values(x, "mw.verify").detach() for name, x in results.items()}
