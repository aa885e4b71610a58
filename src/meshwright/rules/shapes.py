"""Sharding rules and strides of the ops that reshape, permute, slice and concatenate tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.ir.program import Op
from meshwright.ir.sizes import Shape, Size, product, quotient
from meshwright.rules.op_info import Treatment
from meshwright.rules.registry import pointwise, rule
from meshwright.rules.rule import FIRST, LooseDims, OpShard, Rule, RuleKind, factors, numbered, together
from meshwright.rules.strides import Extent, ResultStrides, Strided, strides_after, view_or_copy

aten = torch.ops.aten


def _if_contiguous(x: Tensor) -> Tensor | None:
    return x if x.is_contiguous() else None


def _contiguous_strides(op: Op, inputs: Sequence[Strided], outputs: Sequence[Extent]) -> ResultStrides:
    return view_or_copy(strides_after(_if_contiguous, inputs[0]), outputs)


@rule(aten.contiguous.default, strides=_contiguous_strides)
def _contiguous(op: Op) -> Rule:
    return pointwise(op, linear=FIRST, kind=RuleKind.VIEW)


def _permute_strides(op: Op, inputs: Sequence[Strided], outputs: Sequence[Extent]) -> ResultStrides:
    return view_or_copy(strides_after(Tensor.permute, inputs[0], op["dims"]), outputs)


@rule(aten.permute.default, strides=_permute_strides)
def _permute(op: Op) -> Rule:
    dims = numbered(op.output.ndim)
    return factors(op, [dims], [[dims[dim] for dim in op["dims"]]], linear=FIRST, kind=RuleKind.VIEW)


def _expand_strides(op: Op, inputs: Sequence[Strided], outputs: Sequence[Extent]) -> ResultStrides:
    return view_or_copy(strides_after(Tensor.expand, inputs[0], outputs[0]), outputs)


@rule(aten.expand.default, strides=_expand_strides)
def _expand(op: Op) -> Rule:
    return pointwise(op, linear=FIRST, kind=RuleKind.VIEW, lower=lambda shard: op.with_args(size=shard.shape))


def _view_if_possible(x: Tensor, shape: Extent) -> Tensor | None:
    try:
        return x.view(shape)
    except RuntimeError:
        return None


def _reshape_strides(op: Op, inputs: Sequence[Strided], outputs: Sequence[Extent]) -> ResultStrides:
    return view_or_copy(strides_after(_view_if_possible, inputs[0], outputs[0]), outputs)


@rule(aten.reshape.default, strides=_reshape_strides)
def _reshape(op: Op) -> Rule:
    (source, target), sizes, pinned = _common_factors((op["self"].shape, op.output.shape))
    facts: dict[str, Any] = {"sizes": sizes, "pinned": pinned, "linear": FIRST, "kind": RuleKind.VIEW}
    return factors(op, [source], [target], lower=lambda shard: op.with_args(shape=shard.shape), **facts)


def _common_factors(shapes: Sequence[Shape]) -> tuple[list[list[list[str]]], dict[str, Size], list[str]]:
    """Splits a reshape's two shapes into shared factors. `[b, 12]` to `[b, 3, 4]` gives `b (h d) -> b h d`.

    Returns the factors of each dim of both shapes, the factors' sizes, and the pinned factors. It walks both
    shapes from the left, and pins the parts that do not line up.
    """
    dims: list[list[list[str]]] = [[[] for _ in shape] for shape in shapes]
    sizes: dict[str, Size] = {}
    pinned: list[str] = []
    # For each shape, the dims that are left, with the part of their size that has no factor yet.
    todo = [[[dim, size] for dim, size in enumerate(shape) if size != 1] for shape in shapes]
    if 0 in shapes[0]:
        return dims, sizes, pinned

    def take(size: Size, sides: Sequence[int]) -> str:
        """Takes a new factor of this size off the first remaining dim of each of these shapes."""
        name = f"f{len(sizes)}"
        sizes[name] = size
        for side in sides:
            head = todo[side][0]
            dims[side][head[0]].append(name)
            head[1] = quotient(head[1], size)
            if head[1] == 1:
                todo[side].pop(0)
        return name

    while todo[0] and todo[1]:
        common = _common_divisor(todo[0][0][1], todo[1][0][1])
        if common != 1:
            take(common, (0, 1))
            continue
        # Skip to where the shapes next agree.
        ends = [[product(size for _, size in side[: i + 1]) for i in range(len(side))] for side in todo]
        meeting = next((end for end in ends[0] if end in ends[1]), None)
        for side in (0, 1):
            count = len(todo[side]) if meeting is None else ends[side].index(meeting) + 1
            pinned += [take(todo[side][0][1], (side,)) for _ in range(count)]
    pinned += [take(todo[side][0][1], (side,)) for side in (0, 1) for _ in range(len(todo[side]))]
    return dims, sizes, pinned


def _common_divisor(first: Size, second: Size) -> Size:
    if quotient(first, second) is not None:
        return second
    if quotient(second, first) is not None:
        return first
    return math.gcd(first, second) if isinstance(first, int) and isinstance(second, int) else 1


def _sections(dim: int, ndim: int, lengths: Sequence[Size], edges: Sequence[Size] = ()) -> Any:
    """Describes tensors whose `dim` has these `lengths` as `(count unit)`, where only `unit` may be sharded.

    `unit` is a length that divides all the `lengths` and `edges`. That is how a split of fused QKV,
    `(3 h) -> h, h, h`, stays sharded by head. Returns each tensor's factors, the size of `unit`, and the
    options to pass to `factors`.
    """
    everything = [*lengths, *edges]
    if all(isinstance(size, int) for size in everything):
        unit = math.gcd(*everything) if all(lengths) else 1
    else:
        unit = next((n for n in lengths if all(quotient(size, n) is not None for size in everything)), 1)
    operands = [numbered(ndim) for _ in lengths]
    for position, dims in enumerate(operands):
        dims[dim] = (f"count{position}", "unit")  # type: ignore[call-overload]
    pinned = [f"count{position}" for position in range(len(lengths))]
    return operands, unit, {"sizes": {"unit": unit}, "pinned": pinned}


def _scaled(size: Size, unit: Size, shard: OpShard) -> Size:
    """Converts a length or an offset along the sectioned dim to its value on this rank's shard."""
    return product((quotient(size, unit), shard.size("unit"))) if shard.is_cut("unit") else size


