"""The ops of our own that the compiler's stages give a meaning to: casts and markers."""

import torch
from torch import Tensor

from meshwright.ir.layout import Spec


def constrain(x: Tensor, spec: Spec) -> Tensor:
    """`x`, with its layout pinned by a hint."""
    return x


def store(x: Tensor, like: Tensor) -> Tensor:
    """`x`, laid out as the program's input `like` is stored: its gradient, or its new contents."""
    return x


def over_microbatches(x: Tensor, cause: str) -> Tensor:
    """The sum of `x` over a step's microbatches. `cause` names the op that summed over the batch."""
    return x


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)
