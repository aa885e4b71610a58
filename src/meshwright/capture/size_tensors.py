"""Keeps sizes symbolic in the tensors that a model makes of them, as in `torch.tensor(x.shape[1])`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from meshwright.capture.recorder import SYMBOLIC

_NUMBERS = (int, float, *SYMBOLIC)
_MAX_NUMBERS = 16  # Each takes an op, so a longer list stays one constant.


@contextlib.contextmanager
def symbolic_size_tensors() -> Iterator[None]:
    """Makes `torch.tensor` and `torch.as_tensor` record ops for symbolic numbers, which they would fix."""
    with mock.patch.multiple(torch, tensor=_Factory(torch.tensor), as_tensor=_Factory(torch.as_tensor)):
        yield


class _Factory:
    """Stands for one of those functions. It equals the original, since PyTorch caches sets of them."""

    def __init__(self, original: Callable[..., torch.Tensor]) -> None:
        functools.update_wrapper(self, original)
        self._original = original

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __call__(self, data: Any, *args: Any, **options: Any) -> torch.Tensor:
        is_list = isinstance(data, tuple | list) and len(data) <= _MAX_NUMBERS
        numbers = data if is_list else [data]
        is_symbolic = any(type(x) in SYMBOLIC for x in numbers) and all(type(x) in _NUMBERS for x in numbers)
        if args or not is_symbolic or options.keys() - {"dtype", "device"}:
            return self._original(data, *args, **options)
        kinds = set(map(type, numbers))
        if torch.SymBool in kinds:
            return self._original(data, **options)
        dtype = torch.get_default_dtype() if kinds & {float, torch.SymFloat} else torch.int64
        options["dtype"] = options.get("dtype") or dtype
        scalars = [torch.full((), number, **options) for number in numbers]
        return torch.stack(scalars) if is_list else scalars[0]
