"""Faults that other systems have had with uneven shards and pending sums."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.verification import reference as comparison
from meshwright.verification.simulator import Simulator
from tests.models import COLUMN, LLAMA_HINTS, MLP, ROW, Lambda, llama, pairs, tokens, verified_plan
from tests.rules.samples import real
from tests.sharding.random_programs import random_case

STATISTICS = {
    "mean": lambda h: h.mean(0),
    "variance": lambda h: h.var(0, correction=0) + h.var(),
    "maximum": lambda h: (h - 9).amax(0) + (h - 9).max(),
    "minimum": lambda h: (h + 9).amin(0),
}


@pytest.mark.parametrize(("rows", "ranks"), [(3, 2), (1, 4), (2, 4)])
@pytest.mark.parametrize("name", STATISTICS)
def test_statistics_over_uneven_and_empty_shards(name, rows, ranks):
    model = Lambda(lambda m, x: STATISTICS[name](x * m.scale).sin().sum(), scale=real(5))
    plan = verified_plan(model, (real(rows, 5),), {"dp": ranks})
    # One row has nothing to cut.
    assert plan.layout("x") == ("dp" if rows > 1 else None, None)
    assert "all_gather" not in {collective.op for collective in plan.collectives}


AFTER_A_PRODUCT = {
    "constant": lambda m, h: h + 10,
    "reversed": lambda m, h: 10 - h,
    "bias": lambda m, h: h + m.bias,
    "square": lambda m, h: h * h,
    "clamp": lambda m, h: h.clamp(-0.5, 0.5),
    "divisor": lambda m, h: m.bias / h,
    "cast": lambda m, h: h.long() * m.bias,
    "padding": lambda m, h: F.pad(h, (1, -1), value=2.0),
    "joined": lambda m, h: torch.cat([h, m.bias[None]])[1:],
}


@pytest.mark.parametrize("name", AFTER_A_PRODUCT)
def test_only_linear_ops_meet_a_pending_sum(name):
    def function(m, x):
        return AFTER_A_PRODUCT[name](m, F.linear(x, m.weight)).sin().sum()

    model = Lambda(function, weight=real(4, 7), bias=real(4))
    plan = verified_plan(model, (real(5, 7),), {"dp": 2, "tp": 3}, {"weight": ROW})
    assert plan.layout("x") == ("dp", "tp")


def test_the_bias_of_a_split_layer_counts_once():
    model = Lambda(lambda m, x: m.layer(x).square().sum(), layer=nn.Linear(7, 4).double())
    plan = verified_plan(model, (real(5, 7),), {"tp": 4}, {"layer.weight": ROW})
    assert "layer.bias.grad" in mw.verify(model, (real(5, 7),), plan)
    assert ("all_reduce", ("tp",)) in [(c.op, c.axes) for c in plan.collectives]


def test_a_sum_that_is_pending_on_two_axes_is_reduced_on_both():
    model = Lambda(lambda m, x: (x @ m.weight).square().sum(), weight=real(7, 4))
    plan = verified_plan(model, (real(5, 7),), {"a": 2, "b": 3}, {"weight": (("a", "b"), None)})
    assert {axis for c in plan.collectives if "reduce" in c.op for axis in c.axes} == {"a", "b"}


def mlp_case():
    return MLP(), pairs(), {"mesh": mw.Mesh(fsdp=2, tp=3), "hints": {"up.weight": COLUMN}}


def llama_case():
    hints = {**LLAMA_HINTS, "lm_head.weight": COLUMN, "model.layers.?": ("dp", "tp", None)}
    return llama(), tokens(), {"mesh": mw.Mesh(dp=2, tp=2), "hints": hints}


@pytest.mark.parametrize(
    "case",
    [mlp_case, llama_case, *(lambda seed=seed: random_case(seed) for seed in range(100, 103))],
    ids=["mlp", "llama", "random0", "random1", "random2"],
)
def test_the_collectives_that_run_are_those_in_the_plan(case, monkeypatch):
    simulators = []
    monkeypatch.setattr(
        comparison, "Simulator", lambda mesh: simulators.append(Simulator(mesh)) or simulators[-1]
    )
    model, batch, options = case()
    plan = mw.plan(model, batch, rng="global", **options)
    mw.verify(model, batch, plan)
    planned = Counter()
    for collective in plan.collectives:
        planned[collective.op, collective.bytes, collective.axes] += collective.count
    assert planned
    assert Counter(simulators[0].log) == planned
