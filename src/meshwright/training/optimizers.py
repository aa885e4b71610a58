"""Refuses an optimizer whose step on shards or pipeline stages would differ from its step on one device."""

import collections
import copy
import inspect
import warnings
import weakref
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from meshwright.errors import UsageError
from meshwright.torch_internals import local_part
from meshwright.training.optimizer_hook import before_each_step
from meshwright.training.remote import without_absent_gradients
from meshwright.training.sharded_state import ShardedState

# On shards Muon rounds each rank's part of a matmul to bf16, which changes its step by several percent.
_NEED_FULL_TENSORS = (torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Muon)
_TRIAL_STEPS, _TRIAL_SIDE, _TRIAL_RATE = 4, 3, 0.1


class OptimizerChecks:
    """Runs before the step of every optimizer in the process, for as long as this object lives.

    It refuses an optimizer that does not suit the plan, skips a step whose fp16 gradients overflowed, and
    hides the placeholders of other stages' gradients.
    """

    def __init__(self, state: ShardedState) -> None:
        self._state, self._has_stages = state, state.rank.mesh.pp_size > 1
        self._accepted: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        before_each_step(self, self._before_step)

    def _before_step(self, optimizer: Optimizer, afterwards: ExitStack) -> None:
        if optimizer not in self._accepted:
            own = set(map(id, self._state.module.parameters()))
            if held := [p for group in optimizer.param_groups for p in group["params"] if id(p) in own]:
                _check_optimizer(optimizer, held, self._has_stages)
                self._accepted.add(optimizer)
        if self._state.loss_scale is not None:
            self._state.loss_scale.check(optimizer)
        if self._has_stages:
            afterwards.enter_context(without_absent_gradients(optimizer))


def _check_optimizer(optimizer: Optimizer, parameters: Collection[Tensor], has_stages: bool) -> None:
    """Raises if the optimizer does not suit the plan. `parameters` are the model's that it trains."""
    name, is_sharded = type(optimizer).__name__, any(local_part(p) is not p for p in parameters)
    if is_sharded and isinstance(optimizer, _NEED_FULL_TENSORS):
        raise UsageError(
            f"{name} needs whole tensors, and this plan shards the parameters. Use an element-wise "
            "optimizer, such as AdamW, or mesh=mw.Mesh(dp=N) with zero=0, which keeps them whole."
        )
    if has_stages and _couples_parameters(optimizer):
        raise UsageError(
            f"{name}'s step for one parameter depends on the others, and in a pipeline a rank has only "
            "its own stages'. Use an element-wise optimizer, with mw.clip_grad_norm_ for clipping, or a "
            "mesh with no pp axis."
        )


def _couples_parameters(optimizer: Optimizer) -> bool:
    """Whether the optimizer's step for one parameter depends on other parameters.

    For PyTorch's optimizers that is known. Any other is tried on tiny tensors, with and without the other
    parameters' gradients.
    """
    if type(optimizer).__module__.startswith("torch.optim."):
        return isinstance(optimizer, torch.optim.LBFGS)
    try:
        return not torch.equal(_trial(optimizer, alone=True), _trial(optimizer, alone=False))
    except Exception as error:
        warnings.warn(
            f"Cannot tell whether {type(optimizer).__name__} treats each parameter apart ({error!r}). In a "
            "pipeline it must: a norm or a sum over all parameters would cover only one rank's stages.",
            stacklevel=1,
        )
        return False


@torch.no_grad()
def _trial(optimizer: Optimizer, alone: bool) -> Tensor:
    """Steps a copy of the optimizer on tiny parameters, and returns the first trained one.

    With `alone`, only that parameter gets gradients.
    """
    held = [p for group in optimizer.param_groups for p in group["params"]]
    tiny = {id(p): nn.Parameter(_noise([_TRIAL_SIDE] * p.ndim, 0, p), p.requires_grad) for p in held}
    memo: dict[int, Any] = {id(optimizer.state): collections.defaultdict(dict), **tiny}
    replica = memo[id(optimizer)] = object.__new__(type(optimizer))
    vars(replica).update(copy.deepcopy({k: v for k, v in vars(optimizer).items() if k != "step"}, memo))
    for group in replica.param_groups:
        if "lr" in group:
            group["lr"] = group["lr"] or _TRIAL_RATE  # A warm-up starts from zero.
    trained = [p for p in tiny.values() if p.requires_grad]
    for step in range(1, _TRIAL_STEPS + 1):
        for index, parameter in enumerate(trained[: 1 if alone else None]):
            # Large enough to be clipped, and steady enough for a learning rate to adapt to.
            parameter.grad = 10.0 * step * (2 + _noise(parameter.shape, step + index, parameter))
        with torch.random.fork_rng(devices=[]):
            inspect.unwrap(type(replica).step)(replica)  # Unwrapped, so that no hooks run.
    return trained[0].nan_to_num()


def _noise(shape: Any, seed: int, like: Tensor) -> Tensor:
    """Returns normal random numbers on the device of `like`, without using the global generator."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(like.device)
