import time

import pytest
import torch
from torch import nn

import meshwright as mw
from tests.models import COLUMN, MLP, UNSEARCHED, Lambda, pairs, plain_plan
from tests.report.on_ranks import profiled


def why(plan, name):
    return " ".join(plan.explain(name).split())


@pytest.mark.parametrize(
    ("kind", "name", "phrase"),
    [
        ("flat", "layers.2.up.weight", "pinned by the hint '*.up.weight': ('tp', None)"),
        ("flat", "layers.2.down.weight", "tp splits dim 1: the hint '*.up.weight'"),
        ("flat", "layers.2.down.weight", "3}.up, then add in layers."),
        ("flat", "layers.2.down.weight", "stored as [1024@fsdp, 4096@tp], since the role of fsdp"),
        ("flat", "layers.2.down", "x all_reduce of"),
        ("flat", "layers.2.up", "fsdp splits dim 0: the role of fsdp is to split the rows of x"),
        ("flat", "x", "whole along tp: no hint"),
        ("pipeline", "layers.3.up.weight", "lies on stage 1, where the balance"),
        ("pipeline", "layers.3.up.weight", "since zero shards it"),
        ("searched", "layers.0.up.weight", "The nearest slower recipe"),
    ],
)
def test_an_explanation_names_what_decided(plans, kind, name, phrase):
    assert phrase in why(plans(kind), name)


def test_each_weight_is_traced_to_its_own_hint():
    model = Lambda(lambda m, x, y: m.a(x, y) + m.b(x, y), a=MLP(), b=MLP())
    plan = plain_plan(model, pairs(), {"tp": 2}, {"a.up.weight": COLUMN, "b.down.weight": (None, "tp")})
    assert "the hint 'a.up.weight'" in why(plan, "a.down.weight")
    assert "the hint 'b.down.weight'" in why(plan, "b.up.weight")
    # The input has the axis too, and had it first, but on a dim that the product sums over.
    plan = plain_plan(MLP(), pairs(), {"tp": 2}, {"x": (None, "tp"), "act": (None, "tp")})
    assert "splits dim 0: the hint 'act'" in why(plan, "up.weight")


def test_marks_unhinted_axes_and_the_search_are_named():
    model = Lambda(lambda m, x, y: mw.shard(m.up(x), None, "tp").sum(), up=nn.Linear(6, 8))
    assert "mw.shard with (None, 'tp')" in why(plain_plan(model, pairs(), {"tp": 2}), "up.weight")
    assert "no hint uses tp" in why(plain_plan(MLP(), pairs(), {"tp": 2}), "down.weight")
    assert "the search chose so" in why(mw.plan(MLP(), pairs(), mesh=mw.Mesh(x=2)), "down.weight")


def test_an_unknown_name_gets_the_nearest(plans):
    with pytest.raises(mw.MeshwrightError, match=r"nearest are layers\.0\.up\.weight"):
        plans("flat").explain("layers.0.up.wieght")
    with pytest.raises(mw.MeshwrightError, match="Give its name"):
        plans("flat").explain(nn.ReLU())


def test_a_comparison_shows_only_the_decisions_that_differ(plans):
    first, second = plans("flat"), plans("zero-bubble")
    text = " ".join(first.compare(second).split())
    assert "mesh Mesh(fsdp=4, tp=2) Mesh(pp=2, fsdp=2)" in text and "cluster" not in text
    assert f"{second.step_time / first.step_time - 1:+.1%}" in text
    assert "layers.{0-3}.up.weight ('tp', None) (None, None)" in text
    assert "differ" not in first.compare(first)
    assert "  parameters  " in first.compare(plans("one device")) and "parameters" not in text
    with pytest.raises(mw.MeshwrightError, match="another plan"):
        first.compare("plan.json")


@torch.library.custom_op("profiled::dawdle", mutates_args=())
def dawdle(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.02)
    return x.clone()


dawdle.register_fake(torch.empty_like)
dawdle.register_autograd(lambda ctx, grad: grad)


def test_a_profile_finds_the_module_that_the_prediction_missed():
    model, batch = MLP(), pairs()
    model.act = Lambda(lambda m, x: dawdle(x))
    expected = model(**batch).item()
    model, losses = mw.parallelize(model, batch, **UNSEARCHED), []

    def step():
        losses.append(model(**batch))
        losses[-1].backward()

    profile = mw.profile(model, step, steps=2)
    assert [loss.item() for loss in losses] == pytest.approx([expected] * 3)
    measured, predicted = profile.modules["act"]
    assert profile.step_time > measured.compute >= 0.02 > predicted.compute > 0
    assert profile.predicted_step_time == model.plan.step_time
    assert "act " in str(profile) and not model._meshwright_state.rank.stopwatches
    with pytest.raises(mw.MeshwrightError, match="never called the model"):
        mw.profile(model, lambda: None)
    with pytest.raises(mw.MeshwrightError, match="takes a function"):
        mw.profile(model, batch)


def test_a_profile_on_real_ranks_has_each_ranks_own_modules_and_collectives(two_ranks):
    for modules in two_ranks.run(profiled, {"mesh": mw.Mesh(tp=2), "hints": {"up.weight": COLUMN}}):
        assert modules["down"].measured.communication > 0 and modules["down"].predicted.communication > 0
        assert modules["act"].measured.communication == 0
    first, second = two_ranks.run(profiled, {"mesh": mw.Mesh(pp=2), "stages": {"up": 0, "down": 1}})
    assert first["up"].measured.compute > 0 and second["down"].measured.compute > 0 and "up" not in second
