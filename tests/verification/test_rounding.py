"""`mw.verify` tells a model's own rounding from a fault of the plan."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.errors import VerificationError
from meshwright.verification import verify as verification


class Cancelling(nn.Module):
    """Its sums lose four digits, so their order shows."""

    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(64, 5, bias=False), nn.Linear(5, 3)
        self.inner.weight.data -= self.inner.weight.data.mean(1, keepdim=True)
        self.norm = nn.LayerNorm(5)
        self.norm.register_forward_hook(lambda _, __, h: h.float().tanh().to(torch.float32))

    def forward(self, x):
        h = checkpoint(self.norm, self.inner(x), use_reentrant=False)
        return self.outer(h + torch.ones(5) @ torch.eye(5)).square().mean()


def verify():
    torch.manual_seed(0)
    model, batch = Cancelling(), (torch.randn(6, 64) + 3e4,)
    plan = mw.plan(model, batch, mesh=mw.Mesh(tp=2), hints={"inner.weight": (None, "tp")}, search=False)
    return mw.verify(model, batch, plan)


def test_a_sensitive_model_is_judged_in_float64():
    with pytest.warns(UserWarning, match="own rounding"):
        assert max(verify().values()) > verification.TOLERANCES[torch.float32]
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("factor", "dtypes"),
    [(1.00001, {torch.float32, torch.float64}), (1.5, {torch.float32})],
    ids=["below the noise", "only in float32"],
)
def test_a_fault_cannot_hide_in_rounding(monkeypatch, factor, dtypes):
    def faulty(*args, run=verification.run_simulated):
        outcome = run(*args)
        if (gradient := outcome.gradients["inner.weight"]).dtype in dtypes:
            gradient *= factor
        return outcome

    monkeypatch.setattr(verification, "run_simulated", faulty)
    with pytest.raises(VerificationError, match="does not give the results"):
        verify()


class Cached(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("ramp", torch.zeros(1), persistent=False)

    def forward(self, x):
        if len(self.ramp) != x.shape[1]:
            self.ramp = torch.arange(float(x.shape[1]))
        return (super().forward(x) * self.ramp).sum()


def test_a_buffer_that_only_caches_is_not_compared():
    model, batch = Cached(), (torch.randn(3, 4),)
    assert set(mw.verify(model, batch, mw.plan(model, batch))) == {"loss", "weight.grad", "bias.grad"}
