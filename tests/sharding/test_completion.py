"""What a few hints imply for the other tensors."""

import torch.nn.functional as F

import meshwright as mw
from meshwright.capture.batch import Batch
from meshwright.capture.trace import Request
from meshwright.compiler.compile import compile_step
from meshwright.ir.layout import Cut
from tests.models import COLUMN, MLP, ROW, Lambda, pairs, verified_plan
from tests.rules.samples import real


def layouts_in_use(model, batch, plan):
    return compile_step(model, Batch.of_example(model, batch), plan.options, Request()).sharding.in_use


def test_a_hint_travels_forward_and_backward():
    for hints in ({"up.weight": COLUMN}, {"down.weight": ROW}, {"act": ("dp", "tp")}):
        plan = verified_plan(MLP(), pairs(), {"dp": 2, "tp": 3}, hints)
        found = [plan.layout(name) for name in ("up.weight", "up.bias", "up", "down.weight", "down.bias")]
        assert found == [COLUMN, ("tp",), ("dp", "tp"), ROW, (None,)]


def test_hints_that_conflict_are_both_kept():
    model, batch = MLP(), pairs()
    plan = verified_plan(model, batch, {"tp": 2}, {"up.weight": COLUMN, "down.weight": COLUMN})
    in_use = layouts_in_use(model, batch, plan)
    assert in_use["up.weight"].spec == in_use["down.weight"].spec == COLUMN
    assert "all_gather" in {collective.op for collective in plan.collectives}


def test_a_hint_on_fused_projections_cuts_each_of_them():
    def gated(m, x):
        gate, up = F.linear(x, m.fused).chunk(2, -1)
        return F.linear(gate.sigmoid() * up, m.down).square().sum()

    model, batch = Lambda(gated, fused=real(10, 4), down=real(4, 5)), (real(3, 4),)
    plan = verified_plan(model, batch, {"tp": 3}, {"fused": COLUMN})
    assert layouts_in_use(model, batch, plan)["fused"].dims[0] == (Cut("tp", 2, 5),)
    assert plan.layout("down") == ROW


def test_two_axes_that_each_halve_a_dim_do_not_nest():
    def branches(m, x):
        h = x * m.scale
        return mw.shard(h.sin(), None, "a").sum() + mw.shard(h.cos(), None, "b").sum()

    plan = verified_plan(Lambda(branches, scale=real(8)), (real(3, 8),), {"a": 2, "b": 2}, search=False)
    assert plan.layout("scale") in [("a",), ("b",)]
