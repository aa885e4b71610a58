"""Whatever the hints, a plan gives the results of one device."""

import random
from dataclasses import replace

import pytest
import torch

import meshwright as mw
from meshwright.capture.batch import Batch
from meshwright.capture.trace import Request
from meshwright.compiler.compile import compile_step
from meshwright.verification.reference import run_eagerly, run_simulated
from tests.sharding.random_programs import random_case


@pytest.mark.parametrize("seed", range(14))
@pytest.mark.sampled(2)
def test_a_random_program_under_random_hints(seed):
    model, batch, options = random_case(seed)
    errors = mw.verify(model, batch, mw.plan(model, batch, **options))
    assert {"loss", "entry.weight.grad"} <= errors.keys()
    assert max(errors.values()) < 1e-9


def resized_to(step, sizes):
    trace = replace(step.trace, program=replace(step.trace.program, sizes=sizes))
    return replace(step, captured=replace(step.captured, trace=trace))


@pytest.mark.parametrize("seed", range(14, 20))
@pytest.mark.sampled(2)
def test_the_same_program_is_right_at_other_sizes(seed):
    model, example, options = random_case(seed)
    options = mw.plan(model, example, rng="global", **options).options
    step = compile_step(model, Batch.of_example(model, example), options, Request())
    shapes = [(rows, length) for rows in range(1, 9) for length in range(2, 10)]
    width, checked = example["x"].shape[-1], 0
    for shape in random.Random(seed).sample(shapes, len(shapes)):
        x = torch.randn(*shape, width, dtype=torch.float64, requires_grad=example["x"].requires_grad)
        batch = Batch.of_example(model, {"x": x, "labels": torch.randint(width, shape)})
        if checked == 2 or (sizes := step.trace.bind(batch)) is None:
            continue
        resized = resized_to(step, sizes)
        ours = run_simulated(model, batch, resized, options.mesh, 0)
        theirs = run_eagerly(model, batch, resized, 0)
        torch.testing.assert_close(ours.outputs, theirs.outputs, rtol=1e-9, atol=1e-9)
        torch.testing.assert_close(ours.gradients, theirs.gradients, rtol=1e-9, atol=1e-9)
        checked += 1
    assert checked
