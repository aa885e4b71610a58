"""Captures the mixture-of-experts layers of `transformers` as calls of our own expert kernels.

A layer that our kernels cannot express keeps its own code.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.capture.recorder import Recorder, TracedTensor
from meshwright.capture.repeats.tape import as_one_call
from meshwright.decompositions.graph import Graph
from meshwright.errors import CaptureError
from meshwright.ir.program import Op, Role, Value, live_ops
from meshwright.kernels.formula import Formula
from meshwright.kernels.moe.experts import Gate, experts_backward, experts_down, experts_outer_sum, experts_up
from meshwright.rules.pointwise import is_elementwise
from meshwright.torch_internals import without_modes

# The experts implementations that all compute the same thing. One that a user has registered may not.
_EQUIVALENT = (None, "eager", "grouped_mm", "batched_mm", "auto")


class _Experts(torch.autograd.Function):
    """Records the expert kernels of forward and backward. Its tensors are traced, so it computes nothing."""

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
    """Records an experts module's forward with our kernels, or returns None if they cannot express it."""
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
    operands = (None if operand is None else operand.to(dtype) for operand in (x, up, down, bias))
    result = _Experts.apply(*operands, index, weights, gate)
    if module.has_bias:  # A separate add, so that a partial result gets the bias only once.
        by_expert = weights.new_zeros(x.shape[0], up.shape[0]).scatter_add(1, index, weights)
        result = result + by_expert.to(dtype) @ module.down_proj_bias.to(dtype)
    return result.to(x.dtype)


def _when_traced(theirs: Callable[..., Any], eager: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `_experts` if the tensors are traced, and falls back to the implementation `theirs`."""
    named = inspect.signature(eager).bind(*args, **kwargs).args
    # Other threads may run experts on real tensors while we trace.
    is_traced = len(named) == 4 and all(isinstance(x, TracedTensor) for x in named[1:])
    result = _experts(*named) if is_traced else None
    return theirs(*args, **kwargs) if result is None else result


@contextlib.contextmanager
def with_our_experts() -> Iterator[None]:
    """Patches the table in which `transformers` looks up an experts module's forward function.

    The classes are not patched, so a subclass that overrides `forward` keeps its own code.
    """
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


aten = torch.ops.aten
_ROWS = 2


def recorded_gate(
    function: Callable[[Tensor], Tensor], width: int, features: int, dtype: torch.dtype, device: torch.device
) -> Gate | None:
    """Traces the activation between an expert's two matmuls, which maps `width` columns to `features`.

    Returns its forward and backward as elementwise formulas. Returns None if it has parameters, uses random
    ops, or mixes features.
    """
    with without_modes(), torch.random.fork_rng(devices=[]):
        recorder = Recorder(device, lambda: "")
    # The hooks keep a checkpoint around the layer from seeing these tensors.
    unhooked = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
    try:
        with without_modes(), recorder, torch.enable_grad(), unhooked:
            leaf = recorder.new_input(Role.BATCH, "hidden", (_ROWS, width), dtype).requires_grad_()
            grad = recorder.new_input(Role.COTANGENT, "features", (_ROWS, features), dtype)
            result = function(leaf.clone()).to(dtype)  # It may write to its operand.
            if result.shape != grad.shape or not result.requires_grad:
                return None
            with torch.autocast(device.type, enabled=False):
                (leaf_grad,) = torch.autograd.grad(result, leaf, grad)
            values = [recorder.value_of(x) for x in (leaf, result, grad, leaf_grad)]
    except CaptureError:
        return None
    return _gate(recorder.graph, *values)


def _gate(graph: Graph, hidden: Value, result: Value, grad: Value, hidden_grad: Value) -> Gate | None:
    """Builds a `Gate` from a traced activation of all of `hidden`, or of its two halves as in SwiGLU."""
    if hidden.shape == result.shape:
        parts, parts_grad, is_interleaved = [hidden], [hidden_grad], False
    else:
        readers = [op for op in graph.ops if hidden in op.inputs]
        is_interleaved = any(op.args.get("step") == 2 for op in readers)
        parts = _halves(readers, result, is_interleaved)
        parts_grad = _halves_of_gradient(graph, hidden_grad, is_interleaved)
        if not parts or not parts_grad or any(value.shape != result.shape for value in parts_grad):
            return None
    forward = _formula(graph, parts, [result])
    backward = _formula(graph, [*parts, grad], [result, *parts_grad])
    return Gate(len(parts), is_interleaved, forward, backward) if forward and backward else None


def _halves(readers: Sequence[Op], like: Value, is_interleaved: bool) -> list[Value]:
    """Returns the two halves that the activation takes of its input, or [] if it splits it another way."""
    features = like.shape[1]
    bounds = [(0, 2), (1, 2)] if is_interleaved else [(0, 1), (features, 1)]
    found: dict[tuple[int, int], Value] = {}
    for op in readers:
        if op.target is aten.split_with_sizes.default and op["split_sizes"] == (features, features):
            found |= {(0, 1): op.outputs[0], (features, 1): op.outputs[1]}
        elif op.target is aten.slice.Tensor and op.output.shape == like.shape:
            found[op["start"], op["step"]] = op.output
    is_double = all(op.inputs[0].shape[1] == 2 * features for op in readers)
    return [found[start] for start in bounds] if is_double and found.keys() == set(bounds) else []


def _halves_of_gradient(graph: Graph, grad: Value, is_interleaved: bool) -> list[Value]:
    """Returns the gradients of the two halves, found from the op that joins them, or else []."""
    if not is_interleaved:
        cat = graph.made_by(grad, aten.cat.default)
        return list(cat.inputs) if cat and len(cat.inputs) == 2 else []
    total = graph.made_by(grad, aten.add.Tensor)
    terms = [graph.made_by(value, aten.slice_backward.default) for value in total.inputs] if total else []
    found = {(op["start"], op["step"]): op["grad_output"] for op in terms if op}
    return [found[0, 2], found[1, 2]] if found.keys() == {(0, 2), (1, 2)} else []


def _formula(graph: Graph, operands: Sequence[Value], results: Sequence[Value]) -> Formula | None:
    """Returns the ops from `operands` to `results`, if they are elementwise and read nothing else."""
    needed = set(results)
    ops = live_ops([op for op in graph.ops if set(operands).isdisjoint(op.outputs)], needed)
    is_closed = needed <= {*operands, *(value for op in ops for value in op.outputs)}
    return Formula.of(operands, ops, results) if is_closed and all(map(is_elementwise, ops)) else None
