"""The loss scale of `precision="fp16"`, and the skipping of a step that overflowed."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from meshwright.passes.mixed_precision import FIRST_LOSS_SCALE
from meshwright.runtime.rank import Rank
from meshwright.torch_internals import local_part
from meshwright.training.job import gather_numbers

# The scale starts low, so that no early step is lost, and climbs quickly until it first overflows.
_STEPS_TO_DOUBLE = {False: 20, True: 2000}
_LARGEST = 2.0**24


class LossScale:
    """Gradients reach `.grad` unscaled. Before any optimizer steps on them, all ranks check them together."""

    def __init__(self, model: nn.Module, rank: Rank) -> None:
        self._model, self._rank = model, rank
        self.value = torch.tensor(FIRST_LOSS_SCALE, dtype=torch.float32, device=rank.device)
        self._has_overflowed, self._clean_steps = False, 0
        method = weakref.WeakMethod(self._before_step)
        hook = register_optimizer_step_pre_hook(
            lambda optimizer, *_: (alive := method()) and alive(optimizer)
        )
        weakref.finalize(self, hook.remove)

    def _before_step(self, optimizer: Any) -> None:
        trained = [parameter for parameter in self._model.parameters() if parameter.grad is not None]
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if held.isdisjoint(map(id, trained)):
            return
        is_finite = torch.stack([local_part(parameter.grad).isfinite().all() for parameter in trained]).all()  # type: ignore[arg-type]
        if all(numbers[0] for numbers in gather_numbers(self._rank, [int(is_finite)])):
            self._clean_steps += 1
            if self._clean_steps % _STEPS_TO_DOUBLE[self._has_overflowed] == 0:
                self.value = (self.value * 2).clamp(max=_LARGEST)
            return
        self.value, self._has_overflowed, self._clean_steps = self.value / 2, True, 0
        for parameter in trained:  # Optimizers pass over a parameter with no gradient, and keep its state.
            parameter.grad = None
