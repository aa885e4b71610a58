"""Runs a compiled call again, eagerly, once it turns out that the script needs more than the step gives.

That is a second derivative, or a tensor that forward leaves in an attribute. Neither shows before the call
has returned. Later calls of its kind then run eagerly at once.
"""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import torch_internals as internals
from meshwright.capture.batch import Batch
from meshwright.capture.results import Withheld, result_tensors
from meshwright.errors import UsageError
from meshwright.ir.program import Role
from meshwright.training.eager_runner import EagerRunner
from meshwright.training.fallback import Fallback
from meshwright.training.step_cache import CachedStep, Stash


class Rerun:
    """What it takes to repeat one call."""

    def __init__(
        self,
        eager: EagerRunner,
        fallback: Fallback,
        model: nn.Module,
        step: CachedStep,
        batch: Batch,
        kind: Hashable,
    ) -> None:
        self._eager, self._fallback, self._model = eager, fallback, model
        self._step, self._batch, self._kind = step, batch, kind
        self.has_side_effects = step.is_random or step.writes
        device = eager.device.type
        self._has_grad, self._autocast = (
            torch.is_grad_enabled(),
            (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)),
        )

    def gradients(self, cotangents: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the gradients of the call's inputs, by key, in a form that can be differentiated again."""
        # Fresh views, so that no hook of an input runs twice, and no path between two inputs counts twice.
        sources = {key: x.view_as(x) for key, x in inputs.items() if x.requires_grad}
        tensors = {name: sources.get(Role.BATCH.key(name), x) for name, x in self._batch.tensors.items()}
        result = self._run("A second derivative is taken, with create_graph=True.", tensors, sources)
        outputs = result_tensors(result)
        roots, seeds = [outputs[name] for name in cotangents], list(cotangents.values())
        found = torch.autograd.grad(
            roots, list(sources.values()), seeds, create_graph=True, allow_unused=True
        )
        return {key: grad for key, grad in zip(sources, found) if grad is not None}

    def take_stashes(self) -> None:
        """Makes a use of a tensor that forward leaves in an attribute compute it for this call."""
        if not self._step.trace.stashes:
            return
        self._versions = self._current_versions()
        for place in self._step.trace.stashes:
            if isinstance(stash := place.get(), Stash):
                stash.compute = functools.partial(self._stashed, place)

    def _stashed(self, place: Any) -> Any:
        if isinstance(place.get(), Withheld):
            need = f"The script uses the tensor that forward leaves in {place.key!r}."
            if self._versions != self._current_versions():
                raise UsageError(f"{need} The weights have changed since. Return it, or pass eager=True.")
            self._run(need, self._batch.tensors, {})
        return place.get()

    def _current_versions(self) -> list[int]:
        tensors = [*self._step.state.values(), *self._batch.tensors.values()]
        return [internals.writes_to(x) for x in tensors if not x.is_inference()]

    def _run(self, need: str, tensors: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> Any:
        step = self._step
        if not self._fallback.is_allowed:
            raise UsageError(f"{need} A captured step cannot give that, so drop eager=False.")
        if self.has_side_effects or not (step.snapshot.is_current() and step.settings.is_current()):
            raise UsageError(
                f"{need} A captured step cannot give that, and this call cannot be repeated: it draws random "
                "numbers or writes to buffers, or the model has changed since. Pass eager=True."
            )
        self._fallback.run_eagerly(self._kind, need)
        with torch.set_grad_enabled(self._has_grad), torch.autocast(self._eager.device.type, *self._autocast):
            return self._batch.call(
                lambda *args, **kwargs: self._eager.call(self._model, args, kwargs, sources), tensors
            )
