"""CUDA's three fused attention kernels, and the choice among them on an H100."""

import torch
from torch.nn.attention import SDPBackend

from tests.rig.kernels import stand_in

aten = torch.ops.aten


@stand_in(aten._fused_sdp_choice.default, raw=True)
def choice(q, k, v, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    backends, is_half = torch.backends.cuda, q.dtype in (torch.bfloat16, torch.float16)
    needs_mask_grad = mask is not None and mask.requires_grad
    if (
        backends.cudnn_sdp_enabled()
        and is_half
        and q.shape[3] <= 128
        and not needs_mask_grad
        and k.shape[2] > 1
    ):
        return int(SDPBackend.CUDNN_ATTENTION)
    suits_flash = (
        mask is None and (not causal or q.shape[2] == k.shape[2]) and q.shape[3] == v.shape[3] <= 256
    )
    if backends.flash_sdp_enabled() and is_half and suits_flash:
        return int(SDPBackend.FLASH_ATTENTION)
    if backends.mem_efficient_sdp_enabled() and q.dtype != torch.float64 and q.shape[1] == k.shape[1]:
        return int(SDPBackend.EFFICIENT_ATTENTION)
    return int(SDPBackend.MATH)


def _scale(q, scale):
    return q.shape[-1] ** -0.5 if scale is None else scale


def _widened(q, k, v):
    """In fp32, with a key and a value head for each query head."""
    return [x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v)]


def _scores(q, k, bias, causal, scale):
    scores = q @ k.mT * _scale(q, scale) + (0 if bias is None else bias)
    is_future = torch.ones(scores.shape[2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(is_future, -torch.inf) if causal else scores


def _dropout_factors(shape, dropout, seed):
    if not dropout:
        return 1.0
    return (torch.rand(shape, generator=torch.Generator().manual_seed(int(seed))) >= dropout) / (1 - dropout)


def attend(q, k, v, bias, dropout, causal, scale):
    """The output with its heads innermost, the log-sum-exp, and the seed of the dropout."""
    seed = torch.randint(1 << 62, ()) if dropout else torch.tensor(0)
    queries, keys, values = _widened(q, k, v)
    scores = _scores(queries, keys, bias, causal, scale)
    out = (aten._safe_softmax(scores, -1) * _dropout_factors(scores.shape, dropout, seed)) @ values
    out = out.to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    return out, scores.logsumexp(-1).nan_to_num(neginf=0), seed


def attend_backward(grad, q, k, v, bias, out, lse, dropout, causal, scale, seed):
    """The gradients of the queries, keys, values and bias."""
    (queries, keys, values), grad = _widened(q, k, v), grad.float()
    scores = _scores(queries, keys, bias, causal, scale)
    factors, scale = _dropout_factors(scores.shape, dropout, seed), _scale(q, scale)
    weights = (scores - lse.flatten(2)[..., : q.shape[2], None]).exp()
    scores_grad = weights * (grad @ values.mT * factors - (grad * out).sum(-1, keepdim=True))
    grads = scores_grad @ keys * scale, scores_grad.mT @ queries * scale, (weights * factors).mT @ grad
    summed = [g.unflatten(1, (x.shape[1], -1)).sum(2) for g, x in zip(grads, (q, k, v))]
    return *(torch.empty_like(x).copy_(g) for g, x in zip(summed, (q, k, v))), scores_grad.to(q.dtype)


@stand_in(aten._scaled_dot_product_flash_attention.default)
def flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale=None):
    out, lse, seed = attend(q, k, v, None, dropout, causal, scale)
    state = seed.repeat(2).view(torch.uint64)
    return out, lse, None, None, q.shape[2], k.shape[2], state, state[0].clone(), q.new_empty(0)


@stand_in(aten._scaled_dot_product_flash_attention_backward.default)
def flash_backward(
    grad, q, k, v, out, lse, cum_q, cum_k, max_q, max_k, dropout, causal, state, _, *, scale=None
):
    seed = state.view(torch.int64)[0] if dropout else None
    return attend_backward(grad, q, k, v, None, out, lse, dropout, causal, scale, seed)[:3]


@stand_in(aten._scaled_dot_product_cudnn_attention.default)
def cudnn(q, k, v, bias, wants_lse, dropout=0.0, causal=False, debug=False, *, scale=None):
    out, lse, seed = attend(q, k, v, bias, dropout, causal, scale)
    return out, lse[..., None], None, None, q.shape[2], k.shape[2], seed, seed.clone(), None


@stand_in(aten._scaled_dot_product_cudnn_attention_backward.default)
def cudnn_backward(
    grad, q, k, v, out, lse, seed, offset, bias, cum_q, cum_k, max_q, max_k, dropout, causal, *, scale=None
):
    return attend_backward(grad, q, k, v, bias, out, lse, dropout, causal, scale, seed)[:3]


@stand_in(aten._scaled_dot_product_efficient_attention.default)
def efficient(q, k, v, bias, wants_lse, dropout=0.0, causal=False, *, scale=None):
    out, lse, seed = attend(q, k, v, bias, dropout, causal, scale)
    return out, torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=torch.inf), seed, seed.clone()


@stand_in(aten._scaled_dot_product_efficient_attention_backward.default)
def efficient_backward(
    grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, *, scale=None
):
    *grads, bias_grad = attend_backward(grad, q, k, v, bias, out, lse, dropout, causal, scale, seed)
    return *grads, bias_grad if wanted[3] else None
