"""A partial sum that meets a zero divisor or an infinite factor gives one device's infinity, and no NaN."""

import math

import pytest
import torch
import torch.nn.functional as F

import meshwright as mw
from meshwright.capture.batch import Batch
from meshwright.capture.trace import Request
from meshwright.compiler.compile import compile_step
from tests.models import Lambda, plain_plan

# The two ranks' terms have opposite signs. The last column is zero.
X = torch.tensor([[3.0, 1.0, 0.0], [2.0, 2.0, 0.0], [-1.0, -2.0, 0.0], [-1.0, 0.0, 0.0]])

SCALINGS = {
    "by the number zero": lambda total, x: total / 0,
    "by a sum": lambda total, x: total / x[:, 2].sum(),
    "by a count": lambda total, x: total / (x > 9).sum(),
    "by a size": lambda total, x: total / (x.shape[0] - 4),
    "by a root": lambda total, x: total / x[:, 2].square().sum().sqrt(),
    "times the number": lambda total, x: total * -math.inf,
    "times a literal": lambda total, x: total * torch.tensor(math.inf),
    "times a reciprocal": lambda total, x: x[:, 2].abs().sum().reciprocal() * total,
    "times a logarithm": lambda total, x: total * (x > 9).sum().log(),
    "times an exponential": lambda total, x: total * ((x > 0).sum() * 100.0).exp(),
    "in a matmul": lambda total, x: (total.view(1, 1) @ torch.full((1, 1), math.inf)).sum(),
}


@pytest.mark.parametrize("scale", SCALINGS.values(), ids=SCALINGS)
def test_infinity_stays_infinity(scale):
    model = Lambda(lambda m, x: scale((x * m.w).sum(), x), w=torch.ones(3))
    assert model(X).isinf()
    assert mw.verify(model, {"x": X}, plain_plan(model, {"x": X}, {"dp": 2}))["loss"] == 0


def test_an_infinite_gradient_stays_infinite():
    model = Lambda(lambda m, x: (x * m.w.sqrt()).sum(), w=torch.zeros(3))
    assert mw.verify(model, {"x": X}, plain_plan(model, {"x": X}, {"dp": 2}))["w.grad"] == 0


def scaled_partials(model, batch, **options):
    """The multiplications and divisions of forward through which a partial sum passes."""
    plan = plain_plan(model, batch, {"dp": 2}, **options)
    assert mw.verify(model, batch, plan)
    step = compile_step(model, Batch.of_example(model, batch), plan.options, Request())
    passing = [
        op.name.split(".")[1]
        for op in step.rank_programs[0].forward
        if op.output.layout.partial and "." in op.name
    ]
    return [name for name in passing if name in ("mul", "div")]


@pytest.mark.parametrize(
    ("scale", "name"),
    [
        (lambda total, x: total / x.shape[0], "div"),
        (lambda total, x: total / (x > 9).sum().clamp(min=1), "div"),
        (lambda total, x: total * (x.square().sum() + 1e-6).rsqrt(), "mul"),
    ],
)
def test_a_safe_factor_needs_no_earlier_reduction(scale, name):
    model = Lambda(lambda m, x: scale((x * m.w).sum(), x), w=torch.ones(3))
    assert scaled_partials(model, {"x": X}) == [name]


@pytest.mark.parametrize(
    "options", [{}, {"microbatches": 2, "passes": ["microbatches"]}], ids=["whole", "split"]
)
@pytest.mark.parametrize("labels", [[0, -100, 2, 1], [-100] * 4], ids=["some", "none"])
def test_a_mean_over_labels_needs_no_earlier_reduction(labels, options):
    model = Lambda(lambda m, x, y: F.cross_entropy(x * m.w, y), w=torch.ones(3))
    assert scaled_partials(model, {"x": X, "y": torch.tensor(labels)}, **options) == ["div"]
