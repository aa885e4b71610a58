"""How an op's results will lie in memory, which decides whether a later reshape must copy."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from meshwright.ir.liveness import may_alias
from meshwright.ir.primitives import cast
from meshwright.ir.program import Op
from meshwright.kernels.attention.mask_form import BY_FORM

aten = torch.ops.aten

Extent = tuple[int, ...]
Placed = tuple[Extent, Extent]  # A shape and its strides.


@functools.lru_cache(maxsize=1 << 12)
def dense(shape: Extent) -> Extent:
    return torch.empty(shape, device="meta").stride()


def _blank(shape: Extent, strides: Extent) -> torch.Tensor:
    return torch.empty_strided(shape, strides, device="meta")


def result_strides(
    op: Op, inputs: Sequence[Placed], outputs: Sequence[Extent]
) -> tuple[tuple[Extent, ...], bool]:
    """The strides of each result, and whether the results are views of the first operand."""
    order = (
        op["dims"]
        if op.target is aten.permute.default
        else op.args.get("dim")
        if may_alias(op.target)
        else None
    )
    return _result_strides(op.target, order, tuple(inputs), tuple(outputs))


@functools.lru_cache(maxsize=1 << 14)
def _result_strides(
    target: Any, order: Any, inputs: tuple[Placed, ...], outputs: tuple[Extent, ...]
) -> tuple[tuple[Extent, ...], bool]:
    if may_alias(target):
        strides = _view_strides(target, order, _blank(*inputs[0]), outputs[0])
        if strides is not None:
            return (strides,) * len(outputs), True
    elif target is cast or torch.Tag.pointwise in getattr(target, "tags", ()):
        like = next((placed for placed in inputs if placed[0] == outputs[0]), None)
        if like is not None:
            return (torch.empty_like(_blank(*like)).stride(),) * len(outputs), False
    elif target in BY_FORM or target in BY_FORM.values():
        # Fused kernels keep the heads of one position together.
        return tuple(_swapped(dense(_swapped(shape))) for shape in outputs), False
    return tuple(map(dense, outputs)), False


def _swapped(dims: Extent) -> Extent:
    return (dims[0], dims[2], dims[1], *dims[3:]) if dims else dims


def _view_strides(target: Any, order: Any, x: torch.Tensor, shape: Extent) -> Extent | None:
    if target is aten.contiguous.default:
        return x.stride() if x.is_contiguous() else None
    if target is aten.permute.default:
        return x.permute(order).stride()
    if target is aten.expand.default:
        return x.expand(shape).stride()
    if target is aten.reshape.default:
        try:
            return x.view(shape).stride()
        except RuntimeError:
            return None
    if target in (aten.select.int, aten.unbind.int):
        return x.select(order, 0).stride()
    return x.stride() if x.ndim == len(shape) else dense(shape)