@rule(aten.slice.Tensor, aten.slice_backward.default, aten.slice_scatter.default)
def _slice(op: Op) -> Rule:
    values, dim, start = op.inputs + op.outputs, op["dim"], op["start"]
    is_plain = op["step"] == 1 and isinstance(start, int) and start >= 0
    lengths = [value.shape[dim] for value in values]
    operands, unit, options = _sections(dim, op.output.ndim, lengths, [start if is_plain else 1])
    length = op.output.shape[dim] if op.target is aten.slice.Tensor else op.inputs[-1].shape[dim]

    def lower(shard: OpShard) -> Op:
        local = op.with_args(input_sizes=shard.shape) if "input_sizes" in op.args else op
        if not shard.is_cut("unit"):
            return local
        return local.with_args(start=_scaled(start, unit, shard), end=_scaled(start + length, unit, shard))

    kind = RuleKind.VIEW if op.target is aten.slice.Tensor else RuleKind.POINTWISE
    return factors(op, operands[:-1], operands[-1:], linear=together(op), kind=kind, lower=lower, **options)


@rule(aten.split_with_sizes.default)
def _split(op: Op) -> Rule:
    dim = op["dim"]
    operands, unit, options = _sections(dim, op.output.ndim, [v.shape[dim] for v in op.inputs + op.outputs])

    def lower(shard: OpShard) -> Op:
        return op.with_args(split_sizes=tuple(_scaled(size, unit, shard) for size in op["split_sizes"]))

    return factors(op, operands[:1], operands[1:], linear=FIRST, kind=RuleKind.VIEW, lower=lower, **options)


@rule(aten.cat.default, treatment=Treatment.ELEMENTWISE)
def _cat(op: Op) -> Rule:
    dim = op["dim"]
    operands, _, options = _sections(dim, op.output.ndim, [v.shape[dim] for v in op.inputs + op.outputs])
    return factors(op, operands[:-1], operands[-1:], linear=together(op), kind=RuleKind.POINTWISE, **options)


def _with_and_without(ndim: int, dim: int) -> tuple[list[str | None], list[str | None]]:
    """Returns the factors of a tensor whose `dim` is not sharded, and the same without `dim`."""
    dims = numbered(ndim, without=[dim])
    return dims, [factor for factor in dims if factor]


