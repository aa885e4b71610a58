"""How PyTorch behaves while the executor runs a model.

FlexAttention and composite ops are decomposed as in capture, so that their rules apply. Activation
checkpointing recomputes with the weights that forward had. And the model sees no process group, so code such
as `SyncBatchNorm` takes its one-device path.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from meshwright import torch_internals as internals
from meshwright.decompositions import flex
from meshwright.decompositions.composites import FOR_EAGER
from meshwright.runtime.eager.tensor import ShardedTensor

Resume = Callable[[], contextlib.AbstractContextManager[None]]


class _Calls(threading.local):
    def __init__(self) -> None:
        self.resumers: list[Resume] = []  # One for each call that this thread is in.


_calls = _Calls()
# The changes are global, and simulated ranks are threads. So the last call to end undoes them.
_lock, _users, _changes = threading.Lock(), [0], contextlib.ExitStack()


@contextlib.contextmanager
def in_model(device: torch.device, resume: Resume) -> Iterator[None]:
    """A context in which to run the model. `resume()` gives a context that restores the call in backward."""
    with _lock:
        if not _users[0]:
            _change_torch(device)
        _users[0] += 1
    _calls.resumers.append(resume)
    try:
        yield
    finally:
        _calls.resumers.pop()
        with _lock:
            _users[0] -= 1
            if not _users[0]:
                _changes.close()


def _change_torch(device: torch.device) -> None:
    is_initialized = dist.is_initialized
    _changes.enter_context(internals.overridden(_KERNELS, (f"Autograd{device.type.upper()}",)))
    _changes.enter_context(internals.wrapped_checkpoints(_resuming))
    _changes.enter_context(flex.as_one_op(lambda: bool(_calls.resumers)))
    _changes.enter_context(
        mock.patch.object(dist, "is_initialized", lambda: not _calls.resumers and is_initialized())
    )


def _resuming(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a checkpointed function that runs within the present call, even when backward calls it."""
    if not _calls.resumers:
        return function
    resume = _calls.resumers[-1]

    def resumed(*args: Any, **kwargs: Any) -> Any:
        with resume():
            return function(*args, **kwargs)

    return resumed


def _when_sharded(op: internals.OpOverload, ours: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs `ours` if some operand is sharded. Otherwise, or if it declines, runs PyTorch's decomposition."""
    is_sharded = any(type(argument) is ShardedTensor for argument in args)
    result = ours(**internals.schema(op).bind(args, kwargs)) if is_sharded else NotImplemented
    return internals.run_composite(op, args, kwargs) if result is NotImplemented else result


_KERNELS = {op: functools.partial(_when_sharded, op, ours) for op, ours in FOR_EAGER.items()}
