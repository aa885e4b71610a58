"""Layouts inferred from a rule, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

from meshwright.errors import RuleError
from meshwright.ir.layout import Cut, Layout
from meshwright.ir.mesh import Mesh
from meshwright.rules.registry import rule_for
from meshwright.rules.strategy import (
    Strategy,
    pass_partials,
    strategies,
)
from meshwright.verification.check_rule import check_strategy
from tests.rules.checking import record
from tests.rules.inference import infer_backward, infer_forward
from tests.rules.samples import ids, real

MESH = Mesh(a=2, b=3)


def only_op(function, *shapes):
    (op,) = record(function, *(real(*shape) for shape in shapes), training=False).program.ops
    return op


def forward(op, *specs):
    return infer_forward(op, [Layout.of(s, v.shape, MESH) for s, v in zip(specs, op.inputs)], MESH)


def backward(op, *specs):
    return infer_backward(op, [Layout.of(s, v.shape, MESH) for s, v in zip(specs, op.outputs)], MESH)


def specs(layouts):
    return [layout.spec for layout in layouts]


def test_a_sharded_dim_wins_over_a_replicated_one():
    found = forward(only_op(torch.matmul, (4, 6), (6, 9)), ("a", "b"), (None, None))
    assert specs(found.inputs) == [("a", "b"), ("b", None)]
    assert found.resharded == (1,)
    assert found.outputs == (Layout.of(("a", None), (4, 9), MESH, b="sum"),)


def test_in_a_conflict_the_smaller_operand_moves():
    op = only_op(torch.matmul, (60, 6), (6, 4))
    assert forward(op, ("a", None), (None, "a")).resharded == (1,)
    op = only_op(torch.matmul, (4, 6), (6, 60))
    assert forward(op, ("a", None), (None, "a")).resharded == (0,)


def test_backward_inference_reaches_every_operand():
    found = backward(only_op(F.linear, (4, 5, 6), (9, 6)), ("a", None, "b"))
    assert specs(found.inputs) == [("a", None, None), ("b", None)]
    assert found.resharded == ()


def test_a_dim_that_must_stay_whole_is_resharded_in_both_directions():
    op = only_op(lambda x: x.softmax(-1), (4, 6))
    for found in (forward(op, ("a", "b")), backward(op, ("a", "b"))):
        assert specs(found.inputs + found.outputs) == [("a", None)] * 2
        assert found.resharded == (0,)


def test_operands_broadcast_from_the_right_and_a_dim_of_one_stays_whole():
    op = only_op(torch.add, (4, 1, 6), (5, 1))
    assert specs(backward(op, ("a", "b", None)).inputs) == [("a", None, None), ("b", None)]
    assert specs(forward(op, (None, None, "b"), ("a", None)).outputs) == [(None, "a", "b")]


def test_a_reshape_carries_axes_into_one_dim_and_back():
    op = only_op(lambda x: x.reshape(30), (5, 6))
    (folded,) = forward(op, ("a", "b")).outputs
    assert folded.dims == ((Cut("a", 1, 5), Cut("b", 5, 3)),)
    assert specs(infer_backward(op, [folded], MESH).inputs) == [("a", "b")]


def test_a_split_of_sharded_sections_needs_a_blocked_operand():
    op = only_op(lambda x: x.chunk(3, -1), (5, 12))
    assert backward(op, (None, "a"), (None, None), (None, None)).inputs[0].dims[1] == (Cut("a", 3, 2),)
    assert forward(op, (None, "a")).resharded == (0,)


@pytest.mark.parametrize(
    ("function", "pending", "passes"),
    [
        (torch.add, (True, True), True),
        (torch.add, (True, False), False),
        (torch.mul, (True, True), False),
        (torch.mul, (False, True), True),
        (torch.div, (True, False), True),
        (torch.div, (False, True), False),
        (torch.maximum, (True, True), False),
    ],
)
def test_a_pending_sum_passes_only_where_the_op_is_linear(function, pending, passes):
    given = [Layout(((),), (("a", "sum"),) if is_pending else ()) for is_pending in pending]
    found = infer_forward(only_op(function, (6,), (6,)), given, MESH)
    assert bool(found.outputs[0].partial) == passes
    assert bool(found.resharded) != passes


def test_a_pending_maximum_never_passes():
    found = infer_forward(only_op(torch.neg, (6,)), [Layout(((),), (("a", "max"),))], MESH)
    assert found.inputs == found.outputs == (Layout.replicated(1),)


def test_a_pending_sum_leaves_each_rank_one_range_of_a_table():
    recorded = record(F.embedding, ids(6, 5), real(6, 4), training=False)
    (op,) = recorded.program.ops
    by_rows = Strategy((("row", Cut("a", 1, 2)), ("row", Cut("b", 2, 3))))
    given = [Layout(((), ()), (("a", "sum"),)), Layout.replicated(1)]
    check_strategy(op, recorded.contents, pass_partials(rule_for(op), by_rows, given, bool), MESH)


def test_an_op_with_no_rule_runs_whole():
    op = only_op(torch.median, (6, 6))
    assert rule_for(op) is None
    assert forward(op, ("a", "b")).inputs == (Layout.replicated(2),)


def test_each_axis_of_a_product_has_three_factors_two_pending_sums_or_nothing():
    rule = rule_for(only_op(torch.matmul, (6, 6), (6, 6)))
    assert len(set(strategies(rule, MESH))) == 6 * 6
    assert len(strategies(rule, Mesh(a=1, b=3))) == 6


@pytest.mark.parametrize("infer", [infer_forward, infer_backward])
def test_a_spec_of_the_wrong_rank_names_the_op(infer):
    with pytest.raises(RuleError, match=r"aten\.tanh.*\[2\] dims.*\[3\] dims"):
        infer(only_op(torch.tanh, (4, 6)), [Layout.replicated(3)], MESH)
