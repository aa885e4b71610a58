"""The passes on real ranks, in the user's own loop."""

import copy

import pytest
import torch
import torch.distributed as dist

import meshwright as mw
from meshwright.errors import UsageError
from meshwright.torch_internals import local_part
from tests.models import Lambda
from tests.passes.subjects import Language, sentences
from tests.training.decoder import assert_equal


def pair(dtype=torch.float64, **options):
    single = Language(dropout=0).to(dtype)
    return mw.parallelize(copy.deepcopy(single), sentences(), **options), single


def accumulating(options, optimizer_options):
    models = pair(**options)
    optimizers = [torch.optim.AdamW(model.parameters(), eps=1e-4, **optimizer_options) for model in models]
    # The last batches are short enough to leave ranks, and whole microbatches, with no rows.
    for counts in [((1, 2, 7, 11, 4), (3, 3, 9, 1)), ((5, 2, 6), (8,)), ((2, 4), (1, 2, 3, 4, 5, 6, 7))]:
        batches = [sentences(counted) for counted in counts]
        for model in models:
            for batch in batches:
                (model(**batch) / len(batches)).backward()
        assert_equal(
            mw.clip_grad_norm_(models[0], 0.5), torch.nn.utils.clip_grad_norm_(models[1].parameters(), 0.5)
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_equal(mw.full_state_dict(models[0]), dict(models[1].state_dict()))
    with torch.no_grad():
        assert_equal(*(model(**batches[0]) for model in models))
    return [sum(local_part(state["exp_avg"]).numel() for state in o.state.values()) for o in optimizers]


@pytest.mark.parametrize(
    ("options", "optimizer_options"),
    [
        ({"zero": 1, "microbatches": 3}, {"fused": True}),
        ({"zero": 2, "microbatches": 2, "recompute": "selective"}, {"foreach": True}),
        ({"mesh": mw.Mesh(fsdp=2), "microbatches": 3, "recompute": "full"}, {}),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_accumulation_and_short_batches(two_ranks, options, optimizer_options):
    held = two_ranks.run(accumulating, options, optimizer_options)
    assert sum(ours for ours, _ in held) == held[0][1]


def test_zero_over_fsdp(four_ranks):
    four_ranks.run(accumulating, {"mesh": mw.Mesh(dp=2, fsdp=2), "zero": 2, "microbatches": 2}, {})


def dropout_gradients(options):
    model, batch = Language(dropout=0.3), sentences()
    parallel = mw.parallelize(model, batch, mesh=mw.Mesh(tp=2), **options)
    parallel(**batch).backward()
    return [local_part(parameter.grad).tolist() for parameter in parallel.parameters()]


def test_recomputation_replays_local_random_numbers(two_ranks):
    runs = [two_ranks.run(dropout_gradients, {"recompute": level}) for level in ("none", "full")]
    assert runs[0] == runs[1]


def narrow_training(precision):
    parallel, single = pair(torch.bfloat16, mesh=mw.Mesh(fsdp=2), precision=precision)
    assert {parameter.dtype for parameter in parallel.parameters()} == {torch.float32}
    batch = sentences()
    for model in (parallel, single.float()):
        model(**batch).backward()
    ours, theirs = mw.clip_grad_norm_(parallel, 1e9), torch.nn.utils.clip_grad_norm_(single.parameters(), 1e9)
    torch.testing.assert_close(ours, theirs, rtol=2e-2, atol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_narrow_compute_over_wide_weights(two_ranks, precision):
    two_ranks.run(narrow_training, precision)


def overflowing():
    parallel, _ = pair(torch.float32, mesh=mw.Mesh(fsdp=2), precision="fp16")
    optimizer = torch.optim.AdamW(parallel.parameters())
    changed = []
    for overflows in (True, False):
        before = mw.full_state_dict(parallel)
        parallel(**sentences()).backward()
        if overflows and dist.get_rank() == 1:
            local_part(parallel.embed.weight.grad)[0, 0] = torch.inf
        optimizer.step()
        optimizer.zero_grad()
        changed.append(
            any(not torch.equal(before[name], now) for name, now in mw.full_state_dict(parallel).items())
        )
    return changed


def test_all_ranks_skip_a_step_that_overflowed_on_one(two_ranks):
    assert two_ranks.run(overflowing) == [[False, True]] * 2


def _two_losses(self, x):
    return {"loss": self.first(x).square().mean(), "extra": self.second(x).square().mean()}


def unused_output():
    model = Lambda(_two_losses, first=torch.nn.Linear(3, 2), second=torch.nn.Linear(3, 2))
    parallel = mw.parallelize(model, (x := torch.randn(4, 3),))
    parallel(x)["loss"].backward()
    return [parameter.grad is None for parameter in parallel.parameters()]


def test_a_bucket_leaves_the_gradients_of_an_unused_output_none(two_ranks):
    assert two_ranks.run(unused_output) == [[False, False, True, True]] * 2


def test_under_microbatches_only_the_loss_has_a_gradient():
    model = Lambda(_two_losses, first=torch.nn.Linear(3, 2), second=torch.nn.Linear(3, 2))
    result = mw.parallelize(model, (x := torch.randn(4, 3),), microbatches=2)(x)
    with pytest.raises(UsageError, match="came through 'extra'"):
        (result["loss"] + result["extra"]).backward()
