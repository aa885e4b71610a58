"""FlexAttention on a rank's shards, with its `score_mod` and `mask_mod` given as data."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as stock

from meshwright.torch_internals import original_of, with_autograd

_MIN_FUSED_DIM = 16


@dataclass(frozen=True)
class Mods:
    """The mods of one call, as source code, so that equal ones compare equal and hold no tensors.

    The source defines `score_mod` and `mask_mod`, or either may be None. Their `b` and `h` count from the
    start of a rank's shard. They read the op's tensors `t` and sizes `n`, and index by `take(x, *scalars)`.
    """

    source: str
    dims: tuple[tuple[str | None, ...], ...]  # For each dim of each tensor, "b" or "h" if that indexes it.

    def bind(self, tensors: Sequence[Tensor], sizes: Sequence[Any], take: Any, device: torch.device) -> Any:
        """Returns `score_mod` and `mask_mod`, closed over these operands."""
        return _binder(self.source)(tuple(tensors), tuple(sizes), take, device)


@functools.cache
def _binder(source: str) -> Callable[..., Any]:
    body = "".join(f"    {line}\n" for line in source.splitlines())
    scope: dict[str, Any] = {"__name__": __name__, "torch": torch, "inf": math.inf, "nan": math.nan}
    exec(f"def bind(t, n, take, device):\n{body}    return score_mod, mask_mod", scope)
    return scope["bind"]


def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: Sequence[Tensor],
    sizes: Sequence[Any],
    mods: Mods,
    scale: float,
    with_max: bool,
    options: Sequence[tuple[str, Any]],
) -> list[Tensor]:
    """Returns the output, each query's log-sum-exp and, if `with_max`, its largest score.

    `options` are the items of PyTorch's `kernel_options`.
    """
    has_kernel = q.is_cuda and q.dtype != torch.float64 and min(q.shape[3], v.shape[3]) >= _MIN_FUSED_DIM
    score_mod, mask_mod = mods.bind(tensors, sizes, subscript if has_kernel else _index, q.device)
    with torch.autocast(q.device.type, enabled=False):
        if has_kernel:
            results = fused(q, k, v, score_mod, mask_mod, scale, with_max, options)
        else:
            results = unfused(q, k, v, score_mod, mask_mod, scale, with_max)
    return [result.contiguous() for result in results]


def flex_attention_backward(
    grads: Sequence[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: Sequence[Tensor],
    wanted: Sequence[int],
    **settings: Any,
) -> list[Tensor]:
    """Returns the gradients of the tensors at the positions `wanted` in `[q, k, v, *tensors]`.

    `grads` are those of the output and the log-sum-exp. It runs forward again, since PyTorch's backward
    kernel can be reached only through autograd.
    """
    with with_autograd():
        leaves = [x.detach() for x in (q, k, v, *tensors)]
        sources = [leaves[position].requires_grad_() for position in wanted]
        results = flex_attention(leaves[0], leaves[1], leaves[2], leaves[3:], **settings)
        pairs = [(result, grad) for result, grad in zip(results, grads) if result.requires_grad]
        if not pairs:
            return [x.new_zeros(x.shape) for x in sources]
        roots, seeds = zip(*pairs)
        return [x.contiguous() for x in torch.autograd.grad(roots, sources, seeds, materialize_grads=True)]


def subscript(x: Tensor, *indices: Tensor) -> Tensor:
    return x[indices]


def _index(x: Tensor, *indices: Tensor) -> Tensor:
    """Indexes by scalar tensors under `vmap`, where a subscript would try to read them."""
    return torch.ops.aten.index(x, indices)


@functools.cache
def _compiled(function: Any) -> Any:
    return torch.compile(original_of(function))


def fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Any,
    mask_mod: Any,
    scale: float,
    with_max: bool,
    options: Sequence[tuple[str, Any]],
) -> list[Tensor]:
    """Runs PyTorch's compiled kernel, with a block mask for this shard."""
    request = stock.AuxRequest(lse=True, max_scores=with_max)
    k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    with torch.compiler.set_stance("default"):
        blocks = mask_mod and _compiled(stock.create_block_mask)(mask_mod, *q.shape[:3], k.shape[2], q.device)
        out, statistics = _compiled(stock.flex_attention)(
            q, k, v, score_mod, blocks, scale, True, kernel_options=dict(options), return_aux=request
        )
    return [out, *(x for x in statistics if x is not None)]


def unfused(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Any, mask_mod: Any, scale: float, with_max: bool
) -> list[Tensor]:
    """Builds all the scores, as PyTorch does without `torch.compile`. This one has a gradient on a CPU."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.to(dtype) @ k.to(dtype).mT * scale
    indices = [torch.arange(size, device=q.device) for size in scores.shape]
    if score_mod is not None:
        scores = _at_each_score(score_mod, (0,))(scores, *indices).to(dtype)
    if mask_mod is not None:
        scores = torch.where(_at_each_score(mask_mod, ())(*indices), scores, -math.inf)
    # A query that sees no key gets zeros, and no NaN in its gradient.
    top = scores.detach().amax(-1, keepdim=True)
    is_blind = top == -math.inf
    scores = scores.masked_fill(is_blind, 0)
    out = (scores.softmax(-1).to(v.dtype) @ v).masked_fill(is_blind, 0)
    lse = scores.logsumexp(-1).masked_fill(is_blind.squeeze(-1), -math.inf)
    return [out, lse, top.squeeze(-1)][: 2 + with_max]


def _at_each_score(mod: Callable[..., Tensor], leading: tuple[int, ...]) -> Callable[..., Tensor]:
    """Maps a mod over its four indices. `leading` has the mapped dim of each argument before them."""
    for mapped in reversed(range(4)):
        mod = torch.vmap(mod, (*leading, *(0 if dim == mapped else None for dim in range(4))))
    return mod
