"""Puts our kernels in the place of the experts of `transformers`, whichever way those were built to run."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.capture.gates import recorded_gate
from meshwright.capture.recorder import TracedTensor
from meshwright.capture.tape import as_one_call
from meshwright.rules.experts import Gate, experts_backward, experts_down, experts_outer_sum, experts_up

# The ways that compute the same thing. One that the user has registered may not.
_EQUIVALENT = (None, "eager", "grouped_mm", "batched_mm", "auto")


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, up: Any, down: Any, bias: Any, index: Any, weights: Any, gate: Gate) -> Any:
        define, ctx.gate = x.recorder.define, gate
        hidden, rows = (x.new_empty(*index.shape, width) for width in up.shape[1:])
        shares, result = weights.new_empty(index.shape), x.new_empty(x.shape[0], down.shape[1])
        routes = [x.new_empty(shape, dtype=torch.int64) for shape in (index.shape, index.shape, (), ())]
        define(
            [hidden, rows, shares, *routes],
            experts_up,
            x=x,
            up=up,
            bias=bias,
            index=index,
            weights=weights,
            gate=gate,
        )
        define(
            [result],
            experts_down,
            hidden=hidden,
            down=down,
            index=index,
            shares=shares,
            routes=routes,
            gate=gate,
        )
        ctx.save_for_backward(up, down, index, hidden, shares, rows if up.requires_grad else None, *routes)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Any) -> Any:
        up, down, index, hidden, shares, rows, *routes = ctx.saved_tensors
        define, gate = grad.recorder.define, ctx.gate
        x_grad, weights_grad = grad.new_empty(grad.shape[0], up.shape[2]), shares.new_empty(index.shape)
        hidden_grad, rows_grad, features = (
            grad.new_empty(*index.shape, width) for width in (up.shape[1], *down.shape[1:])
        )
        saved = {"up": up, "down": down, "index": index, "hidden": hidden, "shares": shares, "routes": routes}
        results = [x_grad, weights_grad, hidden_grad, rows_grad, features]
        define(results, experts_backward, grad=grad, **saved, gate=gate)

        def outer_sum(of: str, left: Tensor, right: Tensor | None, shape: Any) -> Tensor:
            total = grad.new_empty(shape)
            define([total], experts_outer_sum, left=left, right=right, ends=routes[-1], of=of, gate=gate)
            return total

        terms = [
            ("up", hidden_grad, rows, up.shape),
            ("down", rows_grad, features, down.shape),
            ("bias", hidden_grad, None, up.shape[:2]),
        ]
        sums = [outer_sum(*term) if wanted else None for term, wanted in zip(terms, ctx.needs_input_grad[1:])]
        return x_grad, *sums, None, weights_grad, None


@as_one_call
def _experts(module: Any, x: Tensor, index: Tensor, weights: Tensor) -> Tensor | None:
    if module._is_expert_parallel or getattr(module, "has_post_expert_norm", False):
        return None
    if x.ndim != 2 or index.ndim != 2 or index.shape != weights.shape or x.shape[0] != index.shape[0]:
        return None
    name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = (w.mT if module.is_transposed else w for w in (getattr(module, name), module.down_proj))
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    dtype, device = up.dtype, x.device.type
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    elif x.dtype != dtype or down.dtype != dtype:
        return None
    activation = module._apply_gate if module.has_gate else module.act_fn
    gate = recorded_gate(activation, up.shape[1], down.shape[2], dtype, x.device)
    if gate is None:
        return None
    narrowed = (None if operand is None else operand.to(dtype) for operand in (x, up, down, bias))
    result = _Experts.apply(*narrowed, index, weights, gate)
    if module.has_bias:  # Its own add, so that it meets a pending sum once.
        by_expert = weights.new_zeros(x.shape[0], up.shape[0]).scatter_add(1, index, weights)
        result = result + by_expert.to(dtype) @ module.down_proj_bias.to(dtype)
    return result.to(x.dtype)


def _when_traced(theirs: Callable[..., Any], eager: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    named = inspect.signature(eager).bind(*args, **kwargs).args
    # Other threads may run experts on real tensors while we trace.
    is_traced = len(named) == 4 and all(isinstance(x, TracedTensor) for x in named[1:])
    result = _experts(*named) if is_traced else None
    return theirs(*args, **kwargs) if result is None else result


@contextlib.contextmanager
def with_our_experts() -> Iterator[None]:
    """Every experts module asks one table for its forward function, so a subclass keeps its own code."""
    library = sys.modules.get("transformers.integrations.moe")
    if library is None:
        yield
        return
    table = library.ALL_EXPERTS_FUNCTIONS
    look_up = table.get_interface

    def get_interface(name: str | None, default: Callable[..., Any]) -> Callable[..., Any]:
        theirs = look_up(name, default)
        return functools.partial(_when_traced, theirs, default) if name in _EQUIVALENT else theirs

    table.get_interface = get_interface
    try:
        yield
    finally:
        table.get_interface = look_up
