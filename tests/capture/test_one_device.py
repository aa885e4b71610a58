"""Inside a job, a model is still captured as it runs on one device."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import meshwright as mw
from meshwright.errors import UsageError
from tests.models import Lambda


def averaged(model, x):
    loss = model.norm(x).sin().mean()
    if dist.is_initialized():
        dist.all_reduce(loss)
        loss = loss / dist.get_world_size()
    return loss


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.clone())
        return grad


def run_code_that_was_written_for_ddp():
    x, single = torch.randn(5, 3), nn.BatchNorm1d(3)
    model = Lambda(averaged, norm=nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(single)))
    parallel = mw.parallelize(model, (x,), mesh=mw.Mesh(dp=2), search=False)
    torch.testing.assert_close(parallel(x), single(x).sin().mean())
    torch.testing.assert_close(mw.full_state_dict(parallel)["norm.running_var"], single.running_var)
    with pytest.raises(UsageError, match=r"calls torch.distributed"):
        mw.plan(Lambda(lambda m, x: Summed.apply(m.norm(x)).sum(), norm=single), (x,), mesh=mw.Mesh(dp=2))


def test_code_that_was_written_for_ddp(two_ranks):
    two_ranks.run(run_code_that_was_written_for_ddp)
