"""`as_strided` that makes sliding windows is sharded along the other dims."""

import itertools

import torch
from torch import nn

from meshwright.decompositions.windows import as_windows
from tests.models import Lambda, verified_plan


def test_whatever_is_read_as_windows_is_the_same_view():
    found = 0
    for x in (torch.arange(24).view(2, 6, 2), torch.arange(24).view(6, 2, 2).transpose(0, 1)):
        for size in [(2, 6, 2), (2, 1, 6, 2), (2, 2, 4, 2), (2, 3, 2, 2), (3, 4, 2)]:
            for stride in itertools.product((1, 2, 4, 8, 12), repeat=len(size)):
                if (view := as_windows(x, size, stride)) is not None:
                    assert torch.equal(view, x.as_strided(size, stride))
                    found += 1
    assert found > 20


def test_overlapping_chunks_gather_nothing():
    def forward(self, x):
        chunks = self.layer(x).transpose(0, 1).contiguous().transpose(0, 1).unflatten(1, (3, 4))
        rows, step, *rest = chunks.stride()
        return chunks.as_strided((x.shape[0], 5, 4, 3), (rows, step // 2, *rest)).cumsum(1).sin().mean()

    plan = verified_plan(Lambda(forward, layer=nn.Linear(2, 3)), (torch.randn(5, 12, 2),), {"dp": 2})
    assert not plan.fallbacks
    assert {collective.op for collective in plan.collectives} == {"all_reduce"}
