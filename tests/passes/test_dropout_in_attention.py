"""A plan for GPUs draws attention's dropout inside the op. On a CPU that op runs unfused."""

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.capture.batch import Batch
from meshwright.verification.reference import run_simulated
from tests.models import Lambda
from tests.passes.subjects import compiled


def _attend(self, x, mask):
    q, k, v = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
    return self.out(nn.functional.scaled_dot_product_attention(q, k, v, mask, 0.3)).square().mean()


def subject():
    model = Lambda(_attend, qkv=nn.Linear(6, 24), out=nn.Linear(2, 3)).double()
    return model, (torch.randn(3, 5, 6).double(), torch.rand(3, 1, 5, 5) < 0.7)


def draws_apart(step):
    return any(op.target is torch.ops.aten.bernoulli.p for op in step.program.ops)


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": mw.Mesh(dp=4)},
        {"mesh": mw.Mesh(dp=2, tp=2), "hints": {"qkv.weight": ("tp", None)}, "recompute": "full"},
        {"mesh": mw.Mesh(fsdp=2), "microbatches": 2, "recompute": "selective"},
    ],
    ids=str,
)
def test_the_same_numbers_as_with_a_draw_of_its_own(options):
    model, batch = subject()
    steps = [
        compiled(model, batch, cluster="1x4xH100", **options, passes=p) for p in (["fuse_attention"], [])
    ]
    assert list(map(draws_apart, steps)) == [False, True]
    fused, plain = (
        run_simulated(model, Batch.of_example(model, batch), s, options["mesh"], 0) for s in steps
    )
    torch.testing.assert_close(fused.outputs, plain.outputs, rtol=1e-9, atol=0)
    torch.testing.assert_close(fused.gradients, plain.gradients, rtol=1e-9, atol=1e-15)


def test_global_draws_stay_apart_and_equal_one_device():
    model, batch = subject()
    assert draws_apart(compiled(model, batch, cluster="1x1xH100", rng="global"))
    assert mw.verify(model, batch, mw.plan(model, batch, cluster="1x2xH100"))
