"""Runs callbacks just before any optimizer in the process steps, through PyTorch's global hooks."""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

_Callback = Callable[[Optimizer, ExitStack], None]

_callbacks: weakref.WeakKeyDictionary[object, weakref.WeakMethod[_Callback]] = weakref.WeakKeyDictionary()
# A stack for each optimizer: a subclass's `step` calls that of its base, which runs the hooks again.
_running_steps: weakref.WeakKeyDictionary[Optimizer, list[ExitStack]] = weakref.WeakKeyDictionary()


def before_each_step(owner: object, method: _Callback) -> None:
    """Has a bound method of `owner` called before each optimizer's step, for as long as `owner` lives.

    The method gets the optimizer and an `ExitStack`, which is closed after the step.
    """
    _callbacks[owner] = weakref.WeakMethod(method)
    _register()


@functools.cache
def _register() -> None:
    """Installs the global hooks, once.

    They are never removed, since an owner may be garbage-collected while PyTorch loops over its hooks.
    """
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)


def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the callbacks now, or, if the step has a closure, once that has computed the gradients."""
    _running_steps.setdefault(optimizer, []).append(afterwards := ExitStack())

    def run_callbacks() -> None:
        for reference in _callbacks.values():
            if method := reference():
                method(optimizer, afterwards)

    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return run_callbacks()

    def closure_then_callbacks() -> Any:
        loss = closure()
        run_callbacks()
        return loss

    if len(args) > 1:
        return (args[0], closure_then_callbacks, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_callbacks}


def _after(optimizer: Optimizer, *_: Any) -> None:
    if steps := _running_steps.get(optimizer):
        steps.pop().close()
