"""What no program can honour runs eagerly or, with `eager=False`, gets one clear error."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.errors import BatchError, CaptureError, EagerWarning, HintError, PlanError
from tests.models import MLP, Lambda, pairs, plain_plan


def count_calls(m, h):
    m.calls = getattr(m, "calls", 0) + 1
    return h * m.calls


def carry_a_tensor(m, h):
    m.previous = h.detach() + getattr(m, "previous", 0)
    return h + m.previous


def remember_the_first_batch(m, h):
    if not hasattr(m, "first"):
        m.first = h.detach().mean()
    return h - m.first


def initialise_from_the_first_batch(m, h):
    if not hasattr(m, "is_ready"):
        m.w.data.copy_(h.detach().mean(0))
        m.is_ready = True
    return h


def scale_the_first_call(m, h):
    scale, m.is_warm = 1.0 if hasattr(m, "is_warm") else 0.1, True
    return h * scale


def count_in_a_closure(m, h, counter=itertools.count(1)):  # noqa: B008
    return h * next(counter)


def reseed(m, h):
    torch.manual_seed(1)
    return h * torch.rand_like(h)


OUTSIDE = torch.ones(6, requires_grad=True)
PRIVATE = random.Random(0)
REFUSED = {
    "branch": (lambda m, h: h if h.sum() > 0 else -h, r"(?s)branches on the values.*h\.sum\(\) > 0"),
    "item": (lambda m, h: h / h.max().item(), r"(?s)reads them into Python.*test_refusals\.py"),
    "tolist": (lambda m, h: h * h[0].tolist()[0], "reads them into Python"),
    "numpy": (lambda m, h: h * h.detach().numpy().max(), "reads them into Python"),
    "chance": (lambda m, h: h if torch.rand(()) < 0.5 else -h, "branches on the values"),
    "mask": (lambda m, h: h[h > 0], "depends on the values"),
    "counter": (count_calls, "carries state.*calls"),
    "recurrence": (carry_a_tensor, "carries state.*previous"),
    "first_batch": (remember_the_first_batch, "carries state.*first"),
    "initialisation": (initialise_from_the_first_batch, "carries state"),
    "first_call": (scale_the_first_call, "carries state"),
    "closure": (count_in_a_closure, "carries state"),
    "private_random": (lambda m, h: h * PRIVATE.random(), "carries state"),
    "python_random": (lambda m, h: h * random.random(), "Python's or NumPy's"),
    "numpy_random": (lambda m, h: h * np.random.rand(), "Python's or NumPy's"),
    "generator": (lambda m, h: h * torch.rand(6, generator=torch.Generator()), "generator of its own"),
    "reseed": (reseed, "seeds or rewinds"),
    "unregistered": (lambda m, h: h * OUTSIDE, "Register it"),
    "checkpointed_statistics": (lambda m, h: checkpoint(m.norm, h, use_reentrant=True), "during backward"),
    "own_mistake": (lambda m, h: h @ h, r"(?s)failed on this batch.*h @ h"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_model(name):
    function, message = REFUSED[name]
    model = Lambda(lambda m, x: function(m, x * m.w), w=torch.randn(6), norm=nn.BatchNorm1d(6))
    attributes, weight = set(vars(model)), model.w
    with pytest.raises(CaptureError, match=message):
        plain_plan(model, (torch.randn(5, 6),), {"dp": 2})
    assert set(vars(model)) == attributes
    assert model.w is weight


def trained_eagerly():
    # Capture cannot put back the state of an iterator or of a private generator.
    for name in sorted(REFUSED.keys() - {"closure", "private_random", "own_mistake"}):
        function, results = REFUSED[name][0], []
        for is_parallel in (True, False):
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(0)
            model = Lambda(
                lambda m, x, f=function: f(m, x * m.w).sin().sum(), w=torch.randn(6), norm=nn.BatchNorm1d(6)
            )
            batches, OUTSIDE.grad = torch.randn(2, 5, 6), None
            if is_parallel:
                with pytest.warns(EagerWarning):
                    model = mw.parallelize(model, (batches[0],), mesh=mw.Mesh(fsdp=2), rng="global")
            for x in batches:
                model(x).backward()
            tensors = [model.w, model.w.grad, model.norm.running_mean, OUTSIDE.grad]
            results.append([x.tolist() for x in tensors if x is not None])
        torch.testing.assert_close(
            *results, rtol=1e-4, atol=1e-5, msg=lambda text, name=name: f"{name}: {text}"
        )


def test_each_runs_eagerly_by_default(two_ranks):
    two_ranks.run(trained_eagerly)


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"upp.weight": ("tp", None)}, "matches no parameter.*nearest names are up.weight"),
        ({"up.weight": ("mp", None)}, "names axis 'mp'"),
        ({"up.weight": ("tp", "tp")}, "axis 'tp' twice"),
        ({"up.weight": ("tp",)}, "has 1 entries, and the tensor has 2 dims"),
        ({"act": ("tp",)}, "the output of act has 1 entries"),
        ({"up.weight": ("tp", None), "*.weight": (None, "tp")}, "disagree"),
    ],
)
def test_hints(hints, message):
    with pytest.raises(HintError, match=message):
        plain_plan(MLP(), pairs(), {"tp": 2}, hints)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: mw.shard(x * m.w, "mp", None), "names axis 'mp'"),
        (lambda m, x: mw.shard(x * m.w, "tp"), "has 1 entries"),
        (lambda m, x: mw.shard_call(torch.mul, [None])(x, m.w), "1 specs for the 2 inputs"),
    ],
)
def test_hints_inside_the_model(function, message):
    with pytest.raises(HintError, match=message):
        plain_plan(Lambda(function, w=torch.randn(6)), (torch.randn(5, 6),), {"tp": 2})


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ("text", "The batch is a str"),
        ({"x": torch.ones(2, 6)}, "missing a required argument: 'y'"),
        ({"x": torch.ones(2, 6), "y": np.ones((2, 6))}, "y in the batch is a ndarray"),
    ],
)
def test_batches(batch, message):
    with pytest.raises(BatchError, match=message):
        plain_plan(MLP(), batch, {"dp": 2})


def test_an_output_that_the_model_lacks():
    model = Lambda(lambda m, x: {"loss": (x * m.w).sum(), "scores": x}, w=torch.randn(6))
    with pytest.raises(PlanError, match="It returns loss, scores"):
        plain_plan(model, (torch.randn(5, 6),), {"dp": 2}, outputs=["logits"])
