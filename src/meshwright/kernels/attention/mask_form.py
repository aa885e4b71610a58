"""Classifies a boolean mask at run time, so that attention can use a faster kernel that needs no mask.

A mask's *form* says whether it hides nothing, is causal, or describes packed documents or a sliding window.
`mask_form` finds it once for all the layers. `BY_FORM` maps each attention kernel to a variant that takes the
two results of `mask_form` as extra operands. A *row* is one sequence of the batch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.distributed.host_copies import to_device
from meshwright.kernels.attention import packed
from meshwright.kernels.attention.dropout import drawing_attention, drawing_attention_backward
from meshwright.kernels.attention.masks import MaskRecipe
from meshwright.kernels.attention.packed import Packing
from meshwright.kernels.attention.sdpa import attention, attention_backward
from meshwright.kernels.attention.spans import KeySpans, spans_of_mask, spans_of_recipe

# Flash attention's backward pads each document to 128 tokens, so a mask is better for many tiny ones.
_FEW_DOCUMENTS, _SHORTEST_MEAN_LENGTH = 64, 32


class MaskForm(NamedTuple):
    """What a mask hides. It passes between ops as a tensor of integers on the host."""

    is_causal: bool = False  # Whether no query sees a later key.
    is_masked: bool = True  # Whether the mask hides more than that.
    documents: int = 0  # If not zero, the mask is equivalent to a `Packing` of this many documents.
    longest: int = 0  # These two are as in `Packing`.
    window: int = 0

    @classmethod
    def of(cls, form: Tensor) -> "MaskForm":
        """Reads the form back from the first result of `mask_form`."""
        is_causal, is_masked, *counts = form.tolist()
        return cls(bool(is_causal), bool(is_masked), *counts)

    def packing(self, edges: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Packing | None:
        """Returns the equivalent `Packing`, or None if there is none or no kernel supports it here."""
        packing = Packing(edges.flatten()[: self.documents + 1], self.longest, self.is_causal, self.window)
        return packing if self.documents and q.numel() and packed.takes(q, k, v, packing) else None


def mask_form(
    rows: int,
    queries: int,
    keys: int,
    device: torch.device,
    mask: Tensor | None = None,
    parts: Sequence[Tensor] = (),
    recipe: MaskRecipe | None = None,
    first_query: int = 0,
) -> tuple[Tensor, Tensor]:
    """Classifies a mask, which is given either as `mask` or as a `recipe` over `parts`.

    Returns a `MaskForm` as a host tensor, and a device tensor `[rows, keys + 1]` whose first elements are the
    `Packing.edges`, if any. The `parts` are on the host, so with a recipe the host need not wait for the
    device. With a `mask` it must.
    """
    spans = None
    if rows and queries and keys and all(x.numel() for x in (parts if mask is None else [mask])):
        if recipe is not None:
            spans = spans_of_recipe(parts, recipe, range(first_query, first_query + queries), keys, device)
        else:
            assert mask is not None
            spans = spans_of_mask(mask, queries, keys)
    return form_tensors(spans, rows, keys, device)


def form_tensors(spans: KeySpans | None, rows: int, keys: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the two results of `mask_form`, given the mask's `spans`. Those are None for an empty shard."""
    form, edges = (MaskForm(), torch.empty(0, device="cpu")) if spans is None else _form_of(spans, rows, keys)
    padded_edges = torch.empty(rows * (keys + 1), dtype=torch.int32, device=device)
    if form.documents:
        padded_edges[: len(edges)] = to_device(edges, device)
    return torch.tensor(form, dtype=torch.int64, device="cpu"), padded_edges.view(rows, keys + 1)


def _form_of(spans: KeySpans, rows: int, keys: int) -> tuple[MaskForm, Tensor]:
    """Returns the mask's form, and the edges of its documents, which are empty unless it is a packing."""
    first, end, is_exact = torch.broadcast_tensors(*spans)
    positions, no_edges = torch.arange(first.shape[2], device="cpu"), first.new_empty(0)
    has_no_gaps = bool(is_exact.all())
    if has_no_gaps and not first.any() and (end == keys).all():
        return MaskForm(is_masked=False), no_edges
    is_causal = len(positions) == keys and bool((end <= positions + 1).all())
    if (
        not has_no_gaps
        or len(positions) != keys
        or first.shape[1] > 1
        or (is_causal and (end != positions + 1).any())
    ):
        return MaskForm(is_causal), no_edges
    if is_causal and not first.any():
        return MaskForm(is_causal, is_masked=False), no_edges

    # Each document's first query sees no earlier key. What follows checks that nothing else is hidden.
    first, end = (x[:, 0].expand(rows, -1) for x in (first, end))
    is_start = first == positions
    if not is_start[:, 0].all():
        return MaskForm(is_causal), no_edges
    edges = torch.cat([is_start.flatten().nonzero().flatten(), first.new_full((1,), rows * keys)])
    document = is_start.flatten().cumsum(0).view(rows, keys) - 1
    row_starts = torch.arange(rows, device="cpu").unsqueeze(1) * keys
    own_start, own_end = edges[document] - row_starts, edges[document + 1] - row_starts
    count, longest, window = len(edges) - 1, int(edges.diff().max()), int((positions - first).max()) + 1
    if is_causal:
        is_packed = torch.equal(first, torch.maximum(own_start, positions + 1 - window))
    else:
        is_packed = torch.equal(first, own_start) and torch.equal(end, own_end)
    if not is_packed or count > max(_FEW_DOCUMENTS, rows, rows * keys // _SHORTEST_MEAN_LENGTH):
        return MaskForm(is_causal), no_edges
    return MaskForm(is_causal, True, count, longest, window if window < longest else 0), edges.int()


def _by_form(kernel: Callable[..., Any], if_packed: Callable[..., Any] | None) -> Callable[..., Any]:
    """Returns a variant of `kernel` that drops a needless mask, and calls `if_packed` for a packing."""

    def call(form: Tensor, edges: Tensor, **operands: Any) -> Any:
        known = MaskForm.of(form)
        if if_packed and (packing := known.packing(edges, *(operands[name] for name in "qkv"))):
            tensors = {name: operands[name] for name in ("grad", *"qkv", "out", "lse") if name in operands}
            return if_packed(**tensors, packing=packing, scale=operands["scale"])
        if not known.is_masked:
            operands["mask"] = None
            operands.pop("recipe", None)
        return kernel(**operands | {"causal": known.is_causal})

    call.__name__ = kernel.__name__.replace("attention", "attention_by_form")
    return call


BY_FORM: dict[Any, Any] = {
    attention: _by_form(attention, packed.forward),
    attention_backward: _by_form(attention_backward, packed.backward),
    drawing_attention: _by_form(drawing_attention, None),
    drawing_attention_backward: _by_form(drawing_attention_backward, None),
}
