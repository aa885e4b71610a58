"""Finds the arguments with which a trainer's own code calls a model, without running the model."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import nn


class ModuleCall(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Called(BaseException):
    """Stops the caller. It is no `Exception`, so that the caller's own handlers let it through."""

    def __init__(self, call: ModuleCall) -> None:
        self.call = call


def first_call(modules: Iterable[nn.Module], caller: Callable[[], Any]) -> ModuleCall | None:
    """Runs `caller` up to its first call of one of `modules`, and returns that. None if it makes none."""

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Called(ModuleCall(module, args, kwargs))

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(stop, prepend=True, with_kwargs=True))
        try:
            caller()
        except _Called as stopped:
            return stopped.call
    return None
