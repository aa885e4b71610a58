"""Captures the rest of a model around the modules that cannot be captured.

A call that runs op by op shows what each module takes and returns. The next capture then replaces the module
in which it fails by one op, and tries again, until it succeeds or nothing smaller than the model is left.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from meshwright import torch_internals as internals
from meshwright.capture.eager_modules import (
    ExampleCall,
    may_be_recomputed,
    record_call,
    recorder_in,
    signature_of,
)
from meshwright.capture.functionalize import Alias
from meshwright.capture.guards.attributes import Snapshot
from meshwright.capture.guards.carried_state import python_randomness
from meshwright.capture.recorder import TracedTensor
from meshwright.errors import CaptureError
from meshwright.runtime.eager.tensor import ShardedTensor, write_count
from meshwright.trees import named_tensors

Result = TypeVar("Result")

_MAX_CAPTURES = 12


class PartialCapture:
    """Knows, for each kind of call, which modules of a model run eagerly inside its compiled step."""

    def __init__(self, model: nn.Module, batch_axes: tuple[str, ...]) -> None:
        self._model, self._batch_axes = model, batch_axes
        self._paths = {module: path for path, module in model.named_modules()}
        # By kind of call, and then by a module's path and the signature of its arguments.
        self.examples: dict[Hashable, dict[tuple[str, str | None], ExampleCall | None]] = {}
        self._eager: dict[Hashable, set[str]] = defaultdict(set)
        self._noted: dict[tuple[str, str | None], ExampleCall | None] | None = None
        self._kind: Hashable = None  # Of the call that is being captured.
        self._writes: dict[Alias, int] = {}  # To each tensor that an eager module has taken or returned.

    @contextlib.contextmanager
    def taking_examples(self, kind: Hashable) -> Iterator[None]:
        """A context for an eager call. Its examples are kept, unless it changes the model's attributes."""
        before, self._noted = Snapshot(self._model), {}
        try:
            yield
            if before.is_current():
                self.examples[kind] = self._noted
        finally:
            self._noted = None

    def observe(self, module: nn.Module, arguments: Any, run: Callable[[], Result]) -> Result:
        """Runs a module within an eager call, and notes it as an example if those are being taken."""
        if self._noted is None:
            return run()
        noted, before = self._noted, argument_versions(arguments)
        result, key = run(), (self._paths[module], signature_of(arguments))
        is_usable = (
            key[1] is not None and argument_versions(arguments) == before and noted.get(key, True) is not None
        )
        noted[key] = ExampleCall.of(arguments, result, self._has_split_rows) if is_usable else None
        return result

    def _has_split_rows(self, x: Tensor) -> bool:
        dims = x.shard.distribution.layout.dims if isinstance(x, ShardedTensor) else ()
        return any(cut.axis in self._batch_axes for cuts in dims[:1] for cut in cuts)

    def capturing(self, kind: Hashable, capture: Callable[[], Result]) -> Result:
        """Returns `capture()`, with as few modules left to run eagerly as it takes."""
        self._kind = kind
        for _ in range(_MAX_CAPTURES):
            self._writes.clear()
            try:
                return capture()
            except CaptureError as error:
                path = getattr(error.__cause__, "module_path", "")
                if kind not in self.examples or not path or path in self._eager[kind]:
                    raise
                self._leave_eager(self._eager[kind], path)
        self._writes.clear()
        return capture()

    def _leave_eager(self, eager: set[str], path: str) -> None:
        """Adds a module. Once it has failed in two layers, it is taken to fail in all."""
        eager.add(path)
        if sum(_in_any_layer(other) == _in_any_layer(path) for other in eager) > 1:
            eager.update(
                other for other in self._paths.values() if _in_any_layer(other) == _in_any_layer(path)
            )

    def trace(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls a module during capture. An error is marked with the innermost module that it comes from."""
        path, examples = self._paths[module], self.examples.get(self._kind)
        if examples is None:
            return internals.plain_call(module)(*args, **kwargs)
        if path in self._eager[self._kind]:
            return self._as_one_op(module, examples.get((path, signature_of((args, kwargs)))), (args, kwargs))
        try:
            before, result = python_randomness(), internals.plain_call(module)(*args, **kwargs)
            if python_randomness() != before:
                raise CaptureError(f"{path or 'The model'} draws from Python's or NumPy's random generator.")
            if any(alias.writes != count for alias, count in self._writes.items()):
                # The step has copies, where the module may have returned its very argument.
                raise CaptureError(
                    f"{path or 'The model'} writes to a tensor of a module that runs op by op."
                )
        except Exception as error:
            vars(error).setdefault("module_path", path)
            raise
        return result

    def _as_one_op(self, module: nn.Module, example: ExampleCall | None, arguments: Any) -> Any:
        """Records an eager call of a module. If that is not possible, its caller is tried next."""
        path, recorder = self._paths[module], recorder_in(arguments)
        if example is None or recorder is None or may_be_recomputed() or recorder.has_changed_state():
            raise CaptureError(f"{path} cannot run as one op of a step.")
        result = record_call(path, example, arguments, self._batch_axes, recorder)
        for x in named_tensors((arguments, result)).values():
            if isinstance(x, TracedTensor):
                self._writes.setdefault(x.alias.root, x.alias.root.writes)
        return result


def _in_any_layer(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path, count=1)


def argument_versions(arguments: Any) -> list[Any]:
    """Returns values that change if a module writes to its arguments, or to the containers among them."""
    tensors = named_tensors(arguments).values()
    return [signature_of(arguments), *map(id, tensors), *map(write_count, tensors)]
