"""Rewrites an `as_strided` that makes sliding windows as an `unfold`, which can be sharded."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def _in_memory_order(size: Sequence[Any], stride: Sequence[Any]) -> list[int]:
    """Returns the dims whose size is not 1, from the largest stride to the smallest."""
    return sorted((dim for dim in range(len(size)) if size[dim] != 1), key=lambda dim: -stride[dim])


def as_windows(x: Tensor, size: Sequence[Any], stride: Sequence[Any]) -> Tensor | None:
    """Returns `x.as_strided(size, stride)` built from `view`, `permute` and `unfold`, or else None.

    In memory order, the view must keep the outer and the inner dims of `x`. It may replace the dims between
    them by overlapping windows.
    """
    sources, order = _in_memory_order(x.shape, x.stride()), _in_memory_order(size, stride)
    dense = x.permute(*sources, *(dim for dim in range(x.ndim) if dim not in sources)) if x.ndim else x
    if not x.numel() or not dense.is_contiguous():
        return None
    old, new = [(x.shape[d], x.stride(d)) for d in sources], [(size[d], stride[d]) for d in order]
    outer: list[Any] = []
    inner: list[Any] = []
    unit = 1
    # `old` and `new` hold (size, stride) pairs. Strip the outer dims that they share, and then the inner.
    while old and new and old[0] == new[0] and sum((n - 1) * step for n, step in new[1:]) < new[0][1]:
        outer.append(old.pop(0)[0])
        new.pop(0)
    while old and new and old[-1] == new[-1] and all(s % (unit * old[-1][0]) == 0 for _, s in new[:-1]):
        inner.insert(0, old.pop()[0])
        unit *= new.pop()[0]
    if old or new:
        if not old or len(new) != 2:
            return None
        (count, step), (width, within) = new
        length, step = old[0][0] * old[0][1] // unit, step // unit
        if within != unit or step >= width or (count - 1) * step + width > length:
            return None
        at = len(outer)
        windows = dense.view(*outer, length, *inner).unfold(at, width, step)
        dense = windows.narrow(at, 0, count).movedim(-1, at + 1)
    places = [order.index(dim) for dim in sorted(order)]
    return dense.view([size[dim] for dim in order]).permute(places).view(list(size))
