"""Eager plans equal one device, in the simulator."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import meshwright as mw
from meshwright.errors import CaptureError, VerificationError
from meshwright.runtime.eager import partials
from tests.eager_executor.uncapturable import MODELS, Branching, Net, batch
from tests.models import Lambda
from tests.training.decoder import HINTS, Decoder, text

MESHES = [{"fsdp": 2, "tp": 2}, {"pp": 2, "dp": 2}, {"dp": 3}, {"fsdp": 4}, {"tp": 3}, {"cp": 2, "fsdp": 2}]


def planned(model, example, mesh, **options):
    return mw.plan(model, example, mesh=mw.Mesh(**mesh), time_budget=0, **options)


@pytest.mark.parametrize("mesh", MESHES[:2], ids=str)
@pytest.mark.parametrize("kind", MODELS)
def test_what_capture_refuses_runs_eagerly(kind, mesh):
    model, example = kind().double(), batch()
    plan = planned(model, example, mesh)
    assert plan.eager
    assert max(mw.verify(model, example, plan).values()) < 1e-9


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_a_transformer_with_dropout(mesh):
    model, example = Decoder(layers=2).double(), text(5, padded=True)
    model.blocks[0].up = torch.nn.Sequential(model.blocks[0].up, torch.nn.Dropout(0.3))
    plan = planned(model, example, mesh, eager=True, hints=HINTS if "tp" in mesh else None)
    errors = mw.verify(model, example, plan)
    assert (
        max(errors.values()) < 1e-9 and "embed.weight.grad" in errors and "unused.weight.grad" not in errors
    )


@pytest.mark.parametrize("options", [{"recompute": "full"}, {"zero": 2}, {"precision": "bf16"}], ids=str)
def test_options(options):
    model, example = Decoder(layers=2), text(4)
    errors = mw.verify(model, example, planned(model, example, {"dp": 2}, eager=True, **options))
    assert (max(errors.values()) > 1e-4) == ("precision" in options)


def test_verify_finds_a_fault(monkeypatch):
    model, example = Net().double(), batch()
    plan = planned(model, example, {"tp": 2}, eager=True)
    monkeypatch.setattr(partials.PartialMemory, "before_use", lambda self: setattr(self, "pending", ()))
    with pytest.raises(VerificationError, match=r"The first to differ is blocks\.\d"):
        mw.verify(model, example, plan)


def test_the_plan_says_why_and_is_recorded_from_the_example(tmp_path):
    model, example = Branching().double(), batch()
    plan = mw.plan(model, example, cluster="1x4xH100")
    assert "uncapturable.py" in plan.eager and "h.mean() > 0" in plan.eager
    assert plan.step_time > 0 and plan.mesh.pp_size == 1 and plan.options.microbatches == 1
    assert "path that the example batch takes" in str(plan) and "h.mean() &gt; 0" in plan.report().html
    plan.save(tmp_path / "plan.json")
    assert mw.Plan.load(tmp_path / "plan.json") == plan
    with pytest.raises(CaptureError, match="branches on the values"):
        mw.plan(model, example, eager=False)
    assert mw.plan(Net().double(), example).eager is None


def by_chance(m, x):
    return F.dropout(m.layer(x) if torch.rand(()) < 2 else x).sum()


def with_a_hook_that_branches(m, x):
    h = m.layer(x)
    h.register_hook(lambda grad: grad if grad.norm() < 1 else grad / grad.norm())
    return h.square().sum()


def through_numpy(m, x):
    h = m.layer(x)
    return h[torch.as_tensor(np.argsort(h.detach()[:, 0].numpy())[:2])].sum()


def by_name(m, x):
    h = m.layer(x)
    return h.sum() * {"0": 2, "1": 3}[f"{(h.sum(1) > 0).long()[0]}"]


@pytest.mark.parametrize("forward", [by_chance, with_a_hook_that_branches, through_numpy, by_name])
def test_a_path_is_recorded_however_it_is_chosen(forward):
    model, example = Lambda(forward, layer=torch.nn.Linear(4, 6)), (torch.randn(4, 4),)
    plan = planned(model, example, {"tp": 2, "pp": 2})
    assert plan.eager and plan.step_time > 0 and "tp" in plan.layout("layer.weight")
    mw.verify(model, example, plan)


def test_a_meta_model_gets_fsdp_or_its_hints_and_is_not_predicted():
    with torch.device("meta"):
        model, example = Branching().double(), batch()
    plan = mw.plan(model, example, cluster="1x4xH100")
    assert plan.mesh == mw.Mesh(fsdp=4) and math.isnan(plan.step_time)
    assert "not predicted" in str(plan) and "not predicted" in plan.report().html
    hinted = mw.plan(model, example, cluster="1x4xH100", hints={"head.weight": (None, "tp")})
    assert hinted.mesh == mw.Mesh(tp=4) and hinted.layout("head.weight") == (None, "tp")


def test_a_model_that_fails_on_one_device_is_still_refused():
    with pytest.raises(CaptureError, match="The model failed on this batch"):
        mw.plan(Net().double(), batch() | {"x": torch.zeros(5, 3, 2).double()})
