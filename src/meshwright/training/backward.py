"""How a call's outputs join autograd, so that `backward()` runs the program's backward."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright import torch_internals as internals
from meshwright.errors import UsageError
from meshwright.runtime.executable import ForwardRun
from meshwright.training.remote import absent_gradient, is_absent
from meshwright.training.step_cache import CachedStep


@dataclass(frozen=True)
class BackwardLink:
    """What lies between a call's inputs and its outputs."""

    differentiable: frozenset[str]  # Outputs.
    trained: frozenset[str]  # Inputs, by key.
    watched: frozenset[str]  # The inputs that must not change before backward.
    gradients: Callable[[dict[str, Tensor], bool], dict[str, Tensor]]  # Of cotangents; may it run again?

    @classmethod
    def of_run(cls, variant: CachedStep, run: ForwardRun) -> "BackwardLink":
        executable = variant.executable
        return cls(
            executable.differentiable,
            variant.trained,
            frozenset(executable.read_by_backward),
            lambda cotangents, keep: executable.backward(run, cotangents, keep=keep),
        )

    def tie(self, outputs: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        needed = {key: x for key, x in inputs.items() if key in self.trained or key in self.watched}
        return dict(zip(outputs, _StepFunction.apply(self, outputs, list(needed), *needed.values())))


class _StepFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: BackwardLink, results: Mapping[str, Tensor], keys: list[str], *inputs: Tensor
    ) -> Any:
        outputs = {name: tensor.detach() for name, tensor in results.items()}
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for name, x in outputs.items() if name not in link.differentiable))
        ctx.link, ctx.names, ctx.inputs = link, list(outputs), dict(zip(keys, inputs))
        # Autograd then refuses a backward that follows a write to them, or a first backward.
        ctx.save_for_backward(*(x for key, x in ctx.inputs.items() if key in link.watched))
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise UsageError(
                "A parallel model has no second derivatives. Call backward without create_graph."
            )
        _ = ctx.saved_tensors
        cotangents = {name: grad for name, grad in zip(ctx.names, grads) if grad is not None}
        found = ctx.link.gradients(cotangents, internals.graph_is_retained())
        gradients = [
            internals.wrap_like(found.pop(key).to(x.device), x)
            if key in found
            else absent_gradient(x)
            if key in ctx.link.trained and is_absent(x)
            else None
            for key, x in ctx.inputs.items()
        ]
        return None, None, None, *gradients
