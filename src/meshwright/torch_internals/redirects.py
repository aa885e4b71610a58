"""Replaces the bodies of PyTorch's Python functions, however a model has imported them."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_lock = threading.Lock()
_originals: dict[Any, Any] = {}


def _trampoline(*args: Any, _meshwright_target: Any, **kwargs: Any) -> Any:
    return _meshwright_target(*args, **kwargs)


def original_of(function: Any) -> Callable[..., Any]:
    """Returns a copy of a function that `redirected` does not affect."""
    with _lock:
        if function not in _originals:
            parts = function.__code__, function.__globals__, function.__name__, function.__defaults__
            _originals[function] = types.FunctionType(*parts)
            _originals[function].__kwdefaults__ = function.__kwdefaults__
        return _originals[function]


@contextlib.contextmanager
def redirected(targets: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Makes each function call its target. If that returns `NotImplemented`, the original runs.

    Models import these functions by name, so patching their modules would miss most calls. The function
    object itself gets other code, which is why it must have no closure.
    """
    saved = [(function, function.__code__, function.__kwdefaults__) for function in targets]
    try:
        for function, target in targets.items():
            call = functools.partial(_with_fallback, target, original_of(function))
            function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_meshwright_target": call}
            function.__code__ = _trampoline.__code__
        yield
    finally:
        for function, code, defaults in saved:
            function.__code__, function.__kwdefaults__ = code, defaults


def _with_fallback(target: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = target(*args, **kwargs)
    return original(*args, **kwargs) if result is NotImplemented else result
