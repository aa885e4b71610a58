"""The per-op search, against exhaustive search and the joint integer program."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import meshwright as mw
from meshwright.capture.batch import Batch
from meshwright.capture.trace import Request
from meshwright.compiler.compile import capture_step, fold_step, lay_out
from meshwright.compiler.options import Options
from meshwright.search import layouts
from meshwright.search.candidates import CandidateSearch
from meshwright.search.free_axes import search_free_axes
from meshwright.search.layout_costs import LayoutCosts
from meshwright.search.problem import SearchProblem
from meshwright.search.solver import MemoryBudget, solve, total
from meshwright.search.space import Space
from tests.models import randomised
from tests.passes.subjects import Language, sentences
from tests.search.subjects import feedforward, language


@pytest.mark.parametrize("seed", range(20))
def test_the_solver_finds_what_exhaustive_search_does(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 4, 8)
    own = [rng.random(count) for count in counts]
    edges = [pair for pair in itertools.combinations(range(8), 2) if rng.random() < 0.45]
    pairs = {(i, j): rng.random((counts[i], counts[j])) for i, j in edges}
    held = {site: rng.random(counts[site]) for site in range(0, 8, 2)}
    budget = MemoryBudget(
        held, {site: size / 3 for site, size in held.items()}, rng.uniform(0.5, 3), 1.5, 50.0
    )

    def cost(picks):
        return total(own, pairs, picks) + budget.cost(picks)

    best = min(map(cost, itertools.product(*map(range, counts))))
    assert cost(solve(own, pairs, budget, [0] * 8)) == pytest.approx(best, rel=1e-3)


SIZES = [(65536, 512, 2048), (256, 8192, 32768), (8192, 4096, 16384), (4096, 16384, 2048)]


@pytest.mark.parametrize(
    "sizes", [SIZES[2], *(pytest.param(s, marks=pytest.mark.full) for s in SIZES if s != SIZES[2])], ids=str
)
def test_no_hints_on_one_axis_do_better(sizes):
    model, batch = feedforward(*sizes)
    setting = {"cluster": "1x4xA100", "mesh": mw.Mesh(a=4)}
    specs = [(None, None), ("a", None), (None, "a")]
    hinted = [
        mw.plan(
            model, batch, hints=dict(zip(("x", "up.weight", "down.weight"), chosen)), search=False, **setting
        )
        for chosen in itertools.product(specs, repeat=3)
    ]
    assert mw.plan(model, batch, **setting).step_time <= 1.01 * min(plan.step_time for plan in hinted)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.sampled(2)
def test_one_axis_at_a_time_comes_near_the_joint_program(sizes, monkeypatch):
    monkeypatch.setattr(
        "meshwright.search.candidates.EXPOSED_FRACTION", 1.0
    )  # One sum, so that the joint optimum is exact.
    model, batch = feedforward(*sizes)
    options = Options.parse({"cluster": "2x4xA100@400", "mesh": mw.Mesh(a=2, b=4)}, 1)
    captured = capture_step(model, Batch.of_example(model, batch), options, Request(), is_first=True)
    context, _, graph = fold_step(captured, options)
    problem = SearchProblem(captured, graph, context, options)
    candidates = CandidateSearch(problem, options, Space(problem, options), lambda doing: True)
    start = lay_out(captured, graph, captured.rows, options, {})
    settings = candidates.settings(options.mesh, problem.batch_size, 1, 1, 1e12)
    search = layouts.LayoutSearch(
        LayoutCosts(graph, settings), candidates.limits(start), settings.exposed_fraction
    )
    joint = search.improve(start, ["a", "b"])[1]
    monkeypatch.setattr(layouts, "_JOINT_AXES", 1)
    (choices, _), *_ = search_free_axes(candidates, options, ["a", "b"], 1e12, lambda doing: True)
    swept = search.cost(lay_out(captured, graph, captured.rows, replace(options, choices=choices), {}))
    assert swept <= 1.01 * joint


def test_it_finds_data_and_tensor_parallelism():
    setting = {"cluster": "1x4xA100", "mesh": mw.Mesh(a=4)}
    tall, wide = (mw.plan(*feedforward(*sizes), **setting) for sizes in SIZES[:2])
    assert (tall.layout("x"), tall.layout("up.weight")) == (("a", None), (None, None))
    assert (wide.layout("up.weight"), wide.layout("down.weight")) == (("a", None), (None, "a"))


def test_a_limit_makes_it_store_weights_in_shards():
    model, batch = language(rows=32, length=64, width=2048)
    setting = {"cluster": "1x4xA100", "mesh": mw.Mesh(a=4)}
    replicated = mw.plan(model, batch, mesh=mw.Mesh(dp=4), cluster="1x4xA100", search=False)
    plan = mw.plan(model, batch, memory_limit=0.45 * replicated.peak_memory, **setting)
    assert plan.fits
    assert plan.prediction.memory["weights"] < 0.5 * replicated.prediction.memory["weights"]


def test_tp_splits_the_blocks_even_where_that_does_not_pay_and_never_the_batch():
    plan = mw.plan(Language(), sentences(), mesh=mw.Mesh(tp=2))
    assert all("tp" in plan.layout(f"blocks.1.{name}.weight") for name in ("qkv", "out", "up", "down"))
    assert all(plan.layout(name)[0] is None for name in ("ids", "blocks.0", "blocks.1.up"))


def test_hints_are_kept_and_the_rest_is_searched():
    model, batch = language(rows=2, width=4096)
    setting = {"cluster": "1x4xA100", "mesh": mw.Mesh(tp=4), "hints": {"*.up.weight": (None, "tp")}}
    searched, completed = (mw.plan(model, batch, search=search, **setting) for search in (True, False))
    assert not [c for c in searched.collectives if c.module.endswith(".up") and c.bytes >= 4096 * 8194 * 2]
    assert "tp" in searched.layout("blocks.0.qkv.weight")
    assert searched.step_time < completed.step_time


@pytest.mark.parametrize(
    "junk", [("a", "m", "0", "7"), ("a", "k", "1", "__import__"), ("a", "0,1", "", ""), ("z", "n", "1", "2")]
)
@pytest.mark.sampled(2)
def test_choices_that_no_longer_fit_cost_no_result(junk):
    model, batch = randomised(Language(layers=1)), sentences()
    plan = mw.plan(model, batch, mesh=mw.Mesh(tp=2), time_budget=0)
    found = mw.plan(model, batch, mesh=mw.Mesh(a=2)).options
    choices = replace(found.choices, entries=dict.fromkeys(found.choices.entries, (junk,)))
    assert mw.verify(model, batch, replace(plan, options=replace(found, choices=choices)))
