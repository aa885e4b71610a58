"""Runs one call of a parallel model, compiled or eagerly, and connects it to autograd."""

import contextlib
import dataclasses
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from meshwright import torch_internals as internals
from meshwright.capture.failures import ModelError
from meshwright.data.lazy_batch import Demand, for_runtime
from meshwright.errors import EagerWarning, UsageError
from meshwright.ir.layout import Layout, cuts_over
from meshwright.ir.sizes import Bindings
from meshwright.runtime.eager.lost_aliases import warn_of_lost_writes
from meshwright.runtime.eager.tensor import ShardedTensor
from meshwright.runtime.executable import ForwardRun
from meshwright.runtime.split_outputs import as_sharded
from meshwright.training.backward import BackwardLink
from meshwright.training.call_choice import CallChooser, CompiledCall, EagerCall
from meshwright.training.eager_runner import EagerRunner
from meshwright.training.fallback import Fallback, Way
from meshwright.training.module_calls import ModuleCalls
from meshwright.training.rerun import Rerun
from meshwright.training.sharded_state import ShardedState
from meshwright.training.step_cache import CachedStep, StepCache
from meshwright.training.weight_replicas import WeightReplicas, read_buffers
from meshwright.trees import map_nested, named_tensors


class StepRunner:
    """The forward of a `ParallelModule`, or of its submodule at `path`."""

    def __init__(
        self,
        state: ShardedState,
        step_cache: StepCache,
        eager: EagerRunner,
        replicas: WeightReplicas,
        fallback: Fallback,
        path: str = "",
    ) -> None:
        self._module = state.module.get_submodule(path)
        self._gathers = eager.settings.gathers_outputs or bool(path)
        self._state, self._rank, self.step_cache = state, state.rank, step_cache
        self._eager, self._fallback = eager, fallback
        self._chooser = CallChooser(state, step_cache, eager, replicas, fallback, path)
        self._has_peers, self._is_split = len(state.rank.mesh) > 1, state.is_split

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a call by its compiled step, or eagerly if it has none, and returns the model's result."""
        if self._is_split:
            warn_of_lost_writes()
        if self._fallback.is_always:
            return self._call_eagerly(args, kwargs)
        if self._is_split or not self._gathers:
            args, kwargs = _with_full_tensors((args, kwargs))
        call = self._chooser.agree_on_call(args, kwargs)
        if isinstance(call, EagerCall):
            return self._run_eagerly(call, args, kwargs)
        if not call.step.calls_modules:
            inputs = self._chooser.inputs(call.step, call.batch)
            return self._finish(
                call, inputs, self._run(call.step, {**inputs, **call.on_host}, call.sizes, call.seed)
            )
        return self._run_with_modules(call)

    def _call_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._eager.call(self._module, args, kwargs, gathers=self._gathers)

    def _run_eagerly(self, call: EagerCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model, partial = self._state.module, self._eager.partial
        is_example = call.way is Way.EXAMPLE and (model.training or not torch.is_grad_enabled())
        if is_example:
            self._eager.intercept_modules()
        try:
            with partial.taking_examples(call.kind) if is_example else contextlib.nullcontext():
                result = self._call_eagerly(args, kwargs)
        except Exception as error:
            if isinstance(call.failure, ModelError):  # The model itself cannot take this batch.
                raise call.failure from error
            raise
        self._fallback.warn(None if call.failure is None else str(call.failure))
        if is_example and call.kind in partial.examples:
            self._fallback.has_example(call.kind)
        elif call.way is not Way.ONCE:
            self._fallback.run_eagerly(call.kind)
        return result

    def _run_with_modules(self, call: CompiledCall) -> Any:
        """Runs a step that calls some modules eagerly. If they surprise it, the whole call runs eagerly."""
        step, inputs, kind = (
            call.step,
            self._chooser.inputs(call.step, call.batch),
            self._chooser.kind(call.batch),
        )
        with self._eager.same_generators():
            modules = ModuleCalls(self._state, self._eager, self._eager.partial.examples[kind])
            with modules.running():
                run = self._run(step, {**inputs, **call.on_host}, call.sizes, call.seed)
            keys = {*read_buffers(step.trace.program), *run.updates} & step.state.keys()
            shares_buffers = modules.uses_any(step.state[key] for key in keys)
            if modules.mismatch is None and (
                shares_buffers or not (step.snapshot.is_current() and step.settings.is_current())
            ):
                modules.mismatch = (
                    "A module that runs op by op changes state that the rest of the model may read."
                )
            if modules.mismatch is None:
                return self._finish(call, inputs, run, modules)
            del run
            step.snapshot.restore()
            modules.undo()
            self._give_up_on_parts(kind, modules.mismatch)
            return self._call_eagerly(call.batch.args, dict(call.batch.kwargs))

    def _give_up_on_parts(self, kind: Hashable, reason: str) -> None:
        warnings.warn(f"{reason} So from now on, all of the model runs op by op.", EagerWarning, stacklevel=1)
        self._fallback.run_eagerly(kind)

    def _link_with_modules(self, link: BackwardLink, modules: ModuleCalls, kind: Hashable) -> BackwardLink:
        """Returns the link of a step, extended to the parameters of the modules that the step has called."""

        def gradients(cotangents: dict[str, Tensor], keep: bool) -> dict[str, Tensor]:
            with modules.running():
                found = link.gradients(cotangents, keep)
            if not keep:
                modules.release()
            if modules.has_dropped_gradient and self._fallback.way(kind) is not Way.EAGER:
                reason = (
                    "A module has ignored an input, so a weight may have got zeros for a gradient of None."
                )
                self._give_up_on_parts(kind, reason)
            return found

        link.rerun.has_side_effects |= modules.has_side_effects
        trained = link.trained | modules.parameters.keys()
        return dataclasses.replace(
            link, trained=trained, gradients=gradients, other_gradients=modules.gradients
        )

    def _finish(
        self,
        call: CompiledCall,
        inputs: dict[str, Tensor],
        run: ForwardRun,
        modules: ModuleCalls | None = None,
    ) -> Any:
        """Applies a step's writes to buffers, connects it to autograd, and returns the model's result."""
        step, kind = call.step, self._chooser.kind(call.batch)
        outputs, updates = run.outputs, run.updates
        run.outputs, run.updates = {}, {}
        for name, value in step.split_outputs.items():
            outputs[name] = as_sharded(outputs[name], value, self._rank, call.sizes)
        with torch.no_grad():
            internals.copy_each([internals.local_part(inputs[key]) for key in updates], [*updates.values()])
            for key in updates:  # For a sharded buffer, the step has written to a gathered copy.
                if isinstance(step.state.get(key), ShardedTensor) and step.state[key] is not inputs[key]:
                    step.state[key].copy_(inputs[key])
        rerun = Rerun(self._eager, self._fallback, self._module, step, call.batch, kind)
        rerun.take_stashes()
        if call.deferred is not None:
            outputs = self._tie_to_deferred(outputs, call, rerun)
        elif step.trained:
            link = BackwardLink.of_run(step, run, rerun)
            link = link if modules is None else self._link_with_modules(link, modules, kind)
            outputs = link.tie(outputs, inputs, self._has_peers)
        return step.trace.template.fill(outputs, call.sizes)

    def demand(self, batch_size: int) -> Demand | None:
        """Returns the rows of a batch of this size that each rank is likeliest to need, if that is known."""
        if (demand := self.step_cache.demand(batch_size)) is not None or self._fallback.is_captured:
            return demand
        rows = Layout((cuts_over(self._eager.settings.batch_axes, 1, batch_size, self._rank.mesh),))
        return Demand(batch_size, None, {self._rank.pp_rank: frozenset([(batch_size, rows)])})

    def _run(self, step: CachedStep, inputs: Mapping[str, Tensor], sizes: Bindings, seed: int) -> ForwardRun:
        local = {key: for_runtime(tensor) for key, tensor in inputs.items()}
        return step.executable.forward(self._rank, local, sizes, seed)

    def _tie_to_deferred(
        self, outputs: dict[str, Tensor], call: CompiledCall, rerun: Rerun
    ) -> dict[str, Tensor]:
        """Attaches the outputs of a call in eval mode to autograd.

        An evaluation saves no activations. If a backward comes after all, it runs the training step's forward
        first.
        """
        deferred = call.deferred
        inputs = self._chooser.inputs(deferred[0] if isinstance(deferred, tuple) else call.step, call.batch)

        def gradients(cotangents: dict[str, Tensor], keep: bool) -> dict[str, Tensor]:
            if not isinstance(deferred, tuple):
                raise UsageError(f"This call in eval() mode has no backward. {deferred}")
            step, sizes = deferred
            for name in cotangents.keys() - step.returned:
                raise UsageError(
                    f"Backward came through {name!r}, which has a gradient only if it is among the outputs. "
                    f"Pass outputs=[{name.split('.')[0]!r}] to mw.parallelize or mw.plan."
                )
            warnings.warn(
                "Training in eval() mode, as from_pretrained leaves a model, gathers every output and runs "
                "forward twice. Call model.train(), and eval() on any modules that need it.",
                stacklevel=1,
            )
            used = {name: x for name, x in cotangents.items() if name in step.executable.differentiable}
            return step.executable.backward(self._run(step, inputs, sizes, 0), used) if used else {}

        differentiable = frozenset(
            name for name, x in outputs.items() if x.is_floating_point() or x.is_complex()
        )
        trained = frozenset(key for key, x in inputs.items() if x.requires_grad)
        if isinstance(deferred, tuple):
            trained = deferred[0].trained
            differentiable -= deferred[0].returned - deferred[0].executable.differentiable
        return BackwardLink(differentiable, trained, frozenset(inputs), gradients, rerun).tie(
            outputs, inputs, self._has_peers
        )


def _with_full_tensors(arguments: Any) -> Any:
    """Returns a call's arguments with each sharded tensor gathered, such as looked-up embeddings."""
    if not any(isinstance(x, ShardedTensor) for x in named_tensors(arguments).values()):
        return arguments
    return map_nested(lambda _, x: x.full_tensor() if isinstance(x, ShardedTensor) else x, arguments)
