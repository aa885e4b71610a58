"""Wraps our attention kernels as `torch.library` ops, which Inductor calls without tracing them.

Each kernel chooses among PyTorch's by the device, the mask and the sizes, so no one trace would be right for
every call.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("meshwright", "FRAGMENT")


class Result(NamedTuple):
    """The dtype and the memory order that an op declares for one of its results."""

    dtype: torch.dtype
    order: tuple[int, ...]  # Its dims as they lie in memory, outermost first.


class _RegisteredKernel(NamedTuple):
    kernel: Callable[[Sequence[Tensor], Sequence[int]], Sequence[Tensor]]
    results: tuple[Result, ...]


_KEYS: dict[Hashable, str] = {}
_CALLS: dict[str, _RegisteredKernel] = {}


def library_op(
    name: str,
    identity: Hashable,
    kernel: Callable[[Sequence[Tensor], Sequence[int]], Sequence[Tensor]],
    results: tuple[Result, ...],
) -> Callable[[list[Tensor], list[Any], list[Any]], list[Tensor]]:
    """Registers `kernel(tensors, sizes)`, and returns it as an op `(tensors, sizes, shapes)`.

    `shapes` has the shapes of all results in one flat list, from which the op makes fake results during
    tracing. Kernels of equal `identity` must do the same, and are registered once. Compiled code refers to a
    kernel by a key that is the same in every process, so that the code can be cached on disk.
    """
    if (identity, results) not in _KEYS:
        key = hashlib.sha256(repr((name, results)).encode()).hexdigest()[:12]
        while key in _CALLS:
            key += "+"
        _KEYS[identity, results], _CALLS[key] = key, _RegisteredKernel(kernel, results)
    return functools.partial(_defined(name), _KEYS[identity, results])


@functools.cache
def _defined(name: str) -> Any:
    """Defines and returns the op `meshwright::<name>`, whose first argument selects a registered kernel."""
    _LIBRARY.define(f"{name}(str key, Tensor[] tensors, SymInt[] sizes, SymInt[] shapes) -> Tensor[]")
    _LIBRARY.impl(name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"meshwright::{name}", _empty_results, lib=_LIBRARY)
    return getattr(torch.ops.meshwright, name).default


def _run(key: str, tensors: list[Tensor], sizes: list[int], shapes: list[int]) -> list[Tensor]:
    kernel, results = _CALLS[key]
    return [_laid_out(x, result) for x, result in zip(kernel(tensors, sizes), results, strict=True)]


def _laid_out(x: Tensor, result: Result) -> Tensor:
    """Returns `x` with the declared dtype and strides and no storage offset, copying it only if needed.

    Inductor's code relies on all three.
    """
    strides, step = [0] * x.ndim, 1
    for dim in reversed(result.order):
        strides[dim] = step
        step *= max(x.shape[dim], 1)
    is_dense = x.permute(result.order).is_contiguous() and x.storage_offset() == 0
    if is_dense and x.dtype == result.dtype:
        return x.as_strided(x.shape, strides)
    return x.new_empty_strided(x.shape, strides, dtype=result.dtype).copy_(x)


def _empty_results(key: str, tensors: list[Tensor], sizes: list[Any], shapes: list[Any]) -> list[Tensor]:
    """The fake implementation: returns empty tensors of the declared shapes, dtypes and memory orders."""
    device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)
    rest = iter(shapes)
    return [
        torch.empty_permuted([next(rest) for _ in order], order, dtype=dtype, device=device)
        for dtype, order in _CALLS[key].results
    ]
