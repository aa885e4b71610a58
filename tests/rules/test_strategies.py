"""Every strategy of every rule gives the whole op's result."""

import functools

import pytest
import torch

from meshwright.errors import RuleError
from meshwright.ir.program import Value, map_leaves, target_name
from meshwright.kernels.moe.experts import EXPERTS
from meshwright.rules.registry import override, pointwise, registered, rule_for, temporary_overrides
from meshwright.rules.rule import FIRST, einsum
from meshwright.torch_internals import OpOverload
from meshwright.verification.check_rule import check_every_strategy
from tests.rules.checking import record, record_call
from tests.rules.samples import SAMPLES, real

aten = torch.ops.aten


@functools.cache
def recording(name):
    function, *operands = SAMPLES[name]
    return (record_call if isinstance(function, OpOverload) else record)(function, *operands)


def signature(op):
    def describe(leaf):
        return (leaf.shape, leaf.dtype) if isinstance(leaf, Value) else repr(leaf)

    return op.target, map_leaves(describe, tuple(op.args.values()))


@pytest.mark.parametrize("name", SAMPLES)
def test_every_strategy_gives_the_whole_result(name):
    ops = {signature(op): op for op in recording(name).program.ops}.values()
    assert ops
    assert [op.name for op in ops if rule_for(op) is None] == []
    for op in ops:
        check_every_strategy(op, recording(name).contents)


def test_every_rule_has_a_sample_that_it_can_shard():
    ops = [op for name in SAMPLES for op in recording(name).program.ops]
    sharded = {op.target for op in ops if (rule := rule_for(op)) and rule.free}
    # The experts' kernels hand each other private rows, so tests/sharding checks them together.
    assert sorted(map(target_name, set(registered()) - sharded - set(EXPERTS))) == []


@pytest.mark.parametrize(
    ("function", "target", "wrong"),
    [
        (lambda x: x.softmax(1), aten._softmax.default, pointwise),
        (lambda x: x + 10, aten.add.Tensor, lambda op: pointwise(op, linear=FIRST)),
        (lambda x: x.amax(1), aten.amax.default, lambda op: einsum(op, "m k -> m")),
    ],
    ids=["a dim that must stay whole", "not linear", "the wrong reduction"],
)
def test_a_wrong_rule_is_caught(function, target, wrong):
    recorded = record(function, real(6, 5), training=False)
    (op,) = recorded.program.ops
    with temporary_overrides(), pytest.raises(RuleError, match=op.name):
        override(target, rule=wrong)
        check_every_strategy(op, recorded.contents)
