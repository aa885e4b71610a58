"""Refuses a model that carries state between calls outside its buffers, since a program would freeze it."""

import random
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from meshwright.capture.guards.attributes import Place
from meshwright.capture.recorder import Recorder, TracedTensor
from meshwright.errors import CaptureError
from meshwright.files import bytes_of
from meshwright.ir.program import Op, Port, Role, Value, live_ops, map_leaves
from meshwright.torch_internals import without_modes

_RESIZING = (torch.ops.aten.expand.default, torch.ops.aten.reshape.default, torch.ops.aten.slice.Tensor)


@dataclass(frozen=True)
class ForwardCall:
    """What one traced call of forward read, computed and changed."""

    inputs: list[Port]
    ops: list[Op]
    results: dict[str, Value]  # Outputs and updates.
    changes: dict[str, Place]  # The attributes that it changed.
    left: dict[str, Value]  # The tensors in those attributes.


def python_randomness() -> Hashable:
    """Returns the state of Python's and NumPy's global random generators."""
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2]


def without_mirrors(changes: Mapping[str, Place]) -> dict[str, Place]:
    """Returns the changes without attributes that only refer to parameters, such as `nn.LSTM`'s flat list."""

    def is_mirror(item: Any) -> bool:
        if isinstance(item, list | tuple):
            return any(x is not None for x in item) and all(x is None or is_mirror(x) for x in item)
        return isinstance(item() if isinstance(item, weakref.ref) else item, torch.nn.Parameter)

    return {name: place for name, place in changes.items() if not is_mirror(place.get())}


def tensors_in(changes: Mapping[str, Place]) -> dict[str, Value]:
    """Returns the IR value of each changed attribute that now holds a traced tensor."""
    contents = {name: place.get() for name, place in changes.items() if isinstance(place.container, dict)}
    return {name: x.recorder.value_of(x) for name, x in contents.items() if isinstance(x, TracedTensor)}


def check_next_call(
    model: torch.nn.Module,
    recorder: Recorder,
    first: ForwardCall,
    call_again: Callable[[], ForwardCall],
    resolve: Callable[[Any], Any],
    outside: Callable[[], Sequence[object]],
) -> list[Place]:
    """Traces forward again, and raises `CaptureError` unless it computes the same function of its inputs.

    Returns the attributes in which each call leaves a tensor. A cache that is filled once from constants is
    accepted, since the program can build it on every step. `outside` gives the calls' changes outside the
    model, for the error.
    """

    def agree(earlier: ForwardCall, later: ForwardCall) -> bool:
        numbering, names = _ValueNumbering(recorder, resolve), earlier.left.keys() & later.left.keys()
        made = [
            numbering.of(call.results | {f".{name}": call.left[name] for name in names}, call)
            for call in (earlier, later)
        ]
        return made[0] == made[1]

    second = call_again()
    counters = second.changes.keys() - second.left.keys()
    # The second call may skip an op because of what the first learned about sizes. If so, try a third.
    has_learned = bool(recorder.shapes.assumptions()) and not first.changes
    if counters or not (agree(first, second) or (has_learned and agree(second, call_again()))):
        names = [*sorted(counters or second.changes or first.changes), *map(str, outside())]
        where = ", ".join(names) or "a global or a closure"
        raise CaptureError(
            f"{type(model).__name__}.forward carries state from one call to the next in {where}, which a "
            "program would freeze. Keep such state in a registered buffer, or change it outside forward."
        )
    return [second.changes[name] for name in second.left]


class _ValueNumbering:
    """Numbers values, so that two get the same number if they are computed in the same way."""

    def __init__(self, recorder: Recorder, resolve: Callable[[Any], Any]) -> None:
        self._recorder, self._resolve = recorder, resolve
        self._numbers: dict[Hashable, int] = {}

    def of(self, results: Mapping[str, Value], call: ForwardCall) -> dict[str, int]:
        """Returns the number of each result. Inputs are numbered by name, and constants by their contents."""
        own = {port.value for port in call.inputs}
        known: dict[Value, int] = {}
        for port, alias in self._recorder.inputs:
            is_current = port.value in own or (port.role is Role.BUFFER and not alias.writes)
            source = self._contents(port) if port.role is Role.CONSTANT else (port.key, is_current)
            known[port.value] = self._number(source)
        first_random_id = min((draw for op in call.ops for draw in op.draws), default=-1)

        def leaf(argument: Any) -> Hashable:
            if type(argument) is Value:
                return (known[argument],)
            return "nan" if argument != argument else self._resolve(argument)

        for op in live_ops(self._recorder.graph.ops, set(results.values())):
            if op.target in _RESIZING and map_leaves(leaf, op.output.shape) == map_leaves(
                leaf, op["self"].shape
            ):
                known[op.output] = known[op["self"]]  # A later call knows that the sizes are equal.
                continue
            draws = tuple(draw - first_random_id for draw in op.draws)
            number = self._number((op.target, draws, map_leaves(leaf, tuple(op.args.values()))))
            known.update({value: self._number((number, i)) for i, value in enumerate(op.outputs)})
        return {name: known[value] for name, value in results.items()}

    def _contents(self, port: Port) -> Hashable:
        tensor = self._recorder.graph.literals.get(port.value, self._recorder.constants[port.name])
        if tensor.is_meta:
            return tensor.shape, tensor.dtype
        if not tensor.is_cpu:  # Reading it would wait for the GPU.
            return tensor.shape, tensor.dtype, tensor.stride(), tensor.data_ptr()
        with without_modes():
            return tensor.shape, tensor.dtype, bytes_of(tensor).tobytes()

    def _number(self, computation: Hashable) -> int:
        return self._numbers.setdefault(computation, len(self._numbers))
