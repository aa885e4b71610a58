"""With `per_rank=True`, every plan gives the numbers of the same script under DDP."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import meshwright as mw
from meshwright.distributed.collectives import PairwiseTransport
from meshwright.errors import BatchError, UsageError
from tests import models

HINTS = models.TRANSFORMERS["llama"][2]


def own_batch(step):
    """Ranks differ in rows and length. Only odd ranks have padding, and so take another program."""
    rank = dist.get_rank()
    torch.manual_seed(100 * step + rank)
    batch = models.tokens(2 + (rank + step) % 3, 6 + (3 * rank + step) % 5, padded=True)
    if rank % 2 == 0:
        batch["attention_mask"].fill_(1)
    batch["attention_mask"][0, -1] = 1 - rank % 2
    return batch


def parallelized(model, batch, mesh, **options):
    hints = HINTS if "tp" in mesh and hasattr(model, "lm_head") else None
    return mw.parallelize(
        model, batch, mesh=mw.Mesh(**mesh), hints=hints, search=False, per_rank=True, **options
    )


def script(model):
    """Accumulation, a loss partly outside, a scale for each rank, clipping and evaluation."""
    optimizer, log = torch.optim.SGD(model.parameters(), lr=0.5), []
    for step in range(4):
        with contextlib.nullcontext() if step % 2 else model.no_sync():
            result = model(**own_batch(step))
            loss = result.loss + (0.1 * result.logits.square().mean() if step < 2 else 0)
            (loss * (1 + dist.get_rank())).backward()
        assert type(result.logits) is torch.Tensor
        log.append(loss.item())
        if step % 2:
            log.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)))
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        return log, model.eval()(**own_batch(9)).logits


def compare_llamas(mesh, options):
    model = models.randomised(models.llama(use_cache=False))
    ddp = DistributedDataParallel(copy.deepcopy(model))
    ours = parallelized(model, own_batch(0), mesh, **options)
    torch.testing.assert_close(script(ours), script(ddp), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(mw.full_state_dict(ours), dict(ddp.module.state_dict()), rtol=1e-4, atol=1e-5)


def cases(*meshes):
    return [(mesh, {"eager": eager}) for mesh in meshes for eager in (False, True)]


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        *cases({"fsdp": 2}, {"tp": 2}, {"dp": 2}, {"pp": 2}, {"cp": 2}),
        ({"dp": 2}, {"zero": 2, "eager": False}),
    ],
    ids=str,
)
def test_on_two_ranks(two_ranks, mesh, options):
    two_ranks.run(compare_llamas, mesh, options)


@pytest.mark.full
@pytest.mark.parametrize(("mesh", "options"), cases({"dp": 2, "tp": 2}, {"pp": 2, "fsdp": 2}), ids=str)
def test_on_four_ranks(four_ranks, mesh, options):
    four_ranks.run(compare_llamas, mesh, options)


class Normed(nn.Module):
    """It has no loss, its examples depend on one another, and its input takes a gradient."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))

    def forward(self, x):
        return self.layers(x)


def compare_norms(mesh, options):
    model, found = Normed().double(), []
    ddp = DistributedDataParallel(copy.deepcopy(model))
    ours = parallelized(model, (torch.randn(4, 4).double(),), mesh, **options)
    for each in (ours, ddp):
        torch.manual_seed(dist.get_rank())
        for _ in range(2):
            x = torch.randn(3 + dist.get_rank(), 4, dtype=torch.float64, requires_grad=True)
            F.cross_entropy(each(x), torch.randint(3, (len(x),))).backward()
        grads = [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in each.parameters()]
        with torch.no_grad():
            found.append((x.grad, grads, each.eval()(x)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(("mesh", "options"), cases({"fsdp": 2}, {"pp": 2}), ids=str)
def test_batch_norm_sees_each_ranks_batch_alone(two_ranks, mesh, options):
    two_ranks.run(compare_norms, mesh, options)


def reductions(mesh, options):
    batch, counts = (torch.randn(4, 4),), []
    model = parallelized(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3)), batch, mesh, **options)
    with mock.patch.object(
        PairwiseTransport, "_reduce_pieces", autospec=True, side_effect=PairwiseTransport._reduce_pieces
    ) as reduce:
        with model.no_sync():
            model(batch[0] * 100).sum().backward()
        counts.append(reduce.call_count)
        model.zero_grad()  # It drops what has not been reduced.
        model(*batch).sum().backward()
    assert model[1].bias.grad.tolist() == [4.0] * 3
    return counts[0], reduce.call_count


