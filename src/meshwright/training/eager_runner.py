"""Runs calls op by op: those of a model that is not captured, and those of a split model's submodules."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import torch_internals as internals
from meshwright.capture.python_state import GeneratorStates
from meshwright.data.lazy_batch import for_runtime
from meshwright.distributed.checksums import checksum
from meshwright.distributed.job import gather_numbers
from meshwright.distributed.process_group import all_gather_object
from meshwright.runtime.eager.distribution import context_of
from meshwright.runtime.eager.tensor import ShardedTensor, prepare_torch
from meshwright.runtime.eager_executor.executor import EagerExecutor
from meshwright.runtime.eager_executor.settings import EagerSettings
from meshwright.training.agreement import FORWARD, check_same_call, read_on_host
from meshwright.training.sharded_state import ShardedState
from meshwright.training.weight_replicas import WeightReplicas
from meshwright.trees import map_nested, named_tensors

_PLAIN = (bool, int, float, str, type(None))


class EagerRunner:
    """Checks that the ranks make the same call, gives them the same random numbers, and runs the executor."""

    def __init__(self, state: ShardedState, settings: EagerSettings, replicas: WeightReplicas) -> None:
        self.settings, self._state, self._replicas = settings, state, replicas
        self.device = state.rank.device
        context = context_of(state.rank.mesh, state.rank.number)
        self._executor = EagerExecutor(state.module, context, settings, for_runtime)
        self._paths = {module: path for path, module in state.module.named_modules()}
        self._is_split, self._is_paused = state.is_split, False
        self._methods = 0  # How many calls of the model's methods are under way.
        self._own_generators: GeneratorStates | None = None  # Set while this rank uses rank 0's.
        if self._is_split or settings.hints or settings.recomputed:
            for module in self._paths:
                internals.intercept_calls(module, _Interceptor(self, module))

    def call(
        self, module: nn.Module, args: Any, kwargs: dict[str, Any], sources: Mapping[str, Tensor] = {}
    ) -> Any:
        """Calls the model or one of its modules. All ranks pass the same global batch.

        `sources` are views of parameters, by name, that get the gradients in their place.
        """
        prepare_torch()
        scale = self._state.loss_scale
        try:
            if len(self._state.rank.mesh) > 1:
                self._agree_on_call(module, args, kwargs)
            return self._executor.call(module, args, kwargs, None if scale is None else scale.value, sources)
        finally:
            self._release_generators()

    def call_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs any call of one of the model's modules. Only one that reads split weights needs all ranks."""
        if self._executor.is_running:
            return self._executor.call_inner(module, args, kwargs)
        if self._is_paused or not self._is_split or next(module.parameters(), None) is None:
            return internals.plain_call(module)(*args, **kwargs)
        return self.call(module, args, kwargs)

    def method(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a method such as `generate`, so that its calls of modules share their gathered weights."""

        @functools.wraps(method)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            self._methods += 1
            try:
                with self._executor.sharing_weights():
                    return method(*args, **kwargs)
            finally:
                self._methods -= 1
                self._release_generators()

        return wrapped

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A context in which calls of modules are left alone, as capture needs."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _agree_on_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Raises unless all ranks pass the same arguments, and takes rank 0's generators if they differ."""
        rank, path = self._state.rank, self._paths[module]
        described: list[Any] = []
        map_nested(
            lambda name, x: described.append((name, x if isinstance(x, _PLAIN) else None)), (args, kwargs)
        )
        tensors = [x for x in named_tensors((args, kwargs)).values() if not isinstance(x, ShardedTensor)]
        contents, _ = read_on_host(repr(sorted(described, key=lambda pair: pair[0])), tensors, {})
        self._replicas.queue_check()
        own = GeneratorStates.now(rank.device)
        mode = zlib.crc32(repr((module.training, torch.is_grad_enabled())).encode())
        numbers = gather_numbers(
            rank, [contents, mode, _checksum_of(own)], f"the call of {path}" if path else FORWARD
        )
        batches, modes, generators = map(list, zip(*numbers))
        check_same_call(batches, modes)
        if len(set(generators)) > 1:
            first = all_gather_object(own if rank.number == 0 else None, len(generators))[0]
            if generators[rank.number] != generators[0]:
                self._own_generators = self._own_generators or own
                first.restore(rank.device)

    def _release_generators(self) -> None:
        """Gives this rank its own generators back, unless a method that may sample is still under way."""
        if self._own_generators is not None and not self._methods:
            self._own_generators.restore(self._state.rank.device)
            self._own_generators = None


def _checksum_of(states: GeneratorStates) -> int:
    words = repr((hash(states.python[1]), states.python[2], zlib.crc32(states.numpy[1]), states.numpy[2:]))
    tensors: list[Tensor] = [states.cpu] if states.gpu is None else [states.cpu, states.gpu]
    return checksum(words, tensors)


class _Interceptor:
    """What a module of a parallel model calls in place of its own `forward` and hooks."""

    def __init__(self, runner: EagerRunner, module: nn.Module) -> None:
        self._runner, self._module = runner, module

    @internals.never_traced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._runner.call_module(self._module, args, kwargs)

    def __reduce__(self) -> Any:
        """Makes a copy of it None, since a copy of the module is not part of this model."""
        return type(None), ()