@rule(aten.stack.default)
def _stack(op: Op) -> Rule:
    full, part = _with_and_without(op.output.ndim, op["dim"])
    return factors(op, [part] * len(op.inputs), [full], linear=together(op), kind=RuleKind.POINTWISE)


def _select_strides(op: Op, inputs: Sequence[Strided], outputs: Sequence[Extent]) -> ResultStrides:
    return view_or_copy(strides_after(Tensor.select, inputs[0], op["dim"], 0), outputs)


@rule(aten.select.int, aten.unbind.int, strides=_select_strides)
def _select(op: Op) -> Rule:
    full, part = _with_and_without(op["self"].ndim, op["dim"])
    return factors(op, [full], [part] * len(op.outputs), linear=FIRST, kind=RuleKind.VIEW)


@rule(aten.select_scatter.default)
def _select_scatter(op: Op) -> Rule:
    full, part = _with_and_without(op.output.ndim, op["dim"])
    return factors(op, [full, part], [full], linear=together(op))


@rule(aten.select_backward.default)
def _select_backward(op: Op) -> Rule:
    full, part = _with_and_without(op.output.ndim, op["dim"])
    return _view_or_gradient(op, full, part)


@rule(aten.constant_pad_nd.default, treatment=Treatment.ELEMENTWISE)
def _pad(op: Op) -> Rule:
    padded = [-1 - position // 2 for position, amount in enumerate(op["pad"]) if amount != 0]
    dims = numbered(op.output.ndim, without=padded)
    return factors(op, [dims], [dims], linear=FIRST if op["value"] == 0 else ())


@rule(aten.repeat.default)
def _repeat(op: Op) -> Rule:
    ndim = op.output.ndim
    copies, inner = ([f"{name}{dim}" for dim in range(ndim)] for name in ("copies", "inner"))
    shape = (1,) * (ndim - op["self"].ndim) + op["self"].shape
    counts = [quotient(full, part) if part != 0 else 1 for full, part in zip(op.output.shape, shape)]
    sizes = dict(zip(inner + copies, [*shape, *counts]))

    def lower(shard: OpShard) -> Op:
        return op.with_args(repeats=tuple(map(shard.size, copies)))

    return factors(op, [inner], [list(zip(copies, inner))], sizes=sizes, linear=FIRST, lower=lower)


@rule(aten.flip.default, aten.roll.default)
def _reorder(op: Op) -> Rule:
    dims = numbered(op.output.ndim, without=op["dims"] or range(op.output.ndim))
    return factors(op, [dims], [dims], linear=FIRST)


@rule(aten.tril.default, aten.triu.default)
def _triangle(op: Op) -> Rule:
    dims = numbered(op.output.ndim, without=[-2, -1])
    return factors(op, [dims], [dims], linear=FIRST)


@rule(aten.diagonal.default, aten.diagonal_backward.default)
def _diagonal(op: Op) -> Rule:
    ndim = max(op.inputs[0].ndim, op.output.ndim)
    full = numbered(ndim, without=[op["dim1"], op["dim2"]])
    return _view_or_gradient(op, full, [*filter(None, full), None])


@rule(aten.diagonal_scatter.default)
def _diagonal_scatter(op: Op) -> Rule:
    full = numbered(op.output.ndim, without=[op["dim1"], op["dim2"]])
    return factors(op, [full, [*filter(None, full), None]], [full], linear=together(op))


@rule(aten.unfold.default, aten.unfold_backward.default)
def _windows(op: Op) -> Rule:
    is_view = op.target is aten.unfold.default
    full = numbered((op["self"] if is_view else op.output).ndim, [op["dimension" if is_view else "dim"]])
    return _view_or_gradient(op, full, [*full, None])


def _view_or_gradient(op: Op, full: LooseDims, view: LooseDims) -> Rule:
    """Returns the rule of a view from `full` to `view`, or of its backward op, which goes the other way."""
    if "input_sizes" not in op.args:
        return factors(op, [full], [view], linear=FIRST, kind=RuleKind.VIEW)
    return factors(
        op, [view], [full], linear=FIRST, lower=lambda shard: op.with_args(input_sizes=shard.shape)
    )