@pytest.mark.parametrize(("mesh", "options"), cases({"dp": 2}, {"fsdp": 2}), ids=str)
def test_no_sync_skips_the_reduction(two_ranks, mesh, options):
    for skipped, total in two_ranks.run(reductions, mesh, options):
        assert skipped == 0 < total


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.ModuleDict({"a": nn.Linear(300, 300), "b": nn.Linear(300, 300), "none": nn.Tanh()})
            for _ in range(2)
        )

    def forward(self, x, skips=False):
        for number, block in enumerate(self.blocks):
            if not (skips and number == 0 and x.sum() > 0):
                x = block["a" if x.sum() > 0 else "b"](x).abs() * x.sum().sign()
        return x.square().mean()


def routed():
    model, x = Routed(), torch.ones(2, 300) * (1 - 2 * dist.get_rank())
    ddp = DistributedDataParallel(copy.deepcopy(model), find_unused_parameters=True)
    with pytest.warns(mw.errors.EagerWarning):
        ours = parallelized(model, (x,), {"fsdp": 2})
    for each in (ours, ddp):
        each(x).backward()
    torch.testing.assert_close(
        [p.grad.full_tensor() for p in ours.parameters()], [p.grad for p in ddp.parameters()]
    )
    with pytest.raises(UsageError, match="made on only some"):
        ours(x, skips=True).backward()


def test_ranks_may_branch_differently_only_inside_a_block(two_ranks):
    two_ranks.run(routed)


def generate(mesh):
    model = models.randomised(models.llama()).eval()
    ours, rank = parallelized(copy.deepcopy(model), own_batch(0), mesh), dist.get_rank()
    prompts, tokens = own_batch(1)["input_ids"], []
    for each in (ours, ours.module, model):
        torch.manual_seed(rank)
        tokens.append(
            each.generate(prompts, max_new_tokens=2 + 3 * rank, do_sample=True, pad_token_id=0).tolist()
        )
    assert tokens[0] == tokens[1] == tokens[2]


@pytest.mark.parametrize("mesh", [{"fsdp": 2}, pytest.param({"pp": 2}, marks=pytest.mark.full)], ids=str)
def test_each_rank_generates_by_itself(two_ranks, mesh):
    two_ranks.run(generate, mesh)


def mistakes():
    batch = (torch.randn(4, 4) + dist.get_rank(),)
    with pytest.raises(UsageError, match="remove that wrapper"):
        mw.parallelize(DistributedDataParallel(nn.Linear(4, 4)), batch)
    model = mw.parallelize(nn.Linear(4, 4), batch, mesh=mw.Mesh(dp=2))
    with pytest.raises(UsageError, match="remove that wrapper"):
        DistributedDataParallel(model)
    with pytest.raises(BatchError, match="per_rank=True"):
        model(*batch)


def test_mistakes_name_the_option(two_ranks):
    two_ranks.run(mistakes)


def test_a_plan_counts_all_ranks_batches(tmp_path):
    model, batch = models.llama(use_cache=False), models.tokens(rows=2)
    plan = mw.plan(model, batch, cluster="1x4xH100", per_rank=True)
    assert plan.subject.items == 4 * 2 * 7
    plan.save(tmp_path / "plan.json")
    assert mw.Plan.load(tmp_path / "plan.json") == plan
    assert max(mw.verify(model, batch, plan).values()) < 1e-4


def gradients_taken_aside(mesh, options):
    torch.manual_seed(0)
    model, found = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), []
    ddp = DistributedDataParallel(copy.deepcopy(model))
    ours = parallelized(model, (torch.randn(4, 4, requires_grad=True),), mesh, **options)
    for each, aside in ((ours, ours), (ddp, ddp.module)):
        torch.manual_seed(dist.get_rank())
        for context in (each.no_sync, each.no_sync, contextlib.nullcontext):
            with context():
                x = torch.randn(4, 4, requires_grad=True)
                step, _ = torch.autograd.grad(aside(x).square().sum(), [x, next(each.parameters())])
                each(x + step).square().sum().backward()
        found.append(
            [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in each.parameters()]
        )
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("mesh", "options"), cases({"dp": 2}, {"fsdp": 2}), ids=str)
def test_autograd_grad_leaves_accumulated_gradients_alone(two_ranks, mesh, options):
    two_ranks.run(gradients_taken_aside, mesh, options)


def test_the_search_does_not_take_the_fixed_schedule_for_a_wish_for_stages():
    plan = mw.plan(models.llama(use_cache=False), models.tokens(), cluster="1x2xH100", per_rank=True)
    assert plan.mesh.pp_size == 1
