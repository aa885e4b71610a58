"""What a process with no GPU plans for a cluster of GPUs is what a job on them captures."""

import contextlib
import warnings

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.capture.batch import Batch
from meshwright.capture.trace import Request
from meshwright.compiler.compile import capture_for_planning, capture_step
from meshwright.compiler.options import Options
from meshwright.errors import CaptureError
from meshwright.ir.printing import format_program
from tests import models
from tests.models import Lambda
from tests.passes.test_native_kernels import RECURRENT, wrapped

GPUS = {"cluster": "1x2xH100"}


def _names_cuda(self, x):
    hidden = self.layer(self.layer(x))
    with torch.autocast("cuda", enabled=False):
        hidden = self.layer(hidden.float())
    hidden = hidden.half().softmax(-1, dtype=torch.float32) if torch.is_autocast_enabled() else hidden
    return self.layer(hidden).norm() + torch.addcmul(x, self.layer(x), x).sum()


def _recurrent():
    layers = nn.ModuleList(wrapped(make()) for make in RECURRENT.values())
    return Lambda(lambda self, x: sum(layer(x) for layer in self.layers), layers=layers)


SUBJECTS = {
    "gpt2": lambda: (models.gpt2(layers=1), models.tokens(padded=True)),
    "llama": lambda: (models.llama(layers=1), models.tokens()),
    "names cuda": lambda: (Lambda(_names_cuda, layer=nn.Linear(4, 4)), {"x": torch.randn(5, 4)}),
    "recurrent": lambda: (_recurrent(), {"x": torch.randn(5, 2, 4)}),
}


def program_text(name, options, autocast, device):
    model, batch = SUBJECTS[name]()
    model, batch = model.to(device), {key: x.to(device) for key, x in batch.items()}
    example, chosen = Batch.of_example(model, batch), Options.parse(GPUS | options, 1)
    with torch.autocast(device, autocast) if autocast else contextlib.nullcontext():
        if device == "cpu":
            captured = capture_for_planning(model, example, chosen)
        else:
            captured = capture_step(model, example, chosen, Request(device=torch.device("cuda", 0)), True)
    return format_program(captured.trace.program)


@pytest.mark.parametrize(
    ("name", "options", "autocast"),
    [
        ("gpt2", {"precision": "bf16"}, None),
        ("llama", {"precision": "bf16"}, None),
        ("llama", {}, torch.float16),
        ("names cuda", {}, torch.float16),
        ("recurrent", {"precision": "bf16"}, None),
        ("recurrent", {"passes": []}, None),
    ],
)
def test_planning_with_no_gpu_captures_the_jobs_program(rig, name, options, autocast):
    (in_job,) = rig(1).run(program_text, name, options, autocast, "cuda")
    assert program_text(name, options, autocast, "cpu") == in_job


def test_planning_leaves_the_cpus_autocast_as_it_was():
    model, batch = nn.LayerNorm(4), (torch.randn(2, 4),)
    mw.verify(model, batch, mw.plan(model, batch, precision="bf16", search=False, **GPUS))
    assert not torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    with torch.autocast("cpu"):
        assert batch[0].bfloat16().softmax(0).dtype == torch.bfloat16


def test_planning_refuses_what_cudas_autocast_refuses():
    model = Lambda(lambda m, x: nn.BCELoss()(m.layer(x).sigmoid(), x), layer=nn.Linear(4, 4))
    with pytest.raises(CaptureError, match="unsafe to autocast"):
        mw.plan(model, (torch.rand(2, 4),), precision="bf16", **GPUS)


def warnings_of_a_job(path):
    plan = mw.Plan.load(path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        parallel = mw.parallelize(*SUBJECTS["gpt2"](), plan)
    return [str(each.message) for each in caught], parallel.plan.collectives == plan.collectives


@pytest.mark.parametrize("is_for_cuda", [True, False])
def test_a_job_keeps_a_plans_choices_or_says_that_it_cannot(rig, tmp_path, monkeypatch, is_for_cuda):
    if not is_for_cuda:  # As earlier releases planned.
        monkeypatch.setattr("meshwright.compiler.compile.cuda_autocast_on_cpu", contextlib.nullcontext)
    plan = mw.plan(*SUBJECTS["gpt2"](), mesh=mw.Mesh(a=2), precision="bf16", compile=False, **GPUS)
    assert plan.options.choices.entries
    plan.save(tmp_path / "plan.json")
    messages, is_as_planned = rig(2).run(warnings_of_a_job, tmp_path / "plan.json")[0]
    assert any("made for another step" in message for message in messages) != is_for_cuda
    assert is_as_planned or not is_for_cuda
