"""Our own decompositions and gradients of composite ops, such as `linear`, attention and cross-entropy.

PyTorch's would merge batch and length into one dim, pick kernels by device, and hide the counts and
statistics that must be summed over ranks. A function that returns `NotImplemented` falls back to PyTorch's
decomposition.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.decompositions import norms, recurrent
from meshwright.decompositions.aten import MEAN, NO_REDUCTION, wide_type
from meshwright.decompositions.emitter import defined_by, differentiable_gradients, emitter_of, placeholder
from meshwright.decompositions.mask_recipes import recipe_of
from meshwright.decompositions.masks import plain_causality
from meshwright.decompositions.selections import embedding_bag
from meshwright.kernels.attention.dropout import dropped_attention, dropped_attention_backward
from meshwright.kernels.attention.sdpa import attention, attention_backward
from meshwright.kernels.linear import linear, matmul, outer_sum
from meshwright.kernels.loss import ctc_loss, softmax_loss_backward, sum_exp
from meshwright.torch_internals import OpOverload, schema

aten = torch.ops.aten


class _MatmulFunction(torch.autograd.Function):
    """Records `linear`, `matmul` or `outer_sum`. The gradients of each are again calls of those three."""

    @staticmethod
    def forward(ctx: Any, kernel: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.kernel, ctx.shapes = kernel, (a.shape, b.shape)
        ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
        if kernel is linear:
            return defined_by(linear, placeholder(a, *a.shape[:-1], b.shape[0]), x=a, weight=b)
        if kernel is outer_sum:
            return defined_by(outer_sum, placeholder(a, a.shape[-1], b.shape[-1]), left=a, right=b)
        batch = a.shape[:-2] if b.ndim == 2 else torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return defined_by(matmul, placeholder(a, *batch, a.shape[-2], b.shape[-1]), left=a, right=b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # A complex operand's gradient takes the other's conjugate. For real ones, `conj` records nothing.
        a, b = (None if x is None else x.conj() for x in ctx.saved_tensors)
        # For each gradient: a kernel and its two operands.
        for_a: tuple[Any, ...]
        for_b: tuple[Any, ...]
        if ctx.kernel is linear:
            for_a, for_b = (matmul, grad, b), (outer_sum, grad, a)
        elif ctx.kernel is outer_sum:
            for_a, for_b = (linear, b, grad), (matmul, a, grad)
        elif len(ctx.shapes[1]) == 2:
            for_a, for_b = (linear, grad, b), (outer_sum, a, grad)
        else:
            for_a = matmul, grad, None if b is None else b.mT
            for_b = matmul, None if a is None else a.mT, grad
        grads = [
            _MatmulFunction.apply(*call).sum_to_size(shape) if is_wanted else None
            for call, shape, is_wanted in zip((for_a, for_b), ctx.shapes, ctx.needs_input_grad[1:])
        ]
        return None, *grads


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if (
        input.ndim < 2
        or weight.ndim != 2
        or input.shape[-1] != weight.shape[1]
        or input.dtype != weight.dtype
    ):
        return NotImplemented
    result = _MatmulFunction.apply(linear, input, weight)
    return result if bias is None else result + bias


def _matmul(self: Tensor, other: Tensor) -> Any:
    if min(self.ndim, other.ndim) < 2 or self.shape[-1] != other.shape[-2] or self.dtype != other.dtype:
        return NotImplemented
    return _MatmulFunction.apply(matmul, self, other)


def _as_recipe(mask: Any) -> dict[str, Any]:
    """Returns the arguments `parts` and `recipe` that can replace a mask, or none if it has no recipe.

    With them, a rank that holds part of the sequence builds only its own tiles of the mask.
    """
    emitter = emitter_of(mask)
    found = None if emitter is None else recipe_of(emitter.graph, emitter.value_of(mask))
    return dict(zip(("parts", "recipe"), found or ()))


class _AttentionFunction(torch.autograd.Function):
    """Records attention as one op in forward and one in backward. A dropout mask is a separate random op."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: float, dropout: float
    ) -> Tensor:
        out = torch.empty_like(q) if q.shape[-1] == v.shape[-1] else q.new_empty(*q.shape[:-1], v.shape[-1])
        lse = q.new_empty(q.shape[:-1], dtype=wide_type(q.dtype))
        ctx.options = {"causal": causal, "scale": scale}
        if dropout:
            survivors = q.new_empty(*q.shape[:3], k.shape[2], dtype=torch.bool).bernoulli_(1 - dropout)
            ctx.options |= {"survivors": survivors, "dropout": dropout}
        ctx.recipe = {} if dropout else _as_recipe(mask)
        mask = None if ctx.recipe else mask
        kernel = dropped_attention if dropout else attention
        out, lse = defined_by(kernel, (out, lse), q=q, k=k, v=v, mask=mask, **ctx.options, **ctx.recipe)
        ctx.save_for_backward(q, k, v, mask, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled() and not ctx.recipe:
            plain = functools.partial(_attention_in_plain_ops, **ctx.options)
            return *differentiable_gradients(plain, ctx.saved_tensors[:4], [grad]), None, None, None
        return _AttentionFunction._by_kernel(ctx, grad)

    @staticmethod
    @once_differentiable
    def _by_kernel(ctx: Any, grad: Tensor) -> Any:
        tensors, mask_grad = ctx.saved_tensors, ctx.needs_input_grad[3]
        saved = dict(zip(("q", "k", "v", "mask", "out", "lse"), tensors))
        differentiable = tensors[:4] if mask_grad else tensors[:3]
        grads = tuple(placeholder(x, *x.shape) for x in differentiable)
        kernel = dropped_attention_backward if "survivors" in ctx.options else attention_backward
        grads = defined_by(
            kernel, grads, grad=grad, **saved, **ctx.options, mask_grad=mask_grad, **ctx.recipe
        )
        return *grads, *[None] * (7 - len(grads))


def _broadcasts_to_scores(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    """Whether the mask has four dims that broadcast to the scores. Comparing symbolic sizes adds a guard."""
    scores = (*q.shape[:3], k.shape[2])
    return mask.ndim == 4 and all(size == 1 or size == wanted for size, wanted in zip(mask.shape, scores))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: Any,
    enable_gqa: bool,
) -> Tensor:
    """Records `scaled_dot_product_attention` as our attention op or, for unusual arguments, as plain ops.

    A mask that is provably causal, or hides nothing, is dropped.
    """
    q, k, v = query, key, value
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    is_plain = q.ndim == k.ndim == 4 and k.shape[:3] == v.shape[:3] and q.shape[::3] == k.shape[::3]
    fits = is_plain and (q.shape[1] % k.shape[1] == 0 if enable_gqa else q.shape[1] == k.shape[1])
    mask = None if attn_mask is None else attn_mask[(None,) * max(4 - attn_mask.ndim, 0)]
    emitter = emitter_of(mask)
    if (
        fits
        and mask is not None
        and emitter is not None
        and not is_causal
        and _broadcasts_to_scores(mask, q, k)
    ):
        causality = plain_causality(emitter.graph, emitter.value_of(mask))
        if causality is not None and mask.dtype == torch.bool:
            mask, attn_mask, is_causal = None, None, causality
    if (
        fits
        and 0 <= dropout_p < 1
        and (mask is None or (not is_causal and _broadcasts_to_scores(mask, q, k)))
    ):
        return _AttentionFunction.apply(q, k, v, mask, bool(is_causal), scale, dropout_p)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    return _attention_in_plain_ops(q, k, v, attn_mask, is_causal, scale, dropout_p)


def _attention_in_plain_ops(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    causal: bool,
    scale: float,
    dropout: float = 0.0,
    survivors: Tensor | None = None,
) -> Tensor:
    """Computes attention in ops that can be differentiated twice. `survivors` is a dropout mask to use."""
    dtype = q.dtype
    q, k, v = (x.to(wide_type(x.dtype)) for x in (q, k, v))
    if q.ndim == k.ndim == 4 and k.shape[1] not in (1, q.shape[1]) and q.shape[1] != 1:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q * scale) @ k.mT
    if causal:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(hidden, -math.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = aten._safe_softmax(scores, -1)
    weights = (
        torch.dropout(weights, dropout, True) if survivors is None else weights * survivors / (1 - dropout)
    )
    return (weights @ v).to(dtype)


def _dropout(input: Tensor, p: float, train: bool) -> Any:
    """Records dropout as a random mask and a multiplication."""
    if not train or not 0 < p < 1:
        return NotImplemented
    kept = input.new_empty(input.shape, dtype=torch.bool).bernoulli_(1 - p)
    return input * kept * (1 / (1 - p))


class _SoftmaxLoss(torch.autograd.Function):
    """Records each row's negative log-probability of its target.

    The classes may be sharded, since only a few numbers for each row are reduced over them.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        top = logits.amax(-1, keepdim=True).to(wide_type(logits.dtype))
        total = defined_by(sum_exp, torch.empty_like(top), logits=logits, top=top)
        ctx.save_for_backward(logits, top, total, target)
        return top - logits.gather(-1, target) + total.log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved = dict(zip(("logits", "top", "total", "target"), ctx.saved_tensors))
        if torch.is_grad_enabled():  # For `create_graph=True`.
            logits = saved["logits"]
            chances = logits.to(grad.dtype).softmax(-1) * grad
            return chances.scatter_add(-1, saved["target"], -grad).to(logits.dtype), None
        result = torch.empty_like(saved["logits"])
        return defined_by(softmax_loss_backward, result, grad=grad, **saved, start=0), None


def _class_loss(
    pick: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    target: Tensor,
    weight: Any,
    reduction: int,
    ignore_index: int,
) -> Any:
    """Computes a classification loss, where `pick(x, target)` gives each row's loss with the classes last.

    A mean divides the full batch's sum by the full batch's count of labels. A mean of each rank's mean would
    be wrong when ranks ignore different numbers of labels.
    """
    classes_last = x.movedim(1, -1) if x.ndim > 2 else x
    if target.dtype != torch.int64 or target.shape != classes_last.shape[:-1]:
        return NotImplemented
    counted = target != ignore_index
    target = target.masked_fill(~counted, 0)
    losses = pick(classes_last, target.unsqueeze(-1)).squeeze(-1)
    weights = counted if weight is None else aten.index(weight, [target]) * counted
    losses = (losses if weight is None else losses * weights).masked_fill(~counted, 0)
    if reduction != NO_REDUCTION:
        losses = losses.sum() / weights.sum() if reduction == MEAN else losses.sum()
    return losses if torch.is_autocast_enabled(x.device.type) else losses.to(x.dtype)


def _nll_loss(self: Tensor, target: Tensor, **options: Any) -> Any:
    return _class_loss(lambda x, index: -x.gather(-1, index).to(wide_type(x.dtype)), self, target, **options)


def _cross_entropy(self: Tensor, target: Tensor, label_smoothing: float, **options: Any) -> Any:
    if label_smoothing and options["weight"] is not None:
        return NotImplemented

    def pick(logits: Tensor, index: Tensor) -> Tensor:
        losses = _SoftmaxLoss.apply(logits, index)
        if not label_smoothing:
            return losses
        upcast = logits.to(losses.dtype)
        return losses + label_smoothing * (upcast.gather(-1, index) - upcast.mean(-1, keepdim=True))

    return _class_loss(pick, self, target, **options)


class _CtcLoss(torch.autograd.Function):
    """Records the CTC loss as one op, which also returns the gradient that backward then scales."""

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, args: dict[str, Any]) -> Tensor:
        results = log_probs.new_empty(log_probs.shape[1]), log_probs.new_empty(log_probs.shape)
        ctx.save_for_backward(defined_by(ctc_loss, results, log_probs=log_probs, **args)[1])
        return results[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.saved_tensors[0] * grad.unsqueeze(-1), None


def _ctc_loss(log_probs: Tensor, targets: Tensor, target_lengths: Tensor, reduction: int, **rest: Any) -> Any:
    if log_probs.ndim != 3 or not targets.numel():
        return NotImplemented
    lengths = target_lengths.long()
    if targets.ndim == 1:
        # Give each example its own row. Cutting it at `width` is safe: such a long target has no alignment.
        width = log_probs.shape[0] + 1
        places = (lengths.cumsum(0) - lengths).unsqueeze(-1) + torch.arange(width, device=targets.device)
        targets, lengths = targets[places.clamp(max=targets.shape[0] - 1)], lengths.clamp(max=width)
    args = {"targets": targets.long(), "input_lengths": rest.pop("input_lengths"), "target_lengths": lengths}
    losses = _CtcLoss.apply(log_probs, args | rest)
    if reduction == MEAN:
        return (losses / target_lengths.clamp(min=1)).mean()
    return losses if reduction == NO_REDUCTION else losses.sum()


def _global_pool(self: Tensor, output_size: Any) -> Any:
    """Records pooling to size 1 as a mean. PyTorch would add an `as_strided`, to keep the memory format."""
    is_global = all(size == 1 for size in output_size)
    return self.mean(list(range(-len(output_size), 0)), keepdim=True) if is_global else NotImplemented


def _resize(op: OpOverload, input: Tensor, output_size: Any, scale_factors: Any, **rest: Any) -> Any:
    """Calls an upsampling op with an explicit size. PyTorch's decomposition would fix symbolic sizes."""
    if (output_size is None) == (scale_factors is None):
        return NotImplemented
    scales = scale_factors or [None] * len(output_size)
    size = output_size or [
        n * int(scale) if scale == int(scale) else torch.sym_int(n * scale)
        for n, scale in zip(input.shape[2:], scales)
    ]
    return op(input, size, *rest.values(), *scales)


_RESIZING = [
    getattr(aten, name)
    for name in (
        *(f"{kind}{ndim}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for ndim in (1, 2, 3)),
        *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
        *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    )
]


def _weight_norm(v: Tensor, g: Tensor, dim: int) -> Any:
    if dim < 0 or v.ndim < 2 or v.is_complex():
        return NotImplemented
    upcast = v.to(wide_type(v.dtype))
    norm = upcast.square().sum([d for d in range(v.ndim) if d != dim], keepdim=True).sqrt()
    return (upcast * (g / norm)).to(v.dtype)


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if input1.ndim < 2 or input1.shape[:-1] != input2.shape[:-1]:
        return NotImplemented
    halves = torch.nn.functional.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result = (halves * input1.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _with_upcast_weights(op: OpOverload, input: Tensor, weight: Any, bias: Any, **rest: Any) -> Any:
    """Casts a norm's weights up to its input's dtype.

    Under mixed precision, low-precision weights may meet a high-precision input, which the kernel rejects.
    """
    if weight is None or weight.dtype.itemsize >= input.dtype.itemsize:
        return NotImplemented
    return op(
        input, weight=weight.to(input.dtype), bias=None if bias is None else bias.to(input.dtype), **rest
    )


def _upcast_softmax(op: OpOverload, self: Tensor, dim: int, dtype: torch.dtype | None) -> Any:
    """Records a softmax from fp16 to fp32 as a cast and a softmax, as PyTorch does on a CPU."""
    return (
        op(self.to(dtype), dim) if (self.dtype, dtype) == (torch.float16, torch.float32) else NotImplemented
    )


def _when_traced(op: OpOverload, ours: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs `ours` on traced tensors. On others, or if it declines, runs PyTorch's decomposition."""
    # Other threads may call the op on real tensors while we trace.
    is_traced = any(emitter_of(argument) is not None for argument in args)
    result = ours(**schema(op).bind(args, kwargs)) if is_traced else NotImplemented
    return op.decompose(*args, **kwargs) if result is NotImplemented else result


_OURS: dict[OpOverload, Callable[..., Any]] = {
    aten.linear.default: _linear,
    aten.matmul.default: _matmul,
    aten.scaled_dot_product_attention.default: _attention,
    aten.dropout.default: _dropout,
    aten.cross_entropy_loss.default: _cross_entropy,
    aten.nll_loss_nd.default: _nll_loss,
    aten.ctc_loss.Tensor: _ctc_loss,
    aten.batch_norm.default: norms.plain_batch_norm,
    aten.adaptive_avg_pool2d.default: _global_pool,
    aten.adaptive_avg_pool3d.default: _global_pool,
    **{packet.vec: functools.partial(_resize, packet.default) for packet in _RESIZING},
    aten._weight_norm.default: _weight_norm,
    aten.bilinear.default: _bilinear,
    aten.embedding_bag.default: embedding_bag,
    aten.embedding_bag.padding_idx: embedding_bag,
    aten.rms_norm.default: norms.plain_rms_norm,
    **{
        op: functools.partial(_with_upcast_weights, op)
        for op in (aten.layer_norm.default, aten.group_norm.default)
    },
}
# PyTorch decomposes these differently on CUDA. We record the CPU's ops there too, so one plan suits both.
_ON_CUDA: dict[OpOverload, Callable[..., Any]] = {
    **{op: functools.partial(_upcast_softmax, op) for op in (aten.softmax.int, aten.log_softmax.int)},
    **recurrent.UNROLLED,
}
_FOR_NATIVE_KERNELS: dict[OpOverload, Callable[..., Any]] = {
    aten.batch_norm.default: norms.batch_norm_in_steps,
    aten.rms_norm.default: norms.rms_norm_in_steps,
    **recurrent.WHOLE,
}
# Those that the eager executor uses. The other ops keep PyTorch's own kernels and random numbers there.
FOR_EAGER = {
    op: _OURS[op]
    for op in (
        *(aten.linear.default, aten.matmul.default, aten.scaled_dot_product_attention.default),
        *(aten.cross_entropy_loss.default, aten.nll_loss_nd.default),
        *(aten.batch_norm.default, aten.rms_norm.default, aten.layer_norm.default, aten.group_norm.default),
        *(aten.adaptive_avg_pool2d.default, aten.adaptive_avg_pool3d.default, aten._weight_norm.default),
    )
}


def composites(device: torch.device, native_kernels: bool) -> dict[OpOverload, Callable[..., Any]]:
    """Returns the function that replaces each composite op during a capture.

    With `native_kernels`, norms and recurrent layers are recorded as ops that have fused kernels.
    """
    chosen = dict(_OURS)
    if device.type == "cuda":
        chosen |= _ON_CUDA
    if native_kernels:
        chosen |= _FOR_NATIVE_KERNELS
    return {op: functools.partial(_when_traced, op, ours) for op, ours in chosen.items()}
