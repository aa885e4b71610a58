"""Attention with no mask over packed documents, or through a sliding window.

A *row* is one sequence of the batch, and may hold several documents. A GPU runs variable-length flash
attention, and a CPU makes one call for each document.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.distributed.host_copies import to_device
from meshwright.kernels.attention import cpu as attention_cpu
from meshwright.kernels.attention.cuda import FLASH, aligned, cut
from meshwright.torch_internals import attention_backend

aten = torch.ops.aten


class Packing(NamedTuple):
    """Where the documents of a batch start and end. A query sees only the keys of its own document."""

    edges: Tensor  # Flash attention's `cu_seqlens`: each document's start in the flat batch, then the end.
    longest: int  # The length of the longest document.
    causal: bool
    window: int  # If not zero, a causal query sees only so many keys, its own included.

    def document_at(self, row: int, position: int, length: int) -> range:
        """Returns the range, within its row, of the document at `position`. `edges` must be on the host."""
        after = int(torch.searchsorted(self.edges, row * length + position, right=True))
        return range(*(edge - row * length for edge in self.edges[after - 1 : after + 1].tolist()))

    def within(self, run: range, length: int, device: torch.device) -> "Packing":
        """Returns the packing of the positions `run` of every row. `edges` must be on the host."""
        rows, positions = self.edges // length, self.edges % length
        edges = (rows * len(run) + (positions - run.start).clamp(0, len(run))).unique_consecutive()
        return self._replace(edges=to_device(edges, device), longest=int(edges.diff().max()))


def takes(q: Tensor, k: Tensor, v: Tensor, packing: Packing) -> bool:
    """Whether a kernel supports this packing for these operands.

    A GPU needs flash attention, and so 16-bit floats and a head size of at most 256. ROCm is left out because
    its kernel returns its results in another form. The CPU path has no sliding window.
    """
    if q.is_cpu:
        return attention_cpu.takes(q, v) and not packing.window
    if torch.version.hip or q.shape[-1] != v.shape[-1]:
        return False
    q, k, v = map(aligned, (q, k, v))
    return attention_backend(q, k, v, None, packing.causal, 0.0, False, False) == FLASH


def _tokens(x: Tensor) -> Tensor:
    """Returns `x` as `[batch * length, heads, ...]`. For the results of projections, that is a view."""
    return x.transpose(1, 2).flatten(0, 1)


def _from_tokens(tokens: Tensor, x: Tensor) -> Tensor:
    """Undoes `_tokens`, taking the batch size and the length from `x`."""
    return tokens.unflatten(0, (x.shape[0], x.shape[2])).transpose(1, 2)


def _documents(packing: Packing, **tensors: Tensor) -> list[dict[str, Any]]:
    """Splits the tensors by document. Returns a dict of them for each document, with a batch size of 1."""
    lengths = [end - start for start, end in itertools.pairwise(packing.edges.tolist())]
    pieces = (_tokens(x)[None].transpose(1, 2).split(lengths, 2) for x in tensors.values())
    return [dict(zip(tensors, document)) for document in zip(*pieces)]


def _joined(documents: list[Tensor], x: Tensor) -> Tensor:
    """Undoes `_documents` for one tensor, taking the batch size and the length from `x`."""
    return _from_tokens(_tokens(attention_cpu.joined(documents)), x)


def _flash_arguments(packing: Packing, scale: float) -> tuple[tuple[object, ...], dict[str, float]]:
    """Returns the positional and keyword arguments that flash attention's forward and backward share."""
    longest = max(packing.longest, 2)  # An upper bound will do, and 1 selects a path that is for decoding.
    window = {"window_size_left": packing.window - 1, "window_size_right": 0} if packing.window else {}
    return (packing.edges, packing.edges, longest, longest, 0.0, packing.causal), {"scale": scale, **window}


def forward(q: Tensor, k: Tensor, v: Tensor, packing: Packing, scale: float) -> tuple[Tensor, Tensor]:
    """Returns the result and `lse`."""
    if q.is_cpu:
        kernel = functools.partial(attention_cpu.forward, mask=None, causal=packing.causal, scale=scale)
        outs, lses = zip(*(kernel(**each) for each in _documents(packing, q=q, k=k, v=v)))
        return _joined(list(outs), q), _joined(list(lses), q)
    args, kwargs = _flash_arguments(packing, scale)
    tokens = (aligned(_tokens(x)) for x in (q, k, v))
    out, lse, *_ = aten._flash_attention_forward.default(*tokens, *args, False, **kwargs)
    return _from_tokens(cut(out, v.shape[-1]), q), _from_tokens(lse.T, q).contiguous()


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, packing: Packing, scale: float
) -> tuple[Tensor, ...]:
    """Returns the gradients of `q`, `k` and `v`."""
    if q.is_cpu:
        kernel = functools.partial(attention_cpu.backward, mask=None, causal=packing.causal, scale=scale)
        results = [kernel(**each) for each in _documents(packing, grad=grad, q=q, k=k, v=v, out=out, lse=lse)]
        return tuple(_joined(list(pieces), q) for pieces in zip(*results))
    args, kwargs = _flash_arguments(packing, scale)
    tokens = (aligned(_tokens(x)) for x in (grad, q, k, v, out))
    no_rng_state = q.new_empty(2, dtype=torch.int64).view(torch.uint64)
    grads = aten._flash_attention_backward.default(
        *tokens, _tokens(lse).T.contiguous(), *args, no_rng_state, no_rng_state, **kwargs
    )
    return tuple(_from_tokens(cut(x, q.shape[-1]), q) for x in grads)
