"""Refuses a model that carries state from call to call outside its buffers, since a program would freeze it."""

import random
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from meshwright.capture.recorder import Recorder
from meshwright.capture.state import Snapshot
from meshwright.errors import CaptureError
from meshwright.ir.program import Op, Role, live_ops


def python_randomness() -> Hashable:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2]


def check_second_call(
    model: torch.nn.Module, recorder: Recorder, first: list[Op], call_again: Callable[[], Snapshot]
) -> list[tuple[Any, Hashable]]:
    """After a call that changed attributes, see what another does. Returns where each call leaves a tensor."""
    start = len(recorder.graph.ops)
    changes = call_again().changes()
    second = recorder.graph.ops[start:]
    left = {name: place for name, place in changes.items() if _holds_tensor(*place)}
    carried = {value for op in second for value in op.inputs} & {
        value for op in first for value in op.outputs
    }
    if carried:
        # A table that is filled once from constants is harmless: the program builds it on every step.
        sources = live_ops(first, carried)
        varies = any(
            port.value in carried for port, _ in recorder.inputs if port.role in (Role.BATCH, Role.PARAMETER)
        )
        is_frozen = bool(left) or varies or any(op.draws for op in sources)
    else:
        is_frozen = [op.target for op in first] != [op.target for op in second]
    if is_frozen or len(left) < len(changes):
        names = ", ".join(sorted(changes.keys() - left.keys()) or sorted(changes)) or "its attributes"
        raise CaptureError(
            f"{type(model).__name__}.forward carries state from one call to the next in {names}, which a program "
            "would freeze. Keep such state in a registered buffer, or change it outside forward."
        )
    return list(left.values())


def _holds_tensor(container: Any, key: Hashable) -> bool:
    return isinstance(container, dict) and isinstance(container.get(key), torch.Tensor)
