"""Runs a block without saving its activations, and again in backward, with its side effects made only once."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn
from torch.utils.checkpoint import checkpoint

from meshwright import torch_internals as internals
from meshwright.capture.guards.attributes import Snapshot
from meshwright.trees import has_attributes


def can_recompute(block: nn.Module) -> bool:
    """Whether a block may run twice. A hook in it could keep what it sees, so it must not."""
    return not any(map(internals.has_forward_hooks, block.modules()))


def recomputed(block: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns `call(*args, **kwargs)`. In backward it runs again, on the state that the block had now."""
    # Objects among the arguments, such as a KV cache, are state too.
    holder = nn.ModuleList([block])
    vars(holder).update(
        {f"argument{i}": x for i, x in enumerate((*args, *kwargs.values())) if has_attributes(x)}
    )
    before, runs = _PythonState(holder), []

    def run() -> Any:
        if not runs:
            runs.append(True)
            return call(*args, **kwargs)
        now = _PythonState(holder)
        before.restore()
        try:
            return call(*args, **kwargs)
        finally:
            now.restore(in_place=True)

    # The tensors are passed only so that `checkpoint` learns their device, and keeps its generator's state.
    return checkpoint(lambda *_: run(), *list(block.parameters())[:1], use_reentrant=False)


class _PythonState:
    """A module's attributes and buffers, and the generators of Python and NumPy, at one moment."""

    def __init__(self, module: nn.Module) -> None:
        self._snapshot = Snapshot(module)
        self._buffers = [(buffer, buffer.data, buffer.detach().clone()) for buffer in module.buffers()]
        self._generators = random.getstate(), np.random.get_state()

    def restore(self, in_place: bool = False) -> None:
        """Without `in_place`, the buffers get copies of their values, so that writes to them are dropped."""
        self._snapshot.restore()
        for buffer, memory, values in self._buffers:
            buffer.data = memory if in_place else values.clone()
        random.setstate(self._generators[0])
        np.random.set_state(self._generators[1])
