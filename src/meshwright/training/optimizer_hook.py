"""A look at the gradients just before any optimizer steps on them."""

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

_Look = Callable[[Optimizer, ExitStack], None]

_looks: weakref.WeakKeyDictionary[object, weakref.WeakMethod[_Look]] = weakref.WeakKeyDictionary()
# A subclass's step calls that of its base, which runs the hooks again.
_under_way: weakref.WeakKeyDictionary[Optimizer, list[ExitStack]] = weakref.WeakKeyDictionary()


def before_each_step(owner: object, method: _Look) -> None:
    """Call one of `owner`'s methods with each optimizer that steps, for as long as `owner` lives.

    What the method puts on the stack runs after the step.
    """
    _looks[owner] = weakref.WeakMethod(method)
    _register()


@functools.cache
def _register() -> None:
    """Never removed, since an owner may be collected while torch loops over its hooks."""
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)


def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _under_way.setdefault(optimizer, []).append(afterwards := ExitStack())

    def look() -> None:
        for reference in _looks.values():
            if method := reference():
                method(optimizer, afterwards)

    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return look()

    def checked() -> Any:
        """A step that is given a closure has no gradients until it calls that."""
        loss = closure()
        look()
        return loss

    if len(args) > 1:
        return (args[0], checked, *args[2:]), kwargs
    return args, {**kwargs, "closure": checked}


def _after(optimizer: Optimizer, *_: Any) -> None:
    if steps := _under_way.get(optimizer):
        steps.pop().close()
