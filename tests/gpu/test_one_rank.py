"""One rank on CUDA, against the unmodified model."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

import meshwright as mw
from tests.gpu.twins import (
    BUILDERS,
    DEVICE,
    STEPS,
    Case,
    assert_close,
    slope_under_local_dropout,
    train,
)
from tests.models import Lambda

SETTINGS = {
    "fp32": {},
    "no passes": {"options": {"passes": []}},
    "bf16 weights": {"weights": torch.bfloat16},
    "bf16": {"options": {"precision": "bf16"}},
    "fp16": {"options": {"precision": "fp16"}},
    "autocast": {"autocast": torch.bfloat16},
    "dropout": {"dropout": 0.2, "options": {"rng": "global"}},
    "recompute": {"dropout": 0.2, "options": {"rng": "global", "recompute": "full"}},
    "microbatches": {"options": {"microbatches": 2, "recompute": "selective"}},
}


def test_compiled():
    train(Case("shallow llama", options={"compile": "auto"}, is_brief=True))


@pytest.mark.full
@pytest.mark.parametrize("setting", ["bf16", "recompute"])
@pytest.mark.parametrize("model", BUILDERS)
def test_every_model_compiled(model, setting):
    case = Case(model, **SETTINGS[setting])
    train(dataclasses.replace(case, options=case.options | {"compile": "auto"}))


@pytest.mark.sampled(12)
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("model", BUILDERS)
def test_training(model, setting):
    train(Case(model, **SETTINGS[setting]))


@pytest.mark.sampled(9)
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize("model", ["llama", "gpt2", "bert"])
def test_backward_sees_the_local_dropout_of_forward(model, recompute):
    slope_under_local_dropout(Case(model, dropout=0.3, options={"recompute": recompute}))


def test_verify_takes_a_model_that_is_on_the_gpu():
    case = Case("gpt2", dropout=0.2)
    model, batch = case.build(), case.batch(*STEPS[1])
    assert mw.verify(model, batch, mw.plan(model, batch, mesh=mw.Mesh(fsdp=2), search=False, compile=False))


def test_a_model_and_a_batch_on_the_host_move_to_the_gpu():
    case = Case("llama")
    single, batch = case.build(), case.batch(*STEPS[1])
    on_host = {name: x.cpu() for name, x in batch.items()}
    parallel = mw.parallelize(copy.deepcopy(single).cpu(), on_host, compile=False)
    assert_close({"loss": parallel(**on_host).loss}, {"loss": single(**batch).loss}, case.tolerance)


def _literals(self, x):
    scale = torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device)
    return (self.layer(x) * scale * torch.tensor(0.5) + x.new_tensor(2.0)).square().mean()


def _first(self, x):
    result = self.layer(x)
    return (result[0] if isinstance(result, tuple) else result).square().mean()


LAYERS = {
    "literals": lambda: Lambda(_literals, layer=nn.Linear(4, 4)),
    "batch norm": lambda: Lambda(
        _first, layer=nn.Sequential(nn.Conv1d(6, 5, 2), nn.BatchNorm1d(5), nn.SiLU())
    ),
    "other norms": lambda: Lambda(_first, layer=nn.Sequential(nn.GroupNorm(2, 6), nn.RMSNorm(4), nn.SiLU())),
    "encoder": lambda: Lambda(_first, layer=nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)),
    "lstm": lambda: Lambda(_first, layer=nn.LSTM(4, 3, batch_first=True)),
    "gru": lambda: Lambda(_first, layer=nn.GRU(4, 3, batch_first=True)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_that_take_other_paths_on_cuda(name):
    single, x = LAYERS[name]().to(DEVICE, torch.float64), torch.randn(3, 6, 4, device=DEVICE).double()
    found = []
    for model in (mw.parallelize(copy.deepcopy(single), (x,), compile=False), single):
        (loss := model(x)).backward()
        found.append({"loss": loss, **model.state_dict()})
        found[-1] |= {f"{n}.grad": p.grad for n, p in model.named_parameters()}
    assert_close(*found, 1e-9)


def test_a_step_never_waits_for_the_gpu():
    case = Case("gpt2", dropout=0.1, options={"precision": "bf16"})
    parallel, batch = case.parallelize(case.build()), case.batch(*STEPS[0])
    parallel(**batch).loss.backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        parallel(**batch).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
