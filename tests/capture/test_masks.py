"""A mask is dropped only where it is causal, or hides nothing, at every size."""

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.kernels.attention.sdpa import attention
from tests.models import Lambda, llama, tokens
from tests.passes.subjects import compiled


def attentions(model, batch):
    program = compiled(model, batch, passes=[]).program
    return {
        (op["mask"] is None and "recipe" not in op.args, op["causal"])
        for op in program.ops
        if op.target is attention
    }


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda q, k: k <= q, (True, True)),
        (lambda q, k: q + 1 > k, (True, True)),
        (lambda q, k: (k <= q) & (q - q == 0), (True, True)),
        (lambda q, k: k - k == q - q, (True, False)),
        (lambda q, k: k <= q + 1, (False, False)),
        (lambda q, k: q <= k, (False, False)),
        (lambda q, k: (k <= q) & (k > q - 30), (False, False)),
        (lambda q, k: k // 2 <= q // 2, (False, False)),
    ],
)
def test_masks_built_from_positions(build, expected):
    def forward(self, x):
        steps, x = torch.arange(x.shape[2]), self.layer(x)
        return (
            nn.functional.scaled_dot_product_attention(x, x, x, build(steps[:, None], steps[None]))
            .square()
            .mean()
        )

    model, batch = Lambda(forward, layer=nn.Linear(4, 4)), (torch.randn(3, 2, 7, 4),)
    assert attentions(model, batch) == {expected}
    assert mw.verify(model, batch, mw.plan(model, batch, mesh=mw.Mesh(dp=2), passes=[]))


def test_a_decoder_with_no_cache_is_causal_unless_its_documents_may_be_packed():
    model, batch = llama(use_cache=False), tokens(rows=2)
    assert attentions(model, batch) == {(True, True)}
    batch["position_ids"] = torch.tensor([[0, 1, 2, 0, 1, 2, 3]] * 2)
    assert attentions(model, batch) == {(False, False)}
    assert mw.verify(model, batch, mw.plan(model, batch, mesh=mw.Mesh(dp=2)))
