"""Pipelined models equal one device over three steps, in the simulator."""

import functools

import pytest
import torch

import meshwright as mw
from meshwright.capture.batch import Batch
from meshwright.capture.trace import Request
from meshwright.compiler.compile import capture_step, shard_step
from meshwright.compiler.options import Options
from tests import models
from tests.pipeline.subjects import SCHEDULES, UNet, assert_three_steps_equal, pictures

SUBJECTS = {
    "llama": (lambda: models.llama(layers=3), models.tokens),
    "gpt2": (lambda: models.gpt2(layers=3), models.tokens),
    "bert": (lambda: models.bert(layers=2), models.tokens),
    "t5": (lambda: models.t5(layers=2), models.translations),
    "vit": (lambda: models.vit(layers=3), models.images),
    "unet": (UNet, pictures),
}
ROWS = 7  # In 4 or 5 microbatches, which are then uneven.


@functools.cache
def captured(name):
    torch.manual_seed(0)
    make_model, make_batch = SUBJECTS[name]
    model, make_batch = models.randomised(make_model()), functools.partial(make_batch, rows=ROWS, padded=True)
    batch = Batch.of_example(model, make_batch())
    return model, make_batch, capture_step(model, batch, Options.parse({}, 1), Request(), is_first=True)


def check(name, mesh, **given):
    model, make_batch, capture = captured(name)
    step = shard_step(
        capture, Options.parse({"mesh": mesh, "rng": "global", "recompute": "none", **given}, 1)
    )
    assert all(program.forward for program in step.rank_programs)
    assert len(step.rank_programs) >= mesh.pp_size
    assert_three_steps_equal(model, step, mesh, make_batch)
    return step


def grid():
    """CI takes its sample from one depth for each model and schedule."""
    for i, name in enumerate(SUBJECTS):
        for j, schedule in enumerate(SCHEDULES):
            for depth in (2, 3, 4):
                marks = [] if (i + j + depth) % 3 == 0 else [pytest.mark.full]
                yield pytest.param(name, schedule, depth, marks=marks)


@pytest.mark.parametrize(("name", "schedule", "depth"), list(grid()))
@pytest.mark.sampled(3)
def test_every_schedule(name, schedule, depth):
    check(name, mw.Mesh(pp=depth), schedule=schedule, microbatches=4 + depth % 2)


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        pytest.param(name, schedule, marks=[] if i % 5 == j else [pytest.mark.full])
        for i, name in enumerate(SUBJECTS)
        for j, schedule in enumerate(SCHEDULES)
    ],
)
@pytest.mark.sampled(3)
def test_three_axes(name, schedule):
    step = check(name, mw.Mesh(pp=2, fsdp=2, tp=2), schedule=schedule, microbatches=3)
    assert name == "unet" or any("tp" in layout.axes for layout in step.sharding.in_use.values())


@pytest.mark.parametrize("name", ["t5", "unet"])
def test_values_skip_stages(name):
    step = check(name, mw.Mesh(pp=4), microbatches=2)
    assert any(target - source > 1 for source, target in step.pipeline.messages)
