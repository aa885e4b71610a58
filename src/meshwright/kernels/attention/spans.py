"""Works out which keys each query sees, on the host and without building the mask.

Most masks are an `and` of comparisons between a property of the query and a property of the key, such as
positions, document numbers or padding. Each query then sees one contiguous *span* of keys, which a binary
search finds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.distributed.host_copies import to_device, to_host
from meshwright.ir.primitives import cast
from meshwright.kernels.attention.masks import KEY, QUERY, MaskRecipe

_STRIP_ELEMENTS = 1 << 26  # If the mask must be built after all, the most elements at a time for a sequence.
_MAX_MAGNITUDE = 1 << 31  # The largest magnitude that may be compared, so that no sort key overflows.

_NEGATED = {"le": "gt", "gt": "le", "lt": "ge", "ge": "lt", "eq": "ne", "ne": "eq"}
_MIRRORED = {"le": "ge", "ge": "le", "lt": "gt", "gt": "lt", "eq": "eq", "ne": "ne"}
_AND, _OR = ("bitwise_and", "logical_and", "mul"), ("bitwise_or", "logical_or")
_NOT = ("bitwise_not", "logical_not")


class KeySpans(NamedTuple):
    """For each query, the range `first <= key < end` outside which it sees no key.

    Where `is_exact` is true, it sees every key inside. Each field is `[batch or 1, heads or 1, queries]`. A
    query that sees nothing has the span from 0 to 0.
    """

    first: Tensor
    end: Tensor
    is_exact: Tensor


def spans_of_mask(mask: Tensor, queries: int, keys: int) -> KeySpans:
    """Returns a mask's spans on the host. They are computed on the mask's device, so the host waits."""
    return KeySpans(*(x.expand(-1, -1, queries) for x in to_host(_spans_of_tensor(mask, keys))))


def spans_of_recipe(
    parts: Sequence[Tensor], recipe: MaskRecipe, queries: range, keys: int, device: torch.device
) -> KeySpans:
    """Returns the spans of the mask that `recipe` computes from `parts`, which are on the host.

    If the formula cannot be analysed, the mask is built on `device`, a strip of queries at a time.
    """
    operands = recipe.operands(parts, slice(queries.start, queries.stop), slice(None))
    try:
        (mask,) = recipe.formula.interpret(operands, _apply)
        return _spans_of_conjunction(_as_conjunction(mask), len(queries), keys)
    except _NotUnderstood:
        parts = [to_device(x, device) for x in parts]
        height = max(_STRIP_ELEMENTS // keys, 1)
        strips = []
        for strip in (queries[start : start + height] for start in range(0, len(queries), height)):
            strip_spans = _spans_of_tensor(
                recipe.tile(parts, slice(strip.start, strip.stop), slice(None)), keys
            )
            strips.append([x.expand(-1, -1, len(strip)) for x in strip_spans])
        return KeySpans(*to_host([torch.cat(pieces, 2) for pieces in zip(*strips)]))


def _spans_of_tensor(mask: Tensor, keys: int) -> KeySpans:
    mask = mask.expand(-1, -1, -1, keys).view(torch.uint8)
    count, first = mask.sum(3, dtype=torch.int32), mask.argmax(3)
    end = (keys - mask.flip(3).argmax(3)).masked_fill_(count == 0, 0)
    return KeySpans(first, end, count == end - first)


class _NotUnderstood(Exception):
    """The formula is not made of comparisons that this module can analyse."""


class _QueryPlusKey(NamedTuple):
    """The integer matrix `of_query + of_key`, held as its two terms."""

    of_query: Tensor
    of_key: Tensor


class _Comparison(NamedTuple):
    """The boolean matrix `of_key <relation> of_query`, held as its two sides."""

    of_key: Tensor
    relation: str
    of_query: Tensor


@dataclass(frozen=True)
class _Conjunction:
    """A boolean matrix that is the `and` of all these terms. Each union is the `or` of its two sides."""

    flags: tuple[Tensor, ...] = ()  # Booleans, each of the query alone or of the key alone.
    comparisons: tuple[_Comparison, ...] = ()
    unions: tuple[tuple["_Conjunction", "_Conjunction"], ...] = ()


def _varies(operand: Any, dim: int) -> bool:
    if isinstance(operand, Tensor):
        return operand.ndim == 4 and operand.shape[dim] > 1
    return isinstance(operand, _QueryPlusKey | _Conjunction)


def _apply(target: Any, *args: Any, **kwargs: Any) -> Any:
    """Evaluates one step of a formula.

    A result that varies along both queries and keys is not computed, but returned as a `_QueryPlusKey` or a
    `_Conjunction`.
    """
    operands = [*args, *kwargs.values()]
    if not all(any(_varies(operand, dim) for operand in operands) for dim in (QUERY, KEY)):
        return target(*args, **kwargs)
    if target is cast and kwargs["dtype"] == torch.bool:
        return _as_conjunction(kwargs["x"])
    name = target.overloadpacket.__name__ if hasattr(target, "overloadpacket") else None
    if name in _NEGATED:
        difference = _added(args[0], args[1], -1)
        return _Conjunction(comparisons=(_Comparison(difference.of_key, name, -difference.of_query),))
    if name in ("add", "sub") and kwargs.get("alpha", 1) == 1 and len(args) == 2:
        if not all(
            isinstance(x, _QueryPlusKey | int) or getattr(x, "dtype", None) == torch.int64 for x in args
        ):
            raise _NotUnderstood  # A smaller integer type may overflow.
        return _added(args[0], args[1], 1 if name == "add" else -1)
    if name in _AND:
        return _both(*map(_as_conjunction, args))
    if name in _OR:
        return _Conjunction(unions=((_as_conjunction(args[0]), _as_conjunction(args[1])),))
    if name in _NOT:
        return _negated(_as_conjunction(args[0]))
    if name == "where" and isinstance(args[1], Tensor) and args[1].dtype == torch.bool and not args[1].any():
        return _both(_negated(_as_conjunction(args[0])), _as_conjunction(args[2]))
    raise _NotUnderstood


def _as_sum(operand: Any) -> _QueryPlusKey:
    if isinstance(operand, _QueryPlusKey):
        return operand
    if isinstance(operand, int):
        operand = torch.tensor(operand, device="cpu")
    if not isinstance(operand, Tensor) or operand.is_floating_point() or operand.is_complex():
        raise _NotUnderstood
    numbers = operand.long()[(None,) * (4 - operand.ndim)]
    if numbers.min() < -_MAX_MAGNITUDE or numbers.max() > _MAX_MAGNITUDE:
        raise _NotUnderstood
    zero = numbers.new_zeros(1, 1, 1, 1)
    return _QueryPlusKey(zero, numbers) if _varies(numbers, KEY) else _QueryPlusKey(numbers, zero)


def _added(left: Any, right: Any, sign: int) -> _QueryPlusKey:
    """Returns `left + sign * right`."""
    return _QueryPlusKey(*(a + sign * b for a, b in zip(_as_sum(left), _as_sum(right))))


def _as_conjunction(operand: Any) -> _Conjunction:
    if isinstance(operand, _Conjunction):
        return operand
    if not isinstance(operand, Tensor) or operand.dtype != torch.bool:
        raise _NotUnderstood
    return _Conjunction(flags=() if operand.all() else (operand[(None,) * (4 - operand.ndim)],))


def _both(left: _Conjunction, right: _Conjunction) -> _Conjunction:
    return _Conjunction(
        left.flags + right.flags, left.comparisons + right.comparisons, left.unions + right.unions
    )


def _negated(mask: _Conjunction) -> _Conjunction:
    """Returns `~mask`, which is supported only for a single comparison."""
    if mask.flags or mask.unions or len(mask.comparisons) != 1:
        raise _NotUnderstood
    (only,) = mask.comparisons
    return replace(mask, comparisons=(only._replace(relation=_NEGATED[only.relation]),))


def _spans_of_conjunction(mask: _Conjunction, queries: int, keys: int) -> KeySpans:
    """Returns the intersection of the spans of all the terms.

    Equalities are applied before inequalities, since positions ascend only within a document.
    """
    first = torch.zeros(1, 1, queries, dtype=torch.int64, device="cpu")
    spans = KeySpans(first, first + keys, torch.ones_like(first, dtype=torch.bool))
    for left, right in mask.unions:
        spans = _intersection(
            spans, _union(*(_spans_of_conjunction(side, queries, keys) for side in (left, right)))
        )
    for of_key, relation, of_query in sorted(mask.comparisons, key=lambda each: each.relation != "eq"):
        of_key, of_query = _broadcast_for_search(of_key.squeeze(QUERY), of_query.squeeze(KEY), spans, keys)
        if relation == "eq":
            spans = _intersection(spans, _equal_keys(of_key, of_query))
        else:
            spans = _intersection(spans, _ordered_keys(of_key, relation, of_query, spans))
    shown = first.new_ones(1, 1, keys, dtype=torch.bool)
    for flag in mask.flags:
        if _varies(flag, KEY):
            shown = shown & flag.squeeze(QUERY)
        else:
            spans = _intersection(spans, spans._replace(end=spans.end * flag.squeeze(KEY)))
    return spans if shown.all() else _trimmed_to(shown, spans)


def _broadcast_for_search(
    of_key: Tensor, of_query: Tensor, spans: KeySpans, keys: int
) -> tuple[Tensor, Tensor]:
    """Returns both tensors contiguous, and with equal batch and head dims, as `searchsorted` needs them."""
    shape = torch.broadcast_shapes(of_key.shape[:2], of_query.shape[:2], spans.first.shape[:2])
    queries = spans.first.shape[2]
    return of_key.expand(*shape, keys).contiguous(), of_query.expand(*shape, queries).contiguous()


def _intersection(left: KeySpans, right: KeySpans) -> KeySpans:
    first, end = torch.maximum(left.first, right.first), torch.minimum(left.end, right.end)
    has_keys = first < end
    return KeySpans(first * has_keys, end * has_keys, (left.is_exact & right.is_exact) | ~has_keys)


def _union(left: KeySpans, right: KeySpans) -> KeySpans:
    is_one_empty = (left.end == 0) | (right.end == 0)
    first = torch.where(is_one_empty, left.first + right.first, torch.minimum(left.first, right.first))
    are_touching = torch.maximum(left.first, right.first) <= torch.minimum(left.end, right.end)
    return KeySpans(
        first,
        torch.maximum(left.end, right.end),
        left.is_exact & right.is_exact & (are_touching | is_one_empty),
    )


def _equal_keys(of_key: Tensor, of_query: Tensor) -> KeySpans:
    """Returns the span of the keys for which `of_key == of_query`."""
    ordered, places = of_key.sort(stable=True)
    low, high = (torch.searchsorted(ordered, of_query, side=side) for side in ("left", "right"))
    first = places.gather(2, low.clamp(max=places.shape[2] - 1))
    end = (places.gather(2, (high - 1).clamp(min=0)) + 1) * (high > low)
    return KeySpans(first, end, end - first == high - low)


def _ordered_keys(of_key: Tensor, relation: str, of_query: Tensor, spans: KeySpans) -> KeySpans:
    """Narrows `spans` to the keys for which `of_key <relation> of_query`.

    That takes a binary search, so `of_key` must be sorted within a query's span. Where it is not, the span is
    kept and marked as inexact.
    """
    if relation == "ne":
        raise _NotUnderstood
    if of_key.diff().sign().sum() < 0:
        of_key, relation, of_query = -of_key, _MIRRORED[relation], -of_query
    # Offset each ascending run to lie above the previous one, so that one search serves them all.
    runs = (of_key.diff(prepend=of_key[..., :1]) < 0).cumsum(2)
    least, height = of_key.min(), of_key.max() - of_key.min() + 1
    first_run, last_run = (
        runs.gather(2, place.expand_as(of_query)) for place in (spans.first, (spans.end - 1).clamp(min=0))
    )
    highest = of_query - least - int(relation in ("lt", "ge"))  # Of the numbers before the cut.
    probe = first_run * height + highest.clamp(min=-1).clamp(max=height - 1)
    cut = torch.searchsorted(runs * height + (of_key - least), probe, side="right")
    is_ascending = first_run == last_run
    if relation in ("le", "lt"):
        return KeySpans(spans.first, torch.where(is_ascending, cut, spans.end), is_ascending)
    return KeySpans(torch.where(is_ascending, cut, spans.first), spans.end, is_ascending)


def _trimmed_to(shown: Tensor, spans: KeySpans) -> KeySpans:
    """Narrows each span to its first and last key for which `shown` is true."""
    shown, _ = _broadcast_for_search(shown, spans.first, spans, shown.shape[2])
    counts = torch.nn.functional.pad(shown.cumsum(2), (1, 0))  # Of the shown keys before each place.
    low, high = (counts.gather(2, place.expand(*shown.shape[:2], -1)) for place in spans[:2])
    first, end = torch.searchsorted(counts, low + 1) - 1, torch.searchsorted(counts, high)
    return _intersection(spans, KeySpans(first, end, end - first == high - low))
