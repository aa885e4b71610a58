"""Runs a block without saving its activations, and again in backward, with no side effect made twice."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from meshwright import torch_internals as internals
from meshwright.capture.python_state import ModuleState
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
    before, runs = ModuleState(holder), itertools.count()

    def run(*_: Any) -> Any:
        with before.revisited() if next(runs) else contextlib.nullcontext():
            return call(*args, **kwargs)

    # A weight is passed only so that `checkpoint` learns the device, and keeps its generator's state.
    return checkpoint(run, next(block.parameters(), None), use_reentrant=False)
