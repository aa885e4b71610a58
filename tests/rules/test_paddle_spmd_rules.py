"""Our rules beside Paddle's: its answer where axes are simply carried along, and a right one elsewhere.

Each case is written in PyTorch and captured, so one of Paddle's ops may be several of ours.
"""

import functools
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Role
from meshwright.kernels.attention.sdpa import attention
from meshwright.rules.registry import rule_for
from meshwright.verification.check_rule import check_strategy
from tests.rules.checking import record
from tests.rules.inference import infer_backward, infer_forward

CASES = json.loads(Path(__file__).with_name("spmd_rules.json").read_text())["cases"]
PLAIN = [case for case in CASES if case["plain_propagation"]]
OTHERS = [case for case in CASES if not case["plain_propagation"]]
# We divide a pending sum by the whole count, so a mean's ranks hold terms of a sum.
REDUCTIONS = {"SUM": "sum", "AVG": "sum", "MAX": "max", "MIN": "min"}


def matmul(x, y, trans_x, trans_y):
    return (x.mT if trans_x and x.ndim > 1 else x) @ (y.mT if trans_y and y.ndim > 1 else y)


def reduction(x, reduce, axis, keepdim):
    function = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[reduce]
    return function(x, axis or list(range(x.ndim)), keepdim)


def layer_norm(x, scale, bias, epsilon, begin_norm_axis):
    rows, features = x.shape[:begin_norm_axis], x.shape[begin_norm_axis:]
    out, mean, rstd = torch.native_layer_norm(x, features, scale.view(features), bias.view(features), epsilon)
    return out, mean.view(rows), rstd.view(rows)


def reshape(x, shape):
    return x.reshape([size or x.shape[dim] for dim, size in enumerate(shape)])


def split(x, axis, num=None, sections=()):
    rest = x.shape[axis] - sum(size for size in sections if size != -1)
    return x.chunk(num, axis) if num else x.split([rest if size == -1 else size for size in sections], axis)


def sliced(x, axes, starts, ends):
    ranges = {axis % x.ndim: slice(start, end) for axis, start, end in zip(axes, starts, ends)}
    return x[tuple(ranges.get(dim, slice(None)) for dim in range(x.ndim))]


def cross_entropy(logits, label, soft_label, axis, ignore_index, **_):
    if soft_label:
        return logits.softmax(axis), -(label * logits.log_softmax(axis)).sum(axis, keepdim=True)
    classes, targets = logits.movedim(axis, 1), label.squeeze(axis)
    loss = F.cross_entropy(classes, targets, reduction="none", ignore_index=ignore_index)
    return logits.softmax(axis), loss.unsqueeze(axis)


def flash_attention(q, k, v, causal):
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]
    return F.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)


FUNCTIONS = {
    "matmul": matmul,
    "elementwise": lambda first, *rest: functools.reduce(torch.add, rest, first) if rest else first.tanh(),
    "where": torch.where,
    "reduction": reduction,
    "softmax": lambda x, axis: x.softmax(axis),
    "layer_norm": layer_norm,
    "embedding": lambda ids, weight, padding_idx, sparse: torch.embedding(weight, ids, padding_idx),
    "transpose": lambda x, perm: x.permute(perm),
    "reshape": reshape,
    "split": split,
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "slice": sliced,
    "squeeze": lambda x, axis: x.squeeze(axis) if axis else x.squeeze(),
    "unsqueeze": lambda x, axis: functools.reduce(torch.unsqueeze, axis, x),
    "cross_entropy_with_softmax": cross_entropy,
    "flash_attention": flash_attention,
}


def operands(case):
    shapes, attrs = case["input_shapes"], case["attrs"]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    if case["op"] == "where":
        tensors[0] = tensors[0] > 0
    elif case["op"] == "embedding":
        tensors[0] = torch.randint(shapes[1][0], shapes[0])
    elif case["op"] == "cross_entropy_with_softmax" and not attrs["soft_label"]:
        tensors[1] = torch.randint(shapes[0][attrs["axis"]], shapes[1])
    return tensors


class Translation:
    """A case as our ops, with what our rules infer for each of them."""

    def __init__(self, case):
        self.mesh = Mesh(**{f"m{axis}": size for axis, size in enumerate(case["mesh_shape"])})
        function = functools.partial(FUNCTIONS[case["op"]], **case["attrs"])
        recorded = record(function, *operands(case), training=False)
        self.ops, self.inputs, self.contents = recorded.program.ops, recorded.operands, recorded.contents
        self.outputs = [port.value for port in recorded.program.ports(Role.OUTPUT)]
        self.outputs += [op.outputs[1] for op in self.ops if op.target is attention]
        assert [list(value.shape) for value in self.outputs] == case["output_shapes"]
        assert all(map(rule_for, self.ops))
        is_forward = case["direction"] == "forward"
        given, side = (self.inputs, "input") if is_forward else (self.outputs, "output")
        self._known = dict(zip(given, self.layouts(case[f"{side}_dims_mappings"], given)))
        self.inferences = {}
        self._infer(is_forward)

    def layouts(self, mappings, values):
        specs = [[None if axis < 0 else self.mesh.axes[axis] for axis in mapping] for mapping in mappings]
        return [Layout.of(spec, value.shape, self.mesh) for spec, value in zip(specs, values, strict=True)]

    def taken(self, value):
        """The layouts in which ops read an input. One that is returned as it is keeps its own."""
        pairs = [pair for op in self.ops for pair in zip(op.inputs, self.inferences[op].inputs)]
        return {layout for operand, layout in pairs if operand is value} or {self._layout(value)}

    def made(self, value):
        pairs = [pair for op in self.ops for pair in zip(op.outputs, self.inferences[op].outputs)]
        return dict(pairs).get(value) or self._layout(value)

    def _layout(self, value):
        return self._known.get(value) or Layout.replicated(value.ndim)

    def _infer(self, is_forward):
        """Sweep in the case's direction. Only what one op has taught another travels back."""
        for direction in (is_forward, not is_forward) * 2:
            for op in self.ops if direction else reversed(self.ops):
                layouts = [self._layout(value) for value in (op.inputs if direction else op.outputs)]
                if old := self.inferences.get(op):
                    used = old.inputs if direction else old.outputs
                    if all(new.axes <= known.axes for new, known in zip(layouts, used)):
                        continue
                found = (infer_forward if direction else infer_backward)(op, layouts, self.mesh)
                self.inferences[op] = found
                self._known.update(zip(op.outputs, found.outputs))
                for value, layout in zip(op.inputs, found.inputs):
                    if not layout.axes <= self._layout(value).axes:
                        self._known[value] = layout


@pytest.mark.parametrize("case", PLAIN, ids=lambda case: case["id"])
def test_plain_propagation_gives_paddles_answer(case):
    ours = Translation(case)
    inputs = ours.layouts(case["expected_input_dims_mappings"], ours.inputs)
    assert [ours.taken(value) for value in ours.inputs] == [{layout} for layout in inputs]
    kind = REDUCTIONS.get(case["expected_partial_type"])
    outputs = ours.layouts(case["expected_output_dims_mappings"], ours.outputs)
    assert [ours.made(value) for value in ours.outputs] == [
        layout.with_partial((ours.mesh.axes[axis], kind) for axis in pending)
        for layout, pending in zip(outputs, case["expected_partial_dims"], strict=True)
    ]


@pytest.mark.parametrize("case", OTHERS, ids=lambda case: case["id"])
def test_any_other_answer_is_right(case):
    ours = Translation(case)
    for op in ours.ops:
        check_strategy(op, ours.contents, ours.inferences[op].strategy, ours.mesh)
