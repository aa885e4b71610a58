"""Each fused kernel, called as a program calls it, against attention written out in float64."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from meshwright.distributed.rank import seeded
from meshwright.kernels.attention import cuda, packed
from meshwright.kernels.attention.dropout import drawing_attention, drawing_attention_backward
from meshwright.kernels.attention.sdpa import attention, attention_backward
from tests.gpu.twins import DEVICE, assert_close

KERNELS = ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"]
MASKS = ["none", "causal", "padding", "left padding", "bias"]
ROWS, HEADS, LENGTH, SCALE, TOLERANCE = 3, 4, 27, 0.2, 3e-3


def only(kernel):
    return sdpa_kernel([getattr(SDPBackend, kernel), SDPBackend.MATH], set_priority=True)


def operands(form, kv_heads, dim, length=LENGTH):
    def heads(count):
        return torch.randn(ROWS, length, count, dim, device=DEVICE).half().transpose(1, 2)

    steps, lengths = torch.arange(length, device=DEVICE), torch.tensor([length, 2, 13], device=DEVICE)
    masks = {
        "padding": steps < lengths.view(-1, 1, 1, 1),
        "left padding": (steps >= length - lengths.view(-1, 1, 1, 1)) & (steps[:, None] >= steps),
        "bias": torch.randn(1, HEADS, length, length, device=DEVICE).half(),
    }
    tensors = {"q": heads(HEADS), "k": heads(kv_heads), "v": heads(kv_heads), "mask": masks.get(form)}
    return tensors | {"causal": form == "causal", "scale": SCALE}, heads(HEADS).contiguous()


def check(results, grad, q, k, v, mask, causal, scale, factors=1.0):
    """`factors` multiply the weights, as dropout does."""
    has_bias = mask is not None and mask.is_floating_point()
    leaves = [x.double().requires_grad_() for x in (q, k, v, mask)[: 3 + has_bias]]
    keys, values = (x.repeat_interleave(HEADS // x.shape[1], 1) for x in leaves[1:3])
    eye = torch.eye(q.shape[2], device=DEVICE).double().expand(ROWS, HEADS, -1, -1)
    mask = leaves[3] if has_bias else mask
    out = (
        scaled_dot_product_attention(leaves[0], keys, eye, mask, 0.0, causal, scale=scale) * factors @ values
    )
    expected = [out, *torch.autograd.grad(out, leaves, grad.double())]
    assert_close(dict(enumerate(results)), dict(enumerate(expected)), TOLERANCE)


@pytest.mark.parametrize(("kv_heads", "dim", "length"), [(4, 64, LENGTH), (2, 20, LENGTH), (2, 64, 128)])
@pytest.mark.parametrize("form", MASKS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_any_backward_may_follow(kernel, form, kv_heads, dim, length):
    given, grad = operands(form, kv_heads, dim, length)
    with only(kernel):
        out, lse = attention(**given)
    for other in KERNELS:
        with only(other):
            grads = attention_backward(grad, **given, out=out, lse=lse, mask_grad=form == "bias")
        check([out, *grads], grad, **given)


def test_a_mask_beside_the_causal_flag():
    given, grad = operands("left padding", 2, 64)
    padding = given | {"mask": given["mask"][:, :, -1:], "causal": True}
    out, lse = attention(**padding)
    check([out, *attention_backward(grad, **padding, out=out, lse=lse, mask_grad=False)], grad, **given)


def test_very_negative_scores_in_a_partial_tile():
    given, grad = operands("left padding", 4, 64, length=192)
    given["q"][..., 0], given["k"][..., 0] = 1, -120 / SCALE
    assert cuda.prepare(**given).kernel != cuda.CUDNN
    out, lse = attention(**given)
    assert all(
        x.isfinite().all() for x in attention_backward(grad, **given, out=out, lse=lse, mask_grad=False)
    )


@pytest.mark.parametrize(("kv_heads", "dim"), [(4, 64), (2, 20)])
@pytest.mark.parametrize(("causal", "window"), [(False, 0), (True, 0), (True, 5)])
def test_packed_documents(causal, window, kv_heads, dim):
    given, grad = operands("none", kv_heads, dim)
    q, k, v = (given[name] for name in "qkv")
    edges = torch.tensor([0, 1, 20, LENGTH, 2 * LENGTH, 60, 3 * LENGTH], dtype=torch.int32, device=DEVICE)
    packing = packed.Packing(edges, LENGTH, causal, window)
    if not packed.takes(q, k, v, packing):
        pytest.skip("needs flash attention")
    places = torch.arange(ROWS * LENGTH, device=DEVICE).view(ROWS, 1, 1, LENGTH)
    documents, behind = torch.bucketize(places, edges, right=True), places.mT - places
    mask = (
        (documents == documents.mT) & (behind >= (0 if causal else -LENGTH)) & (behind < (window or LENGTH))
    )
    out, lse = packed.forward(q, k, v, packing, SCALE)
    check([out, *packed.backward(grad, q, k, v, out, lse, packing, SCALE)], grad, **given | {"mask": mask})


@pytest.mark.parametrize("form", MASKS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_backward_drops_what_forward_did(kernel, form):
    given, grad = operands(form, 2, 64)
    device, options = grad.device, {"dropout": 0.25, "mask_grad": form == "bias"}

    def forward(seed, **changes):
        with only(kernel), seeded(device, seed, 0):
            return drawing_attention(**given | changes, **options)

    # With these values the result is the weights themselves.
    eye = torch.zeros_like(given["v"]) + torch.eye(LENGTH, 64, device=device).half()
    kept, other = (forward(seed, v=eye)[0][..., :LENGTH] != 0 for seed in (1, 2))
    visible = attention(**given | {"v": eye})[0][..., :LENGTH] != 0
    assert float(kept[visible].float().mean()) == pytest.approx(0.75, abs=0.04)
    assert not torch.equal(kept, other)

    out, lse, *drawn = forward(1)
    with seeded(device, 1, 0):
        grads = drawing_attention_backward(grad, out, lse, drawn, **given, **options)
    check([out, *grads], grad, **given, factors=kept / 0.75)
