"""Turns PyTorch's `flex_attention` into one op with a rule, in capture and in the eager executor."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.attention import flex_attention as stock

from meshwright import torch_internals as internals
from meshwright.decompositions.aten import wide_type
from meshwright.decompositions.block_masks import DeferredBlockMask, as_function, has_blocks
from meshwright.decompositions.emitter import defined_by
from meshwright.decompositions.flex_mods import IndexingUnderVmap, trace_mods
from meshwright.kernels.attention.flex import flex_attention, flex_attention_backward, unfused


@contextlib.contextmanager
def as_one_op(is_ours: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """A context in which `flex_attention` is our op, even under `torch.compile`, whenever `is_ours()`."""

    def when_ours(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: function(*args, **kwargs) if is_ours() else NotImplemented

    targets = {
        stock.flex_attention: when_ours(functools.partial(_call, _by_rule)),
        stock.create_block_mask: when_ours(DeferredBlockMask),
    }
    with torch.compiler.set_stance("force_eager"), internals.redirected(targets):
        yield


@contextlib.contextmanager
def in_plain_ops() -> Iterator[None]:
    """A context in which `flex_attention` calls the mods as they are, and has a gradient on a CPU too."""

    def attend(*operands: Any, scale: float, with_max: bool, options: Any) -> Sequence[Tensor]:
        with IndexingUnderVmap(), torch.autocast(operands[0].device.type, enabled=False):
            return unfused(*operands, scale=scale, with_max=with_max)  # type: ignore[misc]

    targets = {stock.flex_attention: functools.partial(_call, attend)}
    with torch.compiler.set_stance("force_eager"), internals.redirected(targets):
        yield


def _call(
    attend: Callable[..., Sequence[Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: stock.BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Takes the arguments of `flex_attention` and returns its results, with `attend` to compute them."""
    q, k, v, device = query, key, value, query.device.type
    if torch.is_autocast_enabled(device):
        q, k, v = (
            x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(device)) for x in (q, k, v)
        )
    _check_operands(q, k, v, enable_gqa)
    if block_mask is not None:
        _check_lengths(block_mask, q, k)
    mask_mod = None if block_mask is None else as_function(block_mask)
    with_max = return_aux is not None and return_aux.max_scores
    scale = q.shape[3] ** -0.5 if scale is None else scale
    options = tuple(sorted((kernel_options or {}).items()))
    out, lse, *top = attend(q, k, v, score_mod, mask_mod, scale=scale, with_max=with_max, options=options)
    if return_aux is not None:
        return out, stock.AuxOutput(lse if return_aux.lse else None, top[0] if top else None)
    return (out, lse) if return_lse else out


def _check_operands(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> None:
    fits = q.ndim == k.ndim == v.ndim == 4 and q.dtype == k.dtype == v.dtype
    fits = fits and k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3] and k.shape[0] in (1, q.shape[0])
    if not (fits and (q.shape[1] % k.shape[1] == 0 if enable_gqa else q.shape[1] == k.shape[1])):
        given = ", ".join(f"{list(x.shape)} in {x.dtype}" for x in (q, k, v))
        raise ValueError(
            f"flex_attention got {given}. It takes [batch, heads, length, features] in one dtype, and needs "
            "enable_gqa=True if groups of query heads share a key head."
        )


def _check_lengths(mask: stock.BlockMask, q: Tensor, k: Tensor) -> None:
    if has_blocks(mask) and tuple(mask.seq_lengths) != (q.shape[2], k.shape[2]):
        raise ValueError(
            f"block_mask was created for the lengths {mask.seq_lengths}, and flex_attention got "
            f"{q.shape[2]} queries and {k.shape[2]} keys. Create a block mask for those."
        )


def _by_rule(q: Tensor, k: Tensor, v: Tensor, score_mod: Any, mask_mod: Any, **settings: Any) -> Any:
    mods, tensors, sizes = trace_mods(score_mod, mask_mod, q)
    return _FlexFunction.apply({"sizes": sizes, "mods": mods, **settings}, q, k, v, *tensors)


class _FlexFunction(torch.autograd.Function):
    """Records FlexAttention as one op in forward and one in backward. `tensors` are those the mods read."""

    @staticmethod
    def forward(ctx: Any, settings: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, *tensors: Tensor) -> Any:
        ctx.settings = settings
        ctx.save_for_backward(q, k, v, *tensors)
        like, rows = _most_special(q, k, v, *tensors), q.shape[:3]
        statistics = [like.new_empty(rows, dtype=wide_type(q.dtype)) for _ in range(1 + settings["with_max"])]
        results = like.new_empty(*rows, v.shape[3], dtype=q.dtype), *statistics
        results = tuple(defined_by(flex_attention, results, q=q, k=k, v=v, tensors=tensors, **settings))
        ctx.mark_non_differentiable(*results[2:])
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        q, k, v, *tensors = saved = ctx.saved_tensors
        wanted, like = (
            tuple(i for i in range(len(saved)) if ctx.needs_input_grad[1 + i]),
            _most_special(*saved),
        )
        results = tuple(like.new_empty(saved[i].shape, dtype=saved[i].dtype) for i in wanted)
        operands = {"grads": grads[:2], "q": q, "k": k, "v": v, "tensors": tuple(tensors), "wanted": wanted}
        found = dict(zip(wanted, defined_by(flex_attention_backward, results, **operands, **ctx.settings)))
        return None, *map(found.get, range(len(saved)))


def _most_special(*tensors: Tensor) -> Tensor:
    """Returns a traced or sharded tensor if there is one, since the results must be of its kind."""
    return next((x for x in tensors if type(x) not in (Tensor, torch.nn.Parameter)), tensors[0])
