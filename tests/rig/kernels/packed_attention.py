"""Flash attention over documents of several lengths, with the checks that CUDA's kernel makes."""

import itertools

import torch

from tests.rig.kernels import stand_in
from tests.rig.kernels.attention import attend, attend_backward

aten = torch.ops.aten


def _documents(edges, key_edges, longest, *tensors):
    """Each as `[1, heads, length, ...]`, from `[tokens, heads, ...]`."""
    assert edges.dtype == torch.int32
    assert torch.equal(edges, key_edges), "the stand-in takes the same documents for queries and keys"
    assert (edges[0], edges[-1]) == (0, len(tensors[0]))
    assert tensors[0].dtype in (torch.float16, torch.bfloat16)
    assert all(x.shape[2] % 8 == 0 and x.stride(2) == 1 for x in tensors if x.ndim == 3)
    for start, end in itertools.pairwise(edges.tolist()):
        assert 0 < end - start <= longest
        yield [x[start:end].transpose(0, 1)[None] for x in tensors]


def _window(length, left, right):
    """As a bias. None and -1 mean no limit."""
    ahead = torch.arange(length) - torch.arange(length)[:, None]
    left, right = (length if side in (None, -1) else side for side in (left, right))
    return torch.zeros(length, length).masked_fill((ahead < -left) | (ahead > right), -torch.inf)


def _tokens(documents):
    return torch.cat([x[0].transpose(0, 1) for x in documents])


@stand_in(aten._flash_attention_forward.default)
def forward(
    q, k, v, cum_q, cum_k, max_q, max_k, dropout, causal, debug, *, scale=None, window_size_left=None,
    window_size_right=None,
):  # fmt: skip
    assert not dropout
    results = [
        attend(*each, _window(each[0].shape[2], window_size_left, window_size_right), 0.0, causal, scale)
        for each in _documents(cum_q, cum_k, min(max_q, max_k), q, k, v)
    ]
    outs, lses, _ = zip(*results)
    state = torch.zeros(2, dtype=torch.int64).view(torch.uint64)
    return _tokens(outs), _tokens(lses).T.contiguous(), state, state[0].clone(), q.new_empty(0)


@stand_in(aten._flash_attention_backward.default)
def backward(
    grad, q, k, v, out, lse, cum_q, cum_k, max_q, max_k, dropout, causal, state, _, *, scale=None,
    window_size_left=None, window_size_right=None,
):  # fmt: skip
    assert not dropout
    assert lse.shape == (q.shape[1], len(q))
    assert lse.is_contiguous()
    results = []
    for each in _documents(cum_q, cum_k, min(max_q, max_k), grad, q, k, v, out, lse.T):
        bias = _window(each[0].shape[2], window_size_left, window_size_right)
        results.append(attend_backward(*each[:4], bias, *each[4:], 0.0, causal, scale, None)[:3])
    return tuple(map(_tokens, zip(*results)))
