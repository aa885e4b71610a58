"""The torch calls that one block makes, noted down so that another block can be checked against them."""

import abc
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
    """A block does not do what the one before it did."""


class Ghost(TracedTensor):
    """Stands for a tensor inside a block that is played back. It is of no capture, so any op on it raises."""

    recorder: Any = None

    @classmethod
    def like(cls, tensor: TracedTensor) -> "Ghost":
        form, recorder = tensor.form, tensor.recorder
        ghost = internals.stand_in(cls, form.shape, form.strides, form.type.dtype, recorder.device)
        recorder.shapes.adopt(ghost, recorder.device)
        return ghost


@dataclass(frozen=True, slots=True)
class _Numbered:
    """A tensor, by its place among the block's own and then the results of its calls."""

    number: int


class _Listener(TorchFunctionMode, abc.ABC):
    def __init__(self, recorder: Recorder, numbers: dict[int, _Numbered]) -> None:
        super().__init__()
        self._recorder, self._numbers = recorder, numbers
        self._device, self._progress = recorder.device.type, self._count()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A call on a tensor from elsewhere, as a cache makes, is left off the tape. It had better add no op.
        if args and isinstance(args[0], TracedTensor) and id(args[0]) not in self._numbers:
            return func(*args, **(kwargs or {}))
        return self._hear(func, args, kwargs or {})

    @abc.abstractmethod
    def _hear(self, func: Any, args: Any, kwargs: Any) -> Any: ...

    def _count(self) -> tuple[int, int]:
        """Between calls neither may grow, since a tape would not hold what was added."""
        return len(self._recorder.graph.ops), internals.next_autograd_id()

    def _key(self, func: Any, args: Any, kwargs: Any) -> Any:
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
    """While it is entered, calls run as usual and are noted. `own` are the block's tensors."""

    def __init__(self, recorder: Recorder, own: Sequence[TracedTensor]) -> None:
        super().__init__(recorder, _numbered(own))
        self.tensors = list(own)
        self.calls: list[tuple[Any, Any]] = []
        self.is_whole = True  # Whether the block did nothing that these calls do not show.

    def _hear(self, func: Any, args: Any, kwargs: Any) -> Any:
        given = leaves([args, list(kwargs.values())])
        is_foreign = any(isinstance(x, TracedTensor) and id(x) not in self._numbers for x in given)
        self.is_whole &= not is_foreign and self._count() == self._progress
        key = self._key(func, args, kwargs)
        result = func(*args, **kwargs)
        # Anything else, such as a node of autograd, would let a repeat reach into this block.
        is_plain = all(isinstance(x, _PLAIN) for x in internals.pytree.tree_leaves(result))
        self.is_whole &= is_plain and not internals.has_saved_tensor_hooks()
        self.calls.append((key, _mapped(TracedTensor, self._note, result)))
        self._progress = self._count()
        return result

    def _note(self, tensor: TracedTensor) -> _Numbered:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = _Numbered(len(self.tensors))
            self.tensors.append(tensor)
        return self._numbers[id(tensor)]

    def end(self, returned: list[Any]) -> None:
        self._hear(_returning, (returned,), {})


class Playback(_Listener):
    """While it is entered, no call runs. Each must be the tape's next, and is answered from the tape.

    `tensors` stand for the tape's: this block's own, and then ghosts.
    """

    def __init__(self, recorder: Recorder, tape: Tape, tensors: Sequence[TracedTensor]) -> None:
        super().__init__(recorder, _numbered(tensors))
        self._tensors, self._calls = tensors, iter(tape.calls)

    def _hear(self, func: Any, args: Any, kwargs: Any) -> Any:
        key, result = next(self._calls, (None, None))
        if key != self._key(func, args, kwargs):
            self._calls = iter(())  # The model may catch the exception.
            raise Diverged
        return _mapped(_Numbered, lambda noted: self._tensors[noted.number], result)

    def end(self, returned: list[Any]) -> None:
        self._hear(_returning, (returned,), {})
        if self._count() != self._progress:
            raise Diverged


def as_one_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """For our own functions that add ops by themselves: a tape then holds them as it does torch's."""
    return torch.overrides.wrap_torch_function(lambda *args, **kwargs: args)(function)


def _returning(returned: list[Any]) -> None:
    """The last call on each tape."""


def _mapped(kind: type, function: Callable[[Any], Any], result: Any) -> Any:
    if type(result) is torch.Size or not isinstance(result, tuple | list):
        return function(result) if isinstance(result, kind) else result
    return internals.pytree.tree_map_only(kind, function, result)


def _numbered(tensors: Sequence[TracedTensor]) -> dict[int, _Numbered]:
    return {id(item): _Numbered(number) for number, item in enumerate(tensors)}
