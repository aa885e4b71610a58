"""Hints written inside model code. On one device they do nothing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshwright.capture.nesting import named_tensors
from meshwright.capture.recorder import TracedTensor
from meshwright.errors import HintError
from meshwright.ir.hints import check_ndim, parse_spec

SpecLike = Sequence[str | Sequence[str] | None]


def shard(x: torch.Tensor, *spec: str | Sequence[str] | None) -> torch.Tensor:
    """Pin the layout of `x`, with `None`, an axis or a tuple of axes for each dim."""
    if isinstance(x, TracedTensor):
        parsed = parse_spec(spec, "mw.shard")
        check_ndim(parsed, x.shape, "mw.shard")
        x.recorder.pin(x, parsed)
    return x


def shard_call(
    function: Callable[..., Any],
    inputs: Sequence[SpecLike | None] | None = None,
    outputs: Sequence[SpecLike | None] | None = None,
) -> Callable[..., Any]:
    """`function`, with a spec for each tensor that it takes and returns, in order. `None` leaves one free."""

    def pin(side: str, specs: Sequence[SpecLike | None] | None, given: Any) -> None:
        tensors = list(named_tensors(given).values())
        if specs is not None and len(specs) != len(tensors):
            raise HintError(
                f"mw.shard_call has {len(specs)} specs for the {len(tensors)} {side} of {function}. "
                "Give one for each tensor, and None for one that is free."
            )
        for tensor, spec in zip(tensors, specs or ()):
            if spec is not None:
                shard(tensor, *parse_spec(spec, "mw.shard_call"))

    @functools.wraps(function, updated=())
    def pinned(*args: Any, **kwargs: Any) -> Any:
        pin("inputs", inputs, (args, kwargs))
        result = function(*args, **kwargs)
        pin("outputs", outputs, result)
        return result

    return pinned
