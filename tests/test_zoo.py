"""A few of the zoo's models. `python -m benchmarks.zoo` runs them all."""

import pytest
import torch
from torch import nn

from benchmarks.zoo import trials
from benchmarks.zoo.catalogue import make
from tests.models import Lambda


@pytest.mark.parametrize(("name", "plan"), [("unet", "pp"), ("recommender", "tp"), ("wav2vec2", "fsdp")])
def test_a_model_equals_one_device_with_nothing_gathered_for_want_of_a_rule(name, plan):
    trial = trials.try_model(name, [plan])[plan]
    assert trial.passes, trial


def test_the_table_gives_the_reason_for_a_refusal():
    model, batch = make("wav2vec2")
    model.config.layerdrop = 0.1
    results = {"fsdp": trials.try_plan(model, batch, "fsdp")}
    assert trials.row("wav2vec2", results)["Reason"].startswith("The model branches on the values")
    assert trials.summary({"wav2vec2": results}).startswith("0 of 1 ")


def test_the_search_takes_a_model_that_returns_a_constant_as_it_is():
    """As the cache of a model with a sliding window does."""
    model = Lambda(lambda m, x: {"loss": m.layer(x).sum(), "window": torch.tensor(4)}, layer=nn.Linear(4, 6))
    assert trials.try_plan(model, (torch.randn(4, 4),), "tp").passes
