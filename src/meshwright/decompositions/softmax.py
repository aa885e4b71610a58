"""Softmax and its relatives as ops whose rules let the classes be sharded.

PyTorch's kernels need whole rows. These forms reduce only a maximum and a sum for each row between the ranks.
They are slower on whole rows, so they are used only in a loss's head, and on tensors whose classes are split.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from meshwright.decompositions.aten import wide_type
from meshwright.decompositions.canonical import Args
from meshwright.decompositions.graph import Graph
from meshwright.ir.program import Value
from meshwright.kernels.loss import sum_exp

aten = torch.ops.aten


class Statistics(NamedTuple):
    """Each row's largest logit, and its sum of `exp(logits - top)`. They keep the dim, in at least fp32."""

    top: Value
    total: Value


def class_dim(args: Args, ndim: int) -> int | None:
    """Returns the dim along which one of these ops works, or None if it has several or none."""
    dims = [args["dim"]] if isinstance(args["dim"], int) else args["dim"]
    return dims[0] % ndim if ndim and len(dims) == 1 else None


def _elementwise(graph: Graph, target: Any, x: Value, other: Value | None = None) -> Value:
    """Emits an op on `x` and, if given, a tensor that broadcasts to it and has at least its precision."""
    if other is None:
        return graph.emit(target, x, self=x)
    extra = {"alpha": 1} if target in (aten.add.Tensor, aten.sub.Tensor) else {}
    return graph.emit(target, Value(x.shape, other.dtype), self=x, other=other, **extra)


def _per_row(x: Value, dim: int, dtype: torch.dtype) -> Value:
    return Value((*x.shape[:dim], 1, *x.shape[dim + 1 :]), dtype)


def _sum(graph: Graph, x: Value, dim: int) -> Value:
    like = _per_row(x, dim, wide_type(x.dtype))
    return graph.emit(aten.sum.dim_IntList, like, self=x, dim=(dim,), keepdim=True, dtype=like.dtype)


def statistics(graph: Graph, logits: Value, dim: int, may_be_infinite: bool = False) -> Statistics:
    """Emits the statistics of the rows. With `may_be_infinite`, an infinite `top` is replaced by zero."""
    like = _per_row(logits, dim, logits.dtype)
    top = graph.emit(aten.amax.default, like, self=logits, dim=(dim,), keepdim=True)
    top = graph.cast(top, wide_type(logits.dtype))
    if may_be_infinite:
        top = graph.emit(aten.nan_to_num.default, top, self=top, nan=0.0, posinf=0.0, neginf=0.0)
    if dim == logits.ndim - 1:
        return Statistics(top, graph.emit(sum_exp, top, logits=logits, top=top))
    exps = _elementwise(graph, aten.exp.default, _elementwise(graph, aten.sub.Tensor, logits, top))
    return Statistics(top, _sum(graph, exps, dim))


def log_probabilities(graph: Graph, logits: Value, rows: Statistics, dtype: torch.dtype) -> Value:
    """Emits the log-probabilities of some or all of each row's logits."""
    shifted = _elementwise(graph, aten.sub.Tensor, logits, rows.top)
    log = _elementwise(graph, aten.log.default, rows.total)
    return graph.cast(_elementwise(graph, aten.sub.Tensor, shifted, log), dtype)


def _log_softmax(graph: Graph, args: Args, out: Value, dim: int) -> Value:
    return log_probabilities(graph, args["self"], statistics(graph, args["self"], dim), out.dtype)


def _softmax(graph: Graph, args: Args, out: Value, dim: int) -> Value:
    top, total = statistics(graph, args["self"], dim)
    exps = _elementwise(graph, aten.exp.default, _elementwise(graph, aten.sub.Tensor, args["self"], top))
    return graph.cast(_elementwise(graph, aten.div.Tensor, exps, total), out.dtype)


def _logsumexp(graph: Graph, args: Args, out: Value, dim: int) -> Value:
    top, total = statistics(graph, args["self"], dim, may_be_infinite=True)
    result = _elementwise(graph, aten.add.Tensor, _elementwise(graph, aten.log.default, total), top)
    return graph.reshape(graph.cast(result, out.dtype), out.shape)


def _log_softmax_backward(graph: Graph, args: Args, out: Value, dim: int) -> Value:
    grad, wide = args["grad_output"], wide_type(out.dtype)
    chances = _elementwise(graph, aten.exp.default, graph.cast(args["output"], wide))
    shared = _elementwise(graph, aten.mul.Tensor, chances, _sum(graph, grad, dim))
    return graph.cast(_elementwise(graph, aten.sub.Tensor, grad, shared), out.dtype)


def _softmax_backward(graph: Graph, args: Args, out: Value, dim: int) -> Value:
    grad, chances = args["grad_output"], graph.cast(args["output"], wide_type(out.dtype))
    mean = _sum(graph, _elementwise(graph, aten.mul.Tensor, grad, chances), dim)
    centred = _elementwise(graph, aten.sub.Tensor, grad, mean)
    return graph.cast(_elementwise(graph, aten.mul.Tensor, centred, chances), out.dtype)


# Each takes the graph, the op's arguments, its result and its `class_dim`, and returns the new result.
OVER_SHARDED_CLASSES: dict[Any, Callable[[Graph, Args, Value, int], Value]] = {
    aten._log_softmax.default: _log_softmax,
    aten._softmax.default: _softmax,
    aten.logsumexp.default: _logsumexp,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
    aten._softmax_backward_data.default: _softmax_backward,
}
