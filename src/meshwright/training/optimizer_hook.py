"""A look at the gradients just before any optimizer steps on them."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


def before_each_step(owner: object, method: Callable[[Optimizer, ExitStack], None]) -> None:
    """Call one of `owner`'s methods with each optimizer that steps, for as long as `owner` lives.

    What the method puts on the stack runs after the step.
    """
    reference = weakref.WeakMethod(method)
    # A subclass's step calls that of its base, which runs the hooks again.
    under_way: weakref.WeakKeyDictionary[Optimizer, list[ExitStack]] = weakref.WeakKeyDictionary()

    def hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (look := reference()) is None:
            return None
        under_way.setdefault(optimizer, []).append(afterwards := ExitStack())
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return look(optimizer, afterwards)

        def checked() -> Any:
            """A step that is given a closure has no gradients until it calls that."""
            loss = closure()
            look(optimizer, afterwards)
            return loss

        if len(args) > 1:
            return (args[0], checked, *args[2:]), kwargs
        return args, {**kwargs, "closure": checked}

    def after(optimizer: Optimizer, *_: Any) -> None:
        if steps := under_way.get(optimizer):
            steps.pop().close()

    weakref.finalize(owner, register_optimizer_step_pre_hook(hook).remove)
    weakref.finalize(owner, register_optimizer_step_post_hook(after).remove)
