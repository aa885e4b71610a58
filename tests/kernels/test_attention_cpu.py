"""Causal attention in blocks, against attention written out."""

import pytest
import torch

from meshwright.kernels.attention import unfused
from meshwright.kernels.attention.sdpa import attention, attention_backward


@pytest.mark.parametrize(
    ("length", "is_padded", "dtype", "tolerance"),
    [
        (128, False, torch.float64, 1e-12),
        (193, True, torch.float64, 1e-12),
        (577, False, torch.float64, 1e-12),
        (150, True, torch.bfloat16, 1e-2),
    ],
)
def test_blocks_equal_the_whole(length, is_padded, dtype, tolerance):
    grad, q, k, v = (torch.randn(2, length, heads, 8).to(dtype).transpose(1, 2) for heads in (4, 4, 2, 2))
    mask = torch.arange(length) >= torch.tensor([0, 70]).view(2, 1, 1, 1) if is_padded else None
    out, lse = attention(q, k, v, mask, True, 0.3)
    grads = attention_backward(grad, q, k, v, mask, out, lse, True, 0.3, False)

    wide = [x.double() for x in (grad, q, k, v)]
    whole = torch.ones(length, length, dtype=torch.bool).tril() & (True if mask is None else mask)
    expected = (
        *unfused.forward(*wide[1:], whole, False, 0.3),
        *unfused.backward(*wide, whole, False, 0.3, False),
    )
    assert [x.dtype for x in (out, *grads)] == [dtype] * 4
    for found, wanted in zip((out, lse, *grads), expected, strict=True):
        assert (found - wanted).norm() <= tolerance * wanted.norm()
