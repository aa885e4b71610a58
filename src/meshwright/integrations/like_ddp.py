"""What every trainer needs of a parallel model that stands where DDP stood."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from meshwright.api import parallelize
from meshwright.capture.batch import Batch
from meshwright.capture.python_state import GeneratorStates
from meshwright.errors import UsageError
from meshwright.integrations.first_call import ModuleCall
from meshwright.runtime.eager.tensor import ShardedTensor
from meshwright.training.module import ParallelModule, sharded_state, take_over_calls


def parallelize_call(call: ModuleCall, options: dict[str, Any]) -> ParallelModule:
    """Parallelizes a module for per-rank calls like this one. The plain module's own calls then count too."""
    plan = options.get("plan")
    if not (options.get("per_rank", True) if plan is None else plan.options.per_rank):
        raise UsageError("A trainer gives each rank a batch of its own, so the plan needs per_rank=True.")
    example = Batch.of_call(call.module, call.args, call.kwargs)
    parallel = parallelize(call.module, example, **(options if plan else options | {"per_rank": True}))
    take_over_calls(parallel)
    return parallel


@contextlib.contextmanager
def as_in_training(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A context for planning: the model is in training mode, and random numbers are drawn at no cost."""
    modes, generators = [(module, module.training) for module in model.modules()], GeneratorStates.now(device)
    model.train()
    try:
        yield
    finally:
        generators.restore(device)
        for module, mode in modes:
            module.training = mode


def accumulating(parallel: ParallelModule) -> contextlib.AbstractContextManager[Any]:
    """Returns the context for a batch whose gradients are only added up.

    That is `no_sync`, unless the replicas share out the weights. Each would then keep whole gradients.
    """
    is_sharded = sharded_state(parallel, "parallelize").is_sharded_over_replicas
    return contextlib.nullcontext() if is_sharded else parallel.no_sync()


@contextlib.contextmanager
def following_parameters(optimizer: Optimizer | None, model: nn.Module) -> Iterator[None]:
    """A context in which the model's parameters may be replaced by shards. The optimizer then takes those."""
    before = dict(model.named_parameters())
    yield
    if optimizer is None:
        return
    after = dict(model.named_parameters(remove_duplicate=False))
    successors = {id(parameter): after[name] for name, parameter in before.items()}
    for group in optimizer.param_groups:
        group["params"][:] = [successors.get(id(p), p) for p in group["params"]]
    states = {successors.get(id(p), p): state for p, state in optimizer.state.items()}
    optimizer.state.clear()
    optimizer.state.update(states)
    shard_optimizer_state(optimizer)


@torch.no_grad()
def shard_optimizer_state(optimizer: Optimizer) -> None:
    """Splits the full tensors that a stock checkpoint gave an optimizer, as their parameters are split."""
    for parameter, state in optimizer.state.items():
        for key, x in state.items() if isinstance(parameter, ShardedTensor) else ():
            if type(x) is Tensor and x.ndim and x.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=x.dtype).copy_(x)
