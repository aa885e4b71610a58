"""Attaches a call's outputs to autograd, so that `backward()` runs the compiled backward."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from meshwright import torch_internals as internals
from meshwright.distributed.calls import meet
from meshwright.runtime.eager.tensor import ShardedTensor, full_values, sharded_like
from meshwright.runtime.eager_executor.boundary import check_cotangent
from meshwright.runtime.executable import ForwardRun
from meshwright.training.rerun import Rerun
from meshwright.training.step_cache import CachedStep


@dataclass(frozen=True)
class BackwardLink:
    """The backward of one call, which autograd sees as one node between the call's inputs and outputs."""

    differentiable: frozenset[str]  # The outputs through which backward may come.
    trained: frozenset[str]  # The keys of the inputs that get a gradient.
    read_by_backward: frozenset[str]  # The inputs that must not change before backward.
    # Takes the outputs' gradients and `retain_graph`, and returns the inputs' gradients.
    gradients: Callable[[dict[str, Tensor], bool], dict[str, Tensor]]
    rerun: Any  # Its `gradients` serves `create_graph=True`. See `Rerun`.

    # Gradients that come in their final form, from modules that the step has called eagerly.
    other_gradients: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of_run(cls, step: CachedStep, run: ForwardRun, rerun: Rerun) -> "BackwardLink":
        """Returns the link that runs the step's backward on what `run` has saved."""
        executable = step.executable
        return cls(
            executable.differentiable,
            step.trained,
            frozenset(executable.read_by_backward),
            lambda cotangents, keep: executable.backward(run, cotangents, keep=keep),
            rerun,
        )

    def tie(
        self, outputs: Mapping[str, Tensor], inputs: Mapping[str, Tensor], has_peers: bool
    ) -> dict[str, Tensor]:
        """Returns the outputs with a `grad_fn` that leads to the inputs. `has_peers` means several ranks."""
        needed = {key: x for key, x in inputs.items() if key in self.trained or key in self.read_by_backward}
        return dict(
            zip(outputs, _StepFunction.apply(self, has_peers, outputs, list(needed), *needed.values()))
        )


class _StepFunction(torch.autograd.Function):
    """The autograd node of a call. Its forward only passes on results that are already computed."""

    @staticmethod
    def forward(
        ctx: Any,
        link: BackwardLink,
        has_peers: bool,
        results: Mapping[str, Tensor],
        keys: list[str],
        *inputs: Tensor,
    ) -> Any:
        outputs = {name: tensor.detach() for name, tensor in results.items()}
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for name, x in outputs.items() if name not in link.differentiable))
        ctx.link, ctx.names, ctx.inputs = link, list(outputs), dict(zip(keys, inputs))
        ctx.has_peers, ctx.split = has_peers, {name for name, x in outputs.items() if _is_split(x)}
        # Saved only so that autograd raises on a backward after a write to them, or on a second backward.
        ctx.save_for_backward(*(x for key, x in ctx.inputs.items() if key in link.read_by_backward))
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        _ = ctx.saved_tensors  # Runs those checks.
        if torch.is_grad_enabled():
            given = {name: grad for name, grad in zip(ctx.names, grads) if grad is not None}
            found = ctx.link.rerun.gradients(given, ctx.inputs)
            return None, None, None, None, *map(found.get, ctx.inputs)
        cotangents = {
            name: grad if name in ctx.split and _is_split(grad) else full_values(grad, "backward")
            for name, grad in zip(ctx.names, grads)
            if grad is not None
        }
        if ctx.has_peers:
            _check_cotangents(cotangents)
        found = ctx.link.gradients(cotangents, internals.graph_is_retained())
        gradients: list[Tensor | None] = []
        for key, x in ctx.inputs.items():
            if key in found:
                gradients.append(sharded_like(x, found.pop(key).to(x.device), ".grad"))
            elif key in ctx.link.trained and _is_on_another_stage(x):
                gradients.append(sharded_like(x, torch.ones_like(internals.local_part(x)), ".grad"))
            else:
                gradients.append(None)
            if (other := ctx.link.other_gradients.pop(key, None)) is not None:
                gradients[-1] = other if gradients[-1] is None else gradients[-1] + other
        return None, None, None, None, *gradients


def _is_split(x: Tensor) -> bool:
    return isinstance(x, ShardedTensor) and not x.shard.distribution.is_replicated


def _is_on_another_stage(x: Tensor) -> bool:
    return isinstance(x, ShardedTensor) and not x.shard.distribution.is_held


def _check_cotangents(cotangents: Mapping[str, Tensor]) -> None:
    """Checks that all ranks run this backward, and with the same gradients of the outputs."""
    for name, grad in cotangents.items():
        if not _is_split(grad):  # The ops that made a split one have compared their plain operands.
            check_cotangent(name, grad)
    meet("the model's backward")
