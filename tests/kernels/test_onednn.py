"""The matmuls that oneDNN runs on some CPUs equal torch's own, for operands of any strides."""

import random
from unittest import mock

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.kernels import onednn
from meshwright.kernels.linear import linear, linear_with_bias, matmul, outer_sum

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def on_any_cpu_and_size(monkeypatch):
    monkeypatch.setattr(onednn, "_beats_mkl", lambda: True)
    monkeypatch.setattr(onednn, "_MIN_WEIGHT_ELEMENTS", 1)


def strided(chance, *shape):
    """A random tensor whose dims lie in any order, and may have gaps, an offset or a stride of zero."""
    order = chance.sample(range(len(shape)), len(shape))
    kinds = [chance.choice(["dense"] * 4 + ["step", "offset", "expand"]) for _ in shape]
    sizes = [{"dense": n, "step": 2 * n, "offset": n + 3, "expand": 1}[kind] for n, kind in zip(shape, kinds)]
    picks = {"step": slice(None, None, 2), "offset": slice(3, None)}
    x = torch.empty_permuted(sizes, order).normal_()
    return x[tuple(picks.get(kind, slice(None)) for kind in kinds)].expand(shape)


def test_they_equal_float64_and_give_contiguous_results():
    chance = random.Random(0)
    for _ in range(400):
        rows = [chance.choice([0, 1, 1, 2, 3, 5, 17]) for _ in range(chance.randint(1, 3))]
        inputs, outputs = chance.choice([1, 3, 16, 33]), chance.choice([1, 4, 19])
        x, grad = strided(chance, *rows, inputs), strided(chance, *rows, outputs)
        weight, bias = strided(chance, outputs, inputs), strided(chance, outputs)
        for kernel, *operands in (
            (linear, x, weight),
            (linear_with_bias, x, weight, bias),
            (matmul, grad, weight),
            (outer_sum, grad, x),
        ):
            result, expected = kernel(*operands), kernel(*(each.double() for each in operands))
            torch.testing.assert_close(
                result.double(), expected, rtol=1e-5, atol=1e-5 * max(x.numel(), 1) ** 0.5
            )
            assert result.is_contiguous()


@pytest.mark.parametrize("compile", [False, True])
def test_a_step_runs_them_and_equals_one_device(compile, monkeypatch):
    model = nn.Sequential(
        *[nn.Sequential(nn.Linear(7, 9), nn.GELU(), nn.Tanh(), nn.Linear(9, 7)) for _ in range(2)]
    )
    batch = (torch.randn(3, 5, 7),)
    plan = mw.plan(model, batch, mesh=mw.Mesh(fsdp=2), compile=compile)
    spies = {
        name: mock.Mock(wraps=getattr(onednn, name)) for name in ("onednn_linear", "onednn_weight_gradient")
    }
    for name, spy in spies.items():
        monkeypatch.setattr(onednn, name, spy)
    assert max(mw.verify(model, batch, plan).values()) < 1e-5
    assert all(spy.called for spy in spies.values())
