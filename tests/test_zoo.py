"""A few of the zoo's models. `python -m benchmarks.zoo` runs them all."""

import pytest
import torch
from torch import nn

from benchmarks.zoo import table, trials
from benchmarks.zoo.catalogue import TASK_OF
from tests.models import Lambda


@pytest.mark.parametrize(("name", "plan"), [("unet", "pp"), ("recommender", "tp"), ("whisper", "fsdp")])
def test_a_model_equals_one_device_with_nothing_gathered_for_want_of_a_rule(name, plan):
    trial = trials.try_model(name, [plan])[plan]
    assert trial.passes, trial


@pytest.mark.parametrize(
    ("name", "plan"), [("wav2vec2", "eager-tp"), ("vq-ema", "eager-fsdp"), ("deep-equilibrium", "eager-tp")]
)
def test_a_model_equals_one_device_op_by_op(name, plan):
    assert trials.try_model(name, [plan])[plan] == trials.Trial("ok")


def test_a_model_that_is_not_captured_is_no_fault_and_the_table_says_why():
    results = trials.try_model("neural-ode", ["fsdp"])
    row = table.row("neural-ode", results)
    assert row["fsdp"] == "not captured" and not results["fsdp"].is_fault
    assert row["Why not captured"].startswith("The model branches on the values")
    assert "\n0 are captured" in table.text_of([row])


def test_a_run_replaces_only_the_cells_that_it_has_tried():
    page = table.PAGE.read_text()
    assert all(f"\n| `{name}` |" in page for name in TASK_OF)
    updated = table.update(page, [table.row("llama", {"eager-tp": trials.Trial("wrong", "the loss")})])
    (line,) = (line for line in set(updated.splitlines()) - set(page.splitlines()) if line.startswith("|"))
    assert line.startswith("| `llama` | decoder | ok | wrong (the loss) | ok |")


def test_the_search_takes_a_model_that_returns_a_constant_as_it_is():
    """As the cache of a model with a sliding window does."""
    model = Lambda(lambda m, x: {"loss": m.layer(x).sum(), "window": torch.tensor(4)}, layer=nn.Linear(4, 6))
    assert trials.try_plan(model, (torch.randn(4, 4),), "tp").passes


def test_a_draw_that_names_no_generator_is_captured():
    """As the autoencoders of diffusers draw."""
    model = Lambda(lambda m, x: (m.layer(x) * torch.randn(6, generator=None)).sum(), layer=nn.Linear(4, 6))
    assert trials.try_plan(model, (torch.randn(4, 4),), "fsdp").passes
