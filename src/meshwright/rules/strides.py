"""The usual values of `OpInfo.strides`: how an op's results will lie in memory.

The cost model follows strides through a program, because they decide whether a later reshape must copy.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.ir.program import Op

Extent = tuple[int, ...]
Strided = tuple[Extent, Extent]  # A shape and its strides.


class ResultStrides(NamedTuple):
    """How an op's results lie in memory."""

    strides: tuple[Extent, ...]  # Of each result.
    is_view: bool = False  # Whether the results share the first operand's memory.


# It is given the op, its operands' local shapes and strides, and its results' local shapes.
StridesFunction = Callable[[Op, Sequence[Strided], Sequence[Extent]], ResultStrides]


@functools.lru_cache(maxsize=1 << 12)
def dense(shape: Extent) -> Extent:
    """Returns the strides of a contiguous tensor."""
    return torch.empty(shape, device="meta").stride()


@functools.lru_cache(maxsize=1 << 14)
def strides_after(function: Callable[..., Tensor | None], x: Strided, *args: Any) -> Extent | None:
    """Returns the strides of `function(x, *args)`, by running it on a meta tensor. None if it gives None."""
    result = function(torch.empty_strided(*x, device="meta"), *args)
    return None if result is None else result.stride()


def view_or_copy(strides: Extent | None, outputs: Sequence[Extent]) -> ResultStrides:
    """Returns results that are views with these strides or, given None, contiguous copies."""
    if strides is None:
        return ResultStrides(tuple(map(dense, outputs)))
    return ResultStrides((strides,) * len(outputs), is_view=True)


def contiguous_results(op: Op, inputs: Sequence[Strided], outputs: Sequence[Extent]) -> ResultStrides:
    """Returns contiguous strides for every result. It is the default for an op that is not a view."""
    return ResultStrides(tuple(map(dense, outputs)))


def strides_like_operand(op: Op, inputs: Sequence[Strided], outputs: Sequence[Extent]) -> ResultStrides:
    """Returns the memory format of the first operand that has the results' shape, as element-wise ops do."""
    for shape, strides in inputs:
        if shape == outputs[0]:
            like = strides_after(torch.empty_like, (shape, strides))
            assert like is not None
            return ResultStrides((like,) * len(outputs))
    return contiguous_results(op, inputs, outputs)


def view_of_operand(op: Op, inputs: Sequence[Strided], outputs: Sequence[Extent]) -> ResultStrides:
    """Returns the first operand's strides, as for a slice. A view with another `ndim` counts as dense."""
    shape, strides = inputs[0]
    return view_or_copy(strides if len(shape) == len(outputs[0]) else dense(outputs[0]), outputs)
