"""Each pass gives the results of one device, alone and in random company."""

import random

import pytest
import torch
from torch import nn

import meshwright as mw
from tests.models import LLAMA_HINTS, Lambda, bert, llama, randomised, t5, tokens, translations
from tests.passes.subjects import HINTS, Language, checked, sentences

ASKED = {
    "sharded_optimizer": [{"zero": 1}, {"zero": 2}],
    "mixed_precision": [{"precision": "bf16"}, {"precision": "fp16"}],
    "recompute": [{"recompute": "selective"}, {"recompute": "full"}],
    "microbatches": [{"microbatches": 2}, {"microbatches": 3}, {"microbatches": 7}],
}
ALONE = [(name, {"passes": [name]}) for name in mw.passes.STANDARD]
ALONE += [(name, {"passes": [], **options}) for name, choices in ASKED.items() for options in choices]
MESHES = [{"dp": 2}, {"fsdp": 3}, {"dp": 2, "fsdp": 2}, {"dp": 3, "tp": 2}, {"fsdp": 2, "tp": 3}, {"tp": 2}]


@pytest.mark.parametrize(("name", "options"), ALONE, ids=str)
def test_alone(name, options):
    plan = checked(
        randomised(Language()), sentences(), mesh=mw.Mesh(dp=2, fsdp=2, tp=2), hints=HINTS, **options
    )
    assert plan.passes == [name]


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled(6)
def test_random_combinations(seed):
    chance = random.Random(seed)
    mesh = mw.Mesh(**chance.choice(MESHES))
    options = {
        key: value for choices in ASKED.values() for key, value in chance.choice([{}, *choices]).items()
    }
    if chance.random() < 0.6:  # Most runs keep the tight tolerance of fp32.
        options.pop("precision", None)
    hints = {**HINTS, **chance.choice([{}, {"head.weight": ("tp", None)}])} if "tp" in mesh else {}
    passes = chance.sample(mw.passes.STANDARD, chance.randint(2, 6))
    model = randomised(Language())
    for parameter in model.parameters():
        parameter.requires_grad_(chance.random() < 0.85)
    plan = checked(model, sentences(), mesh=mesh, hints=hints, passes=passes, **options)
    assert set(passes) <= {*plan.passes, *plan.skipped_passes}


@pytest.mark.parametrize(
    ("make", "batch", "options"),
    [
        (llama, tokens, {"mesh": mw.Mesh(fsdp=2, tp=2), "hints": LLAMA_HINTS, "precision": "bf16"}),
        (llama, tokens, {"mesh": mw.Mesh(dp=2), "zero": 2, "microbatches": 2, "recompute": "full"}),
        (bert, tokens, {"mesh": mw.Mesh(dp=2, tp=3), "zero": 1, "microbatches": 2}),
        (t5, translations, {"mesh": mw.Mesh(fsdp=2), "recompute": "selective"}),
    ],
)
@pytest.mark.sampled(2)
def test_transformers(make, batch, options):
    assert not checked(randomised(make()), batch(padded=True), **options).fallbacks


@pytest.mark.parametrize("counted", [(11, 11, 11), (11, 4, 11)], ids=["causal", "padded"])
def test_attention_drops_only_a_mask_that_it_does_not_need(counted):
    assert "fuse_attention" in checked(Language(), sentences(counted), mesh=mw.Mesh(dp=3)).passes


def test_the_fused_loss_runs_in_several_chunks():
    batch = sentences(counted=[3, 40, 17] * 10, length=40)
    assert "fuse_loss" in checked(randomised(Language(layers=1)), batch, mesh=mw.Mesh(dp=2)).passes


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_the_fused_loss_takes_a_bias_and_an_odd_vocabulary(precision):
    model = Lambda(lambda self, x, y: nn.functional.cross_entropy(self.head(x), y), head=nn.Linear(6, 9))
    batch = torch.randn(1100, 6), torch.randint(9, (1100,)) // 2
    assert "fuse_loss" in checked(model, batch, mesh=mw.Mesh(dp=2), precision=precision).passes


def test_a_loss_that_is_transformed_further_is_fused_rightly():
    def root_loss(self, x, y):
        return nn.functional.cross_entropy(self.head(x), y).sqrt()

    model = Lambda(root_loss, head=nn.Linear(6, 9, bias=False))
    plan = checked(model, (torch.randn(5, 6), torch.randint(9, (5,))), mesh=mw.Mesh(dp=2))
    assert "fuse_loss" in plan.passes


def test_a_hand_written_masked_mean_in_microbatches():
    def masked_mean(self, x, y):
        return (self.layer(x).square().sum(-1) * y).sum() / y.sum() + self.layer.weight.square().sum()

    batch = torch.randn(4, 11, 3), (torch.arange(11) < torch.tensor([[1], [2], [7], [11]])).float()
    plan = checked(Lambda(masked_mean, layer=nn.Linear(3, 5)), batch, mesh=mw.Mesh(dp=2), microbatches=2)
    assert "microbatches" in plan.passes


def _contrastive(self, x):
    z = self.layer(x)
    return nn.functional.cross_entropy(z @ z.T, torch.arange(z.shape[0]))


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda self, x: self.norm(self.layer(x)).tanh().mean(), r"mw.batch_norm_sums in norm"),
        (_contrastive, "mw.matmul"),
        (lambda self, x: self.layer(x).softmax(-1).mean(0).square().sum(), "aten.sum"),
    ],
    ids=["batch norm", "contrastive", "balancing"],
)
def test_coupled_examples_are_refused_by_name(function, named):
    model = Lambda(function, layer=nn.Linear(3, 4), norm=nn.BatchNorm1d(4))
    with pytest.raises(mw.MeshwrightError, match=f"cannot run in microbatches: {named}"):
        mw.plan(model, (torch.randn(6, 3),), microbatches=2)


def test_recomputation_updates_buffers_once():
    blocks = [
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 4)) for _ in range(3)
    ]
    model = Lambda(lambda self, x: self.blocks(x).square().mean(), blocks=nn.Sequential(*blocks))
    batch = (torch.randn(5, 4),)
    errors = mw.verify(model, batch, mw.plan(model, batch, mesh=mw.Mesh(dp=2), recompute="full"))
    assert errors["blocks.1.1.num_batches_tracked"] == 0


def test_compiled_regions():
    passes = [*mw.passes.STANDARD, mw.passes.create("compile", backend="aot_eager")]
    assert (
        "compile" in checked(randomised(Language()), sentences(), mesh=mw.Mesh(fsdp=2), passes=passes).passes
    )
