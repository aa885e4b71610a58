"""A tensor that a model makes from sizes may be used and read."""

import copy

import pytest
import torch
from torch import nn
from transformers.integrations.neftune import neftune_post_forward_hook

import meshwright as mw
from tests.models import Lambda, verified_plan
from tests.training.decoder import counting_captures


def ids(rows, length):
    return (torch.randint(9, (rows, length)),)


def with_neftune():
    embed = nn.Embedding(9, 8)
    embed.neftune_noise_alpha = 5.0
    embed.register_forward_hook(neftune_post_forward_hook)
    return Lambda(lambda m, x: m.head(m.embed(x)).square().mean(), embed=embed, head=nn.Linear(8, 8))


@pytest.mark.parametrize("mesh", [{"fsdp": 2, "tp": 2}, {"pp": 2}], ids=str)
def test_neftune_is_captured(mesh):
    verified_plan(with_neftune(), ids(4, 6), mesh)


@pytest.mark.parametrize(("dtype", "precision"), [(torch.float32, "bf16"), (torch.bfloat16, None)], ids=str)
@pytest.mark.sampled(2)
def test_neftune_draws_the_unmodified_models_noise_in_low_precision(dtype, precision):
    verified_plan(with_neftune().to(dtype), ids(4, 6), {"dp": 2}, precision=precision)


def test_neftune_scales_its_noise_for_each_length_in_one_program():
    model = with_neftune()
    model.function = lambda m, x: (m.embed(x) - m.embed.weight[x]).abs().max()
    parallel = mw.parallelize(model, ids(64, 2), eager=False)
    with counting_captures() as compile_step:
        for length in (2, 8, 50):
            assert parallel(*ids(64, length)).item() == pytest.approx(5 / (8 * length) ** 0.5, rel=0.02)
    assert compile_step.call_count == 0


# Each function, and the captures that a new length takes.
USES = {
    "list": (lambda h: h / torch.tensor(h.shape[:2], dtype=h.dtype).prod(), 0),
    "fraction": (lambda h: h * torch.as_tensor(h.shape[1] / 3), 0),
    "float": (lambda h: h * float(torch.tensor(h.shape[1]).sqrt()), 1),
    "argument": (lambda h: torch.add(h, h.new_ones(torch.tensor(h.shape[1]), 1), alpha=torch.tensor(2.0)), 1),
    "branch": (lambda h: h * 2 if torch.tensor(h.shape[1]) > 4 else h, 1),
}


@pytest.mark.parametrize("name", USES)
def test_a_tensor_of_sizes_follows_the_length(name):
    function, captures = USES[name]
    single = Lambda(lambda m, x: function(m.embed(x)).square().mean(), embed=nn.Embedding(9, 8))
    parallel, batch = mw.parallelize(copy.deepcopy(single), ids(4, 6), eager=False), ids(4, 3)
    with counting_captures() as compile_step:
        torch.testing.assert_close(parallel(*batch), single(*batch))
    assert compile_step.call_count == captures


def test_normal_noise_takes_a_tensor_for_its_spread():
    def noisy(m, x):
        h = m.embed(x)
        return (h + torch.empty_like(h).normal_(1, torch.tensor(h.shape[1]).rsqrt())).square().mean()

    verified_plan(Lambda(noisy, embed=nn.Embedding(9, 8)), ids(4, 6), {"dp": 2})
