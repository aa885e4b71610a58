"""Records the torch calls that one block makes, so that another block can be checked against them."""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from meshwright import torch_internals as internals
from meshwright.capture.recorder import SYMBOLIC, Recorder, TracedTensor
from meshwright.ir.program import leaves

_SEQUENCES = (tuple, list, torch.Size)
_PLAIN = (
    type(None),
    int,
    float,
    str,
    torch.Tensor,
    torch.Size,
    torch.dtype,
    torch.device,
    torch.layout,
    *SYMBOLIC,
)


class Diverged(Exception):
    """A block cannot be copied from the earlier one that it resembles."""


class Ghost(TracedTensor):
    """A placeholder for an intermediate tensor during playback. It has no recorder, so any real op raises."""

    recorder: Any = None

    @classmethod
    def like(cls, tensor: TracedTensor) -> "Ghost":
        form, recorder = tensor.form, tensor.recorder
        ghost = internals.stand_in(cls, form.shape, form.strides, form.type.dtype, recorder.device)
        recorder.shapes.adopt(ghost, recorder.device)
        return ghost


@dataclass(frozen=True, slots=True)
class _Numbered:
    """A tensor on a tape, by its index: first the block's inputs and weights, then its calls' results."""

    number: int


_numbered_as = functools.cache(_Numbered)  # Keys compare faster if equal numbers are one object.


class _Listener(TorchFunctionMode, abc.ABC):
    """Base class of `Tape` and `Playback`: intercepts each torch call, and describes it by a key."""

    def __init__(self, recorder: Recorder, numbers: dict[int, _Numbered]) -> None:
        super().__init__()
        self._recorder, self._numbers = recorder, numbers
        self._device, self._progress = recorder.device.type, self._count()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A call on an outside tensor, such as a cache's, is not taped. `_count` shows if it adds an op.
        if args and isinstance(args[0], TracedTensor) and id(args[0]) not in self._numbers:
            return func(*args, **(kwargs or {}))
        return self._on_call(func, args, kwargs or {})

    @abc.abstractmethod
    def _on_call(self, func: Any, args: Any, kwargs: Any) -> Any: ...

    def _count(self) -> tuple[int, int]:
        """Counts the ops and autograd nodes so far. If they grow between calls, the tape has missed one."""
        return len(self._recorder.graph.ops), internals.next_autograd_id()

    def _key(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Returns a description of a call that is equal for the matching call of another block."""
        autocast = torch.is_autocast_enabled(self._device) and torch.get_autocast_dtype(self._device)
        modes = autocast, torch.is_inference_mode_enabled(), internals.has_saved_tensor_hooks()
        return func, modes, self._described(args), kwargs and self._described(list(kwargs.items()))

    def _described(self, item: Any) -> Any:
        if (number := self._numbers.get(id(item))) is not None:
            return number
        if type(item) in _SEQUENCES:
            return [self._described(member) for member in item]
        if type(item) is slice:
            return slice, self._described((item.start, item.stop, item.step))
        if isinstance(item, torch.Tensor):
            return type(item), id(item)
        if isinstance(item, nn.Module):  # The call may read any of its attributes.
            numbers = [x for module in item.modules() for x in vars(module).values() if type(x) is int]
            return type(item), self._described([*numbers, *item.parameters(), *item.buffers()])
        return type(item), internals.expression_of(item) if isinstance(item, SYMBOLIC) else item


class Tape(_Listener):
    """Runs torch calls as usual, and records them. `own` are the block's inputs, parameters and buffers."""

    def __init__(self, recorder: Recorder, own: Sequence[TracedTensor]) -> None:
        super().__init__(recorder, _numbered(own))
        self.tensors = list(own)
        self.calls: list[tuple[Any, Any]] = []
        self.is_complete = True  # Whether these calls show everything that the block did.

    def _on_call(self, func: Any, args: Any, kwargs: Any) -> Any:
        given = leaves([args, list(kwargs.values())])
        is_foreign = any(isinstance(x, TracedTensor) and id(x) not in self._numbers for x in given)
        self.is_complete &= not is_foreign and self._count() == self._progress
        key = self._key(func, args, kwargs)
        result = func(*args, **kwargs)
        # Anything else, such as a node of autograd, would let a repeat reach into this block.
        is_plain = all(isinstance(x, _PLAIN) for x in internals.pytree.tree_leaves(result))
        self.is_complete &= is_plain and not internals.has_saved_tensor_hooks()
        self.calls.append((key, _mapped(TracedTensor, self._note, result)))
        self._progress = self._count()
        return result

    def _note(self, tensor: TracedTensor) -> _Numbered:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = _numbered_as(len(self.tensors))
            self.tensors.append(tensor)
        return self._numbers[id(tensor)]

    def end(self, returned: list[Any]) -> None:
        """Records what the block returned."""
        self._on_call(_returning, (returned,), {})


class Playback(_Listener):
    """Answers each torch call from a tape without running it. Raises `Diverged` if it is not the next one.

    `tensors` stand for those of the tape: first this block's own, and then ghosts.
    """

    def __init__(self, recorder: Recorder, tape: Tape, tensors: Sequence[TracedTensor]) -> None:
        super().__init__(recorder, _numbered(tensors))
        self._tensors, self._calls = tensors, iter(tape.calls)

    def _on_call(self, func: Any, args: Any, kwargs: Any) -> Any:
        key, result = next(self._calls, (None, None))
        if key != self._key(func, args, kwargs):
            self._calls = iter(())  # The model may catch the exception.
            raise Diverged
        return _mapped(_Numbered, lambda noted: self._tensors[noted.number], result)

    def end(self, returned: list[Any]) -> None:
        """Raises `Diverged` unless the block returned what the tape did, and added no op of its own."""
        self._on_call(_returning, (returned,), {})
        if self._count() != self._progress:
            raise Diverged


def as_one_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function of ours that adds ops directly, so that a tape sees it as one torch call."""
    return torch.overrides.wrap_torch_function(lambda *args, **kwargs: args)(function)


def _returning(returned: list[Any]) -> None:
    """The last call on each tape."""


def _mapped(kind: type, function: Callable[[Any], Any], result: Any) -> Any:
    """Applies `function` to each instance of `kind` in a call's result."""
    if type(result) is torch.Size or not isinstance(result, tuple | list):
        return function(result) if isinstance(result, kind) else result
    return internals.pytree.tree_map_only(kind, function, result)


def _numbered(tensors: Sequence[TracedTensor]) -> dict[int, _Numbered]:
    return {id(item): _numbered_as(number) for number, item in enumerate(tensors)}
