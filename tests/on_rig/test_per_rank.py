"""Per-rank batches on CUDA's code paths."""

import copy

import pytest
import torch
import torch.distributed as dist

import meshwright as mw
from tests.gpu.twins import assert_close, gradients
from tests.models import llama, randomised, tokens


def compare_with_the_mean_of_one_devices_gradients(mesh):
    single, batches = randomised(llama(use_cache=False)).cuda(), []
    for rank in range(2):
        torch.manual_seed(rank)
        batches.append({name: x.cuda() for name, x in tokens(2 + rank, 9 - rank, padded=True).items()})
    own = batches[dist.get_rank()]
    parallel = mw.parallelize(copy.deepcopy(single), own, mesh=mw.Mesh(**mesh), per_rank=True, time_budget=0)
    (loss := parallel(**own).loss).backward()
    losses = [single(**batch).loss for batch in batches]
    (sum(losses) / 2).backward()
    assert_close({"loss": loss}, {"loss": losses[dist.get_rank()]}, 1e-5)
    assert_close(gradients(parallel), {name: p.grad for name, p in single.named_parameters()}, 1e-4)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("mesh", [{"fsdp": 2}, {"tp": 2}, {"pp": 2}], ids=str)
def test_each_rank_passes_its_own_batch(rig, mesh):
    rig(2).run(compare_with_the_mean_of_one_devices_gradients, mesh)
