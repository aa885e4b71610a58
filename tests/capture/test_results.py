"""A tuple's only floating scalar is its loss, and its other outputs stay until the user gives them up."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.errors import MicrobatchError, UsageError


class Classifier(nn.Module):
    def __init__(self, result=lambda logits, loss: (logits, loss)):
        super().__init__()
        self.layers, self.result = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), result

    def forward(self, x, y):
        logits = self.layers(x)
        return self.result(logits, F.cross_entropy(logits, y))


BATCH = torch.randn(4, 4), torch.tensor([0, 3, 1, 1])


@pytest.mark.parametrize(
    "result",
    [lambda logits, loss: (logits, loss), lambda logits, loss: [loss, logits, None, (logits > 0).sum()]],
    ids=["last", "first"],
)
def test_a_tuple_with_a_loss_runs_in_a_pipeline(result):
    model = Classifier(result)
    mw.verify(model, BATCH, mw.plan(model, BATCH, mesh=mw.Mesh(pp=2), microbatches=2, eager=False))


def test_two_floating_scalars_are_no_loss():
    with pytest.raises(MicrobatchError, match="no loss"):
        mw.plan(Classifier(lambda logits, loss: (loss, logits.mean())), BATCH, microbatches=2, eager=False)


@pytest.mark.parametrize("options", [{}, {"outputs": ["0"]}])
def test_the_logits_stay_differentiable(options, tmp_path):
    single = Classifier()
    mw.plan(single, BATCH, eager=False, **options).save(tmp_path / "plan.json")
    parallel = mw.parallelize(copy.deepcopy(single), BATCH, mw.Plan.load(tmp_path / "plan.json"))
    for model in (single, parallel):
        logits, loss = model(*BATCH)
        (loss + logits.square().sum()).backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (single, parallel)))


@pytest.mark.parametrize("options", [{"outputs": []}, {"microbatches": 2}])
def test_the_logits_are_withheld_on_request(options, tmp_path):
    single = Classifier()
    mw.plan(single, BATCH, eager=False, **options).save(tmp_path / "plan.json")
    logits, loss = mw.parallelize(copy.deepcopy(single), BATCH, mw.Plan.load(tmp_path / "plan.json"))(*BATCH)
    torch.testing.assert_close(loss, single(*BATCH)[1])
    with pytest.raises(UsageError, match="outputs="):
        logits.sum()


def test_the_search_leaves_the_logits_even_where_microbatches_would_save_memory():
    with torch.device("meta"):
        model, batch = Classifier(), (torch.empty(1 << 20, 4), torch.empty(1 << 20, dtype=torch.int64))
    options = {"cluster": "1x1xH100", "eager": False, "compile": False}
    limit = mw.plan(model, batch, outputs=[], microbatches=4, **options).peak_memory
    assert mw.plan(model, batch, outputs=[], memory_limit=limit, **options).options.microbatches > 1
    with pytest.raises(mw.errors.FitError):
        mw.plan(model, batch, memory_limit=limit, **options)
