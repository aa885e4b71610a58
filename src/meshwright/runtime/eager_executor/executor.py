"""`EagerExecutor`, which runs a model's unmodified Python on split tensors, op by op."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import torch_internals as internals
from meshwright.capture.results import returned_names
from meshwright.errors import UsageError
from meshwright.runtime.eager.distribution import MeshContext, distribution_of
from meshwright.runtime.eager.executor_state import ExecutorState
from meshwright.runtime.eager.tensor import ShardedTensor, full_values
from meshwright.runtime.eager_executor.averaging import Averaging
from meshwright.runtime.eager_executor.boundary import Boundary, check_all_leaves_unscaled
from meshwright.runtime.eager_executor.environment import in_model
from meshwright.runtime.eager_executor.gradients import weights_in_use
from meshwright.runtime.eager_executor.recompute import Recomputer, can_recompute
from meshwright.runtime.eager_executor.settings import EagerSettings
from meshwright.runtime.eager_executor.units import Unit, Weight, units_of
from meshwright.runtime.eager_executor.weights import Gatherer, successors_in_order
from meshwright.trees import named_tensors

_CHECKED_CALLS = (1, 4, 16, 64)  # These compare every plain operand between the ranks.


@dataclass(eq=False)
class _Call:
    """The weights that stand for the parameters in one call, or in several that share them."""

    gatherer: Gatherer
    tensors: dict[Weight, Tensor]


class EagerExecutor:
    """Runs a model, or any of its modules, as one device would. All ranks make the same calls.

    While it runs, each call of a module inside must go through `call_inner`.
    """

    def __init__(
        self,
        model: nn.Module,
        context: MeshContext,
        settings: EagerSettings,
        readable: Callable[[Tensor], Any] = Tensor.detach,
    ) -> None:
        """`readable` turns a tensor of the batch into something that can be indexed for a rank's rows."""
        self._readable = readable
        self._model, self._context, self._settings = model, context, settings
        self.state = ExecutorState(settings.draws_locally, settings.has_loss_scale, settings.per_rank)
        self.averaging: Averaging | None = None  # How the next call's gradients are averaged over replicas.
        self._paths = {module: path for path, module in model.named_modules()}
        self._calls, self._active = 0, list[_Call]()
        self._shared: list[_Call | None] = []  # One entry while `sharing_weights` is open.
        self._recomputer = Recomputer()
        self._versions: list[Any] = []
        self._by_module: dict[nn.Module, list[Unit]] = {}

    @property
    def is_running(self) -> bool:
        return bool(self._active)

    @functools.cached_property
    def _units(self) -> list[Unit]:
        settings, shapes = (
            self._settings,
            {name: tuple(p.shape) for name, p in self._model.named_parameters()},
        )
        stored, in_use = (
            {
                name: distribution_of(self._context, shapes[name], layouts[name], settings.pp_ranks[name])
                for name in shapes
            }
            for layouts in (settings.stored, settings.in_use)
        )
        return units_of(self._model, stored, in_use)

    @functools.cached_property
    def _successors(self) -> Any:
        return successors_in_order(self._units)

    def call(
        self,
        module: nn.Module,
        args: Any,
        kwargs: dict[str, Any],
        loss_scale: Tensor | None = None,
        sources: Mapping[str, Tensor] = {},
        gathers: bool = True,
    ) -> Any:
        """Calls a module on the global batch, and returns its result.

        With `gathers`, the tensors in it are gathered. A training call of the whole model withholds its large
        outputs. `sources` are views of parameters, by name, that get the gradients in their place.
        """
        boundary = Boundary(self._context, self.state, self._settings.batch_axes, loss_scale, self._readable)
        args, kwargs = boundary.split((args, kwargs))
        device, dtype = self._context.connected().rank.device, self._settings.compute_dtype
        autocast = torch.autocast(device.type, dtype) if dtype else contextlib.nullcontext()
        with self.running(module, loss_scale, sources), autocast:
            result = self.call_inner(module, args, kwargs)
            boundary.write_back()
            is_training = module is self._model and module.training and torch.is_grad_enabled()
            names = returned_names(named_tensors(result), self._settings.outputs, is_training)
            if loss_scale is not None and self.state.checks_operands:
                check_all_leaves_unscaled(named_tensors(result).values())
            return boundary.outputs(result, names, gathers)

    @contextlib.contextmanager
    def running(
        self, module: nn.Module, loss_scale: Tensor | None, sources: Mapping[str, Tensor]
    ) -> Iterator[None]:
        """A context for one call of a module, in which its weights in use stand for its parameters."""
        self._calls += 1
        self.state.checks_operands = self._calls in _CHECKED_CALLS
        call = self._prepare(module, loss_scale, sources)
        try:
            with self._inside(call):
                yield
                self._gather_buffers(module)
        finally:
            call.gatherer.end_forward()
            if not torch.is_grad_enabled() and call not in self._shared:
                call.gatherer.free_all()

    def trained_in(self, module: nn.Module) -> dict[str, Tensor]:
        """Returns, by name, the parameters that a call of a module may give gradients to."""
        weights = (weight for unit in self._units_of(module) for weight in unit)
        return {weight.name: weight.parameter for weight in weights if weight.parameter.requires_grad}

    def _units_of(self, module: nn.Module) -> list[Unit]:
        if module not in self._by_module:
            own = set(map(id, module.parameters()))
            self._by_module[module] = [
                unit for unit in self._units if any(id(each.parameter) in own for each in unit)
            ]
        return self._by_module[module]

    def call_inner(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls a module during a call of the model, with the plan's recomputation and hint for it."""
        path, run = self._paths.get(module, ""), internals.plain_call(module)
        if path in self._settings.recomputed and torch.is_grad_enabled() and can_recompute(module):
            result = self._recomputer.call(path, module, run, args, kwargs)
        else:
            result = run(*args, **kwargs)
        if path in self._settings.hints:
            first, spec = next(iter(named_tensors(result).values()), None), self._settings.hints[path]
            if isinstance(first, ShardedTensor) and first.ndim == len(spec):
                first.take_hint(spec)
        return result

    @contextlib.contextmanager
    def sharing_weights(self) -> Iterator[None]:
        """A context in which calls under `no_grad` gather each weight only once, if all of them fit."""
        self._shared.append(None)
        try:
            yield
        finally:
            if call := self._shared.pop():
                call.gatherer.free_all()

    def _prepare(self, module: nn.Module, loss_scale: Tensor | None, sources: Mapping[str, Tensor]) -> _Call:
        """Returns the weights for a call of a module."""
        settings = self._settings
        if not self._shared or torch.is_grad_enabled():
            units = self._units_of(module)
            keeps = settings.keeps_for_backward and torch.is_grad_enabled()
            gatherer = Gatherer(self.state, self._successors, settings.compute_dtype, keeps)
            return _Call(gatherer, weights_in_use(units, gatherer, loss_scale, sources, self.averaging))
        versions = [version_of(weight.parameter) for unit in self._units for weight in unit]
        if (call := self._shared[-1]) is None or versions != self._versions:
            gatherer = Gatherer(self.state, self._successors, settings.compute_dtype, self._all_weights_fit())
            call = self._shared[-1] = _Call(gatherer, weights_in_use(self._units, gatherer, None, {}))
            self._versions = versions
        return call

    def _all_weights_fit(self) -> bool:
        """Whether the gathered weights take at most half of the free memory. The rest is for a KV cache."""
        mesh, dtype = self._context.mesh, self._settings.compute_dtype
        by_pp_rank = [0.0] * mesh.pp_size
        for weight in (weight for unit in self._units for weight in unit):
            shards = mesh.size(*axes) if (axes := weight.in_use.layout.cut_axes) else 1
            for pp_rank in weight.in_use.holders:
                by_pp_rank[pp_rank] += weight.in_use.numel * weight.dtype_in_use(dtype).itemsize / shards
        return max(by_pp_rank) <= self._settings.room / 2

    @contextlib.contextmanager
    def _inside(self, call: _Call) -> Iterator[None]:
        """Puts a call's weights in place of the parameters, unless they are there already."""
        if self._active and self._active[-1] is call:
            yield
            return
        swapped = _swap_in(call.tensors, self._active[-1].tensors if self._active else {})
        self._active.append(call)
        self.state.depth += 1
        try:
            with in_model(self._context.connected().rank.device, functools.partial(self._inside, call)):
                yield
        finally:
            self.state.depth -= 1
            self._active.pop()
            _swap_back(swapped)

    def _gather_buffers(self, module: nn.Module) -> None:
        """Replaces each buffer that forward has assigned by a plain tensor, since all ranks store buffers."""
        for each in module.modules():
            buffers = internals.tensor_tables(each)[1]
            for name, buffer in buffers.items():
                if isinstance(buffer, ShardedTensor):
                    keeps_graph = buffer.requires_grad and torch.is_grad_enabled()
                    buffers[name] = buffer.full_tensor() if keeps_graph else full_values(buffer, name).clone()


def version_of(parameter: Tensor) -> Any:
    """Returns a value that changes when a parameter is written to, or given other memory."""
    if isinstance(parameter, ShardedTensor):
        return parameter.shard.memory, parameter.shard.memory.writes, parameter.requires_grad
    return parameter.data_ptr(), internals.writes_to(parameter), parameter.requires_grad


_Swap = tuple[Any, Any, Tensor, Tensor, str]  # A container, a key, the old and new tensors, and their name.


def _swap_in(tensors: Mapping[Weight, Tensor], outer: Mapping[Weight, Tensor]) -> Sequence[_Swap]:
    swapped = []
    for weight, tensor in tensors.items():
        old = outer.get(weight, weight.parameter)
        for place in weight.places:
            if place.get() is old:
                place.container[place.key] = tensor
                swapped.append((place.container, place.key, old, tensor, weight.name))
    return swapped


def _swap_back(swapped: Sequence[_Swap]) -> None:
    replaced = []
    for container, key, old, new, name in swapped:
        if isinstance(container, dict) and container.get(key) is not new:
            replaced.append(name)
        container[key] = old
    if replaced:
        raise UsageError(
            f"Forward replaces the parameter {replaced[0]}, which the optimizer would no longer train. "
            "Write to it in place, with copy_ under torch.no_grad()."
        )
