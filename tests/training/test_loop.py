"""What a user's own loop may do, under each kind of plan."""

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.errors import UsageError
from tests.training.decoder import Decoder, assert_equal, counting_captures, text, twins

DP, FSDP, PP = {"dp": 2}, {"fsdp": 2}, {"pp": 2}


def pair(mesh, model=None, **options):
    return twins(mesh, model or Decoder(layers=2), text(), search=False, **options)


def train(parallel, single, make_optimizer, tolerance=1e-8):
    for model in (parallel, single):
        torch.manual_seed(1)
        optimizer = make_optimizer(model)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
        for batch in [text() for _ in range(3)]:
            model(**batch).loss.backward()
            optimizer.step()
            schedule.step()
            model.zero_grad()
    torch.testing.assert_close(
        mw.full_state_dict(parallel), dict(single.state_dict()), rtol=tolerance, atol=tolerance
    )


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05)


def evaluation(mesh):
    parallel, single = pair(mesh)
    for _ in range(2):
        for batch in (text(), text(3, 4)):
            assert_equal(vars(parallel.eval()(**batch)), vars(single.eval()(**batch)))
        with pytest.raises(UsageError, match=r"outputs=\['logits'\]"):
            parallel(**batch).logits.sum().backward()
        with pytest.warns(UserWarning, match=r"Call model\.train\(\)"):
            train(parallel, single, sgd)
        assert_equal(parallel(**batch).logits, single(**batch).logits)
    loss = parallel.eval()(**batch).loss
    with torch.no_grad():
        parallel.embed.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mesh", [FSDP, PP], ids=str)
def test_eval_mode_returns_logits_and_still_trains(two_ranks, mesh):
    two_ranks.run(evaluation, mesh)


def scaled_by_the_user():
    parallel, _ = pair(FSDP)
    optimizer, scaler, before = sgd(parallel), torch.amp.GradScaler("cpu"), mw.full_state_dict(parallel)
    scaler.scale(parallel(**text()).loss).backward()
    if torch.distributed.get_rank() == 1:
        parallel.embed.weight.grad.to_local()[0, 0] = torch.inf
    scaler.step(optimizer)
    assert_equal(mw.full_state_dict(parallel), before)


def test_a_stock_scaler_skips_on_all_ranks_when_one_shard_overflows(two_ranks):
    two_ranks.run(scaled_by_the_user)


class Publishing(Decoder):
    def save_pretrained(self, path, state_dict=None):
        return path, type(self.head.bias)


def saving(mesh):
    parallel, _ = pair(mesh, Publishing(layers=2))
    assert parallel.save_pretrained("out", state_dict=mw.full_state_dict(parallel))[0] == "out"
    assert not hasattr(parallel, "generate")
    return parallel.save_pretrained("out")


@pytest.mark.parametrize("mesh", [DP, FSDP, PP], ids=str)
def test_a_librarys_own_saving_sees_full_weights_on_the_first_rank(two_ranks, mesh):
    first, second = two_ranks.run(saving, mesh)
    assert first == ("out", nn.Parameter) and second == (first if mesh == DP else None)


class MaybeLabelled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 4))

    def forward(self, x, y=None):
        return self.layers(x) if y is None else (self.layers(x) - y).square().mean()


def test_an_evaluation_that_could_not_be_trained_says_so_in_backward():
    x = torch.randn(4, 4, dtype=torch.float64)
    parallel, single = twins({"dp": 1}, MaybeLabelled(), (x, x), microbatches=2, search=False)
    assert_equal(parallel.eval()(x), single(x))
    with counting_captures() as capture, pytest.raises(UsageError, match="returns no loss"):
        parallel(x).sum().backward()
    assert not capture.called


def test_noise_in_eval_mode_is_the_same_in_backward():
    model = nn.Sequential(nn.Dropout(0.5), nn.Identity())
    x = torch.ones(4, 50, requires_grad=True)
    parallel = mw.parallelize(model, (x,)).eval()
    model[0].train()
    (y := parallel(x)).sum().backward()
    assert_equal(x.grad, y.detach())


def frozen(mesh):
    model = Decoder(layers=2).requires_grad_(False)
    for block in model.blocks:
        block.norm.requires_grad_(True)
    parallel, _ = pair(mesh, model)
    before, optimizer = mw.full_state_dict(parallel), torch.optim.AdamW(parallel.parameters())
    parallel(**text()).loss.backward()
    optimizer.step()
    for name, parameter in parallel.named_parameters():
        assert (parameter.grad is not None) == ("norm" in name)
        assert (parameter in optimizer.state) == ("norm" in name)
    after = mw.full_state_dict(parallel)
    assert all(torch.equal(before[name], after[name]) != ("norm" in name) for name in before)


@pytest.mark.parametrize("mesh", [FSDP, PP], ids=str)
def test_frozen_weights_have_no_gradient_and_no_state(two_ranks, mesh):
    two_ranks.run(frozen, mesh)


def noisy_steps(mesh):
    model = Decoder(layers=2)
    for block in model.blocks:
        block.up = nn.Sequential(block.up, nn.Dropout(0.3))
    parallel, _ = pair(mesh, model, rng="global")
    optimizer = sgd(parallel)
    for batch in [text() for _ in range(3)]:
        parallel(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: tensor.numpy() for name, tensor in mw.full_state_dict(parallel).items()}


def test_global_dropout_is_the_same_with_stages_as_on_one_rank(two_ranks):
    assert_equal(two_ranks.run(noisy_steps, PP)[0], noisy_steps({"dp": 1}))


def autocast(mesh):
    torch.manual_seed(0)
    single = Decoder(layers=2)
    torch.manual_seed(0)
    parallel, batch = mw.parallelize(Decoder(layers=2), text(), mesh=mw.Mesh(**mesh), search=False), text()
    for model in (parallel, single):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch).loss
            assert model.eval()(**batch).logits.dtype == torch.bfloat16
        loss.backward()
    norms = mw.clip_grad_norm_(parallel, 1.0), nn.utils.clip_grad_norm_(single.parameters(), 1.0)
    torch.testing.assert_close(*norms, rtol=0.05, atol=0)


def test_autocast_around_a_pipeline(two_ranks):
    two_ranks.run(autocast, PP)


def test_a_number_that_keeps_changing_takes_effect_and_is_named():
    x = torch.randn(4, 4, dtype=torch.float64)
    parallel, single = twins({"dp": 1}, MaybeLabelled(), (x, 0.5), search=False)
    with pytest.warns(UserWarning, match="number 'y'.*as a tensor"):
        for y in (1.5, 2.5, 3.5):
            assert_equal(parallel(x, y), single(x, y))
