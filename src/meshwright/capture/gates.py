"""Records what an expert does between its two products, and proves that it treats each feature apart.

Only then can it run on any number of rows, and on a share of the features.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from meshwright.capture.graph import Graph
from meshwright.capture.recorder import Recorder
from meshwright.errors import CaptureError
from meshwright.ir.program import Op, Role, Value, live_ops
from meshwright.rules.experts import Gate
from meshwright.rules.formula import Formula, is_elementwise
from meshwright.torch_internals import without_modes

aten = torch.ops.aten

_ROWS = 2


def recorded_gate(
    function: Callable[[Tensor], Tensor], width: int, features: int, dtype: torch.dtype, device: torch.device
) -> Gate | None:
    """None for a function that has parameters, draws, or mixes features."""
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
    if hidden.shape == result.shape:
        parts, parts_grad, is_interleaved = [hidden], [hidden_grad], False
    else:
        readers = [op for op in graph.ops if hidden in op.inputs]
        is_interleaved = any(op.args.get("step") == 2 for op in readers)
        parts = _halves(readers, result, is_interleaved)
        parts_grad = _halves_of_gradient(graph, hidden_grad, is_interleaved)
        if not parts or not parts_grad or any(value.shape != result.shape for value in parts_grad):
            return None
    forward, backward = (
        _formula(graph, parts, [result]),
        _formula(graph, [*parts, grad], [result, *parts_grad]),
    )
    return Gate(len(parts), is_interleaved, forward, backward) if forward and backward else None


def _halves(readers: Sequence[Op], like: Value, is_interleaved: bool) -> list[Value]:
    """The two parts that the gate takes of its operand, in the order in which they start."""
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
    if not is_interleaved:
        cat = graph.made_by(grad, aten.cat.default)
        return list(cat.inputs) if cat and len(cat.inputs) == 2 else []
    total = graph.made_by(grad, aten.add.Tensor)
    terms = [graph.made_by(value, aten.slice_backward.default) for value in total.inputs] if total else []
    found = {(op["start"], op["step"]): op["grad_output"] for op in terms if op}
    return [found[0, 2], found[1, 2]] if found.keys() == {(0, 2), (1, 2)} else []


def _formula(graph: Graph, operands: Sequence[Value], results: Sequence[Value]) -> Formula | None:
    needed = set(results)
    ops = live_ops([op for op in graph.ops if set(operands).isdisjoint(op.outputs)], needed)
    is_closed = needed <= {*operands, *(value for op in ops for value in op.outputs)}
    return Formula.of(operands, ops, results) if is_closed and all(map(is_elementwise, ops)) else None
