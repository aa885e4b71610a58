"""Our attention kernels as `torch.library` ops, which compiled code calls without looking inside.

They choose among torch's kernels by the device, the mask and the sizes, which cannot be traced once for all.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("meshwright", "FRAGMENT")


class Result(NamedTuple):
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
    """Returns `kernel(tensors, sizes)` as an op that also takes its results' shapes, in one flat list.

    Kernels of equal `identity` do the same. Compiled code names one by a key that is the same in every
    process, so that it can be cached on disk.
    """
    if (identity, results) not in _KEYS:
        key = hashlib.sha256(repr((name, results)).encode()).hexdigest()[:12]
        while key in _CALLS:
            key += "+"
        _KEYS[identity, results], _CALLS[key] = key, _RegisteredKernel(kernel, results)
    return functools.partial(_defined(name), _KEYS[identity, results])


@functools.cache
def _defined(name: str) -> Any:
    _LIBRARY.define(f"{name}(str key, Tensor[] tensors, SymInt[] sizes, SymInt[] shapes) -> Tensor[]")
    _LIBRARY.impl(name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"meshwright::{name}", _empty_results, lib=_LIBRARY)
    return getattr(torch.ops.meshwright, name).default


def _run(key: str, tensors: list[Tensor], sizes: list[int], shapes: list[int]) -> list[Tensor]:
    kernel, results = _CALLS[key]
    return [_laid_out(x, result) for x, result in zip(kernel(tensors, sizes), results, strict=True)]


def _laid_out(x: Tensor, result: Result) -> Tensor:
    """Compiled code relies on the declared strides, and on a result that starts its own memory."""
    strides, step = [0] * x.ndim, 1
    for dim in reversed(result.order):
        strides[dim] = step
        step *= max(x.shape[dim], 1)
    is_dense = x.permute(result.order).is_contiguous() and x.storage_offset() == 0
    if is_dense and x.dtype == result.dtype:
        return x.as_strided(x.shape, strides)
    return x.new_empty_strided(x.shape, strides, dtype=result.dtype).copy_(x)


def _empty_results(key: str, tensors: list[Tensor], sizes: list[Any], shapes: list[Any]) -> list[Tensor]:
    device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)
    rest = iter(shapes)
    return [
        torch.empty_permuted([next(rest) for _ in order], order, dtype=dtype, device=device)
        for dtype, order in _CALLS[key].results
    ]
