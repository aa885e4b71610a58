"""A look at the gradients just before any optimizer steps on them."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook


def before_each_step(owner: object, method: Callable[[Optimizer], None]) -> None:
    """Call one of `owner`'s methods with each optimizer that steps, for as long as `owner` lives."""
    reference = weakref.WeakMethod(method)

    def hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (look := reference()) is None:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return look(optimizer)

        def checked() -> Any:
            """A step that is given a closure has no gradients until it calls that."""
            loss = closure()
            look(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], checked, *args[2:]), kwargs
        return args, {**kwargs, "closure": checked}

    weakref.finalize(owner, register_optimizer_step_pre_hook(hook).remove)
