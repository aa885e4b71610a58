"""Follows the rows of a tensor through an op, by the op's sharding rule.

A *row* is one index into some dims of a tensor, such as a token of `[batch, length, classes]`. An op is
*row-wise* if its rule lets those dims be sharded. It can then also run on a chunk of the rows at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op, Reshard, Value
from meshwright.ir.row_loop import RowSlice, Window
from meshwright.ir.sizes import Shape, Size, normal, product
from meshwright.rules.registry import rule_for
from meshwright.rules.rule import Dims, OpShard, Rule

aten = torch.ops.aten

_SECTIONING = (
    aten.slice.Tensor,
    aten.slice_backward.default,
    aten.split_with_sizes.default,
    aten.cat.default,
)


class NotRowwise(Exception):
    """Raised where a loss cannot run in chunks, as when an op mixes rows of the logits."""


class Rows(NamedTuple):
    """Where a tensor has its rows, and which of all rows those are."""

    dims: tuple[int, ...]  # Outermost first. None has size 1.
    window: Window = ()


class Lacking(NamedTuple):
    """Stands for the `Rows` of a tensor that lacks some row dims: it is broadcast or reduced over them."""

    lacks_all: bool


def leading_rows(value: Value) -> Rows:
    """Returns the rows of a tensor whose dims all index rows, except the last."""
    return Rows(tuple(dim for dim, size in enumerate(value.shape[:-1]) if size != 1))


def width(value: Value, rows: Rows) -> int:
    """Returns how many elements the full tensor has for each row."""
    count = product(size for dim, size in enumerate(value.shape) if dim not in rows.dims)
    if not isinstance(count, int):
        raise NotRowwise
    return count


def sections_rows(op: Op, rows: Rows) -> bool:
    """Whether the op slices, pads, splits or joins tensors along one of these row dims."""
    return op.target in _SECTIONING and op["dim"] % op.output.ndim in rows.dims


def rows_through(op: Op, known: Value, rows: Rows, mesh: Mesh) -> list[Rows | Lacking]:
    """Returns the rows of each of an op's inputs and then outputs, given those of one.

    Raises `NotRowwise` if the op is not row-wise.
    """
    values = op.inputs + op.outputs
    if op.draws or op.communicates or op.is_async:
        raise NotRowwise
    if isinstance(op.target, Reshard):
        if len(values) > 2 or any(op["x"].layout.dims[d] != op.output.layout.dims[d] for d in rows.dims):
            raise NotRowwise
        return [rows, rows]
    if op.target is aten.reshape.default:
        return [rows._replace(dims=_reshaped(known.shape, rows.dims, value.shape)) for value in values]
    if sections_rows(op, rows):
        return list(_through_sections(op, known, rows, mesh))
    rule = rule_for(op)
    if rule is None or rule.private:
        raise NotRowwise
    factors = _row_factors(op, rule, known, rows)
    return [_located(dims, factors, rows.window) for dims in rule.inputs + rule.outputs]


def with_row_counts(new: Op, op: Op, known: Value, rows: Rows, counts: Sequence[Size], mesh: Mesh) -> Op:
    """Returns `new`, a copy of `op` whose row dims have the sizes `counts`, with arguments to suit."""
    shape = local_shape(new.output, mesh)
    if op.target is aten.reshape.default:
        return new.with_args(shape=shape)
    rule = None if isinstance(op.target, Reshard) else rule_for(op)
    if rule is None or rule.lower is None:
        return new
    # Lower it at both sizes. What differs is what counts rows.
    sizes = {**rule.sizes, **dict(zip(_row_factors(op, rule, known, rows), counts))}
    before = rule.lower(OpShard(rule.sizes, {}, mesh, local_shape(op.output, mesh)))
    after = rule.lower(OpShard(sizes, {}, mesh, shape))
    return new.with_args(**{name: x for name, x in after.args.items() if x != before.args[name]})


def _row_factors(op: Op, rule: Rule, known: Value, rows: Rows) -> list[str]:
    """Returns the rule's factor for each row dim of one of the op's tensors."""
    dims = (rule.inputs + rule.outputs)[(op.inputs + op.outputs).index(known)]
    if any(len(dims[dim]) != 1 for dim in rows.dims):
        raise NotRowwise
    factors = [dims[dim][0] for dim in rows.dims]
    if not (rule.pinned | rule.ranged).isdisjoint(factors):
        raise NotRowwise
    return factors


def _located(dims: Dims, factors: Sequence[str], window: Window) -> Rows | Lacking:
    if any(len(dim) > 1 and not set(dim).isdisjoint(factors) for dim in dims):
        raise NotRowwise
    found = tuple(dims.index((factor,)) for factor in factors if (factor,) in dims)
    return Rows(found, window) if len(found) == len(factors) else Lacking(not found)


def _reshaped(source: Shape, dims: tuple[int, ...], target: Shape) -> tuple[int, ...]:
    """Returns the row dims after a reshape, which may merge or split them but not mix them with others."""
    before, after = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (source, target))
    if [source[dim] for dim in before] == [target[dim] for dim in after]:
        return tuple(after[before.index(dim)] for dim in dims)
    if list(dims) != before[before.index(dims[0]) :][: len(dims)]:
        raise NotRowwise
    ends = [product(target[:dim]) for dim in range(len(target) + 1)]
    first, last = product(source[: dims[0]]), product(source[: dims[-1] + 1])
    if first not in ends or last not in ends:
        raise NotRowwise
    return tuple(dim for dim in after if ends.index(first) <= dim < ends.index(last))


def local_shape(value: Value, mesh: Mesh) -> Shape:
    """Returns the shape of a rank's shard, or the full shape in a program that is not partitioned."""
    return value.shape if value.layout is None else value.layout.local_shape(value.shape, mesh)


def _through_sections(op: Op, known: Value, rows: Rows, mesh: Mesh) -> list[Rows]:
    """Does the work of `rows_through` for an op between a tensor and parts of its rows."""
    is_joining = op.target in (aten.slice_backward.default, aten.cat.default)
    (full,), parts = (op.outputs, op.inputs) if is_joining else (op.inputs, op.outputs)
    dim, shape = op["dim"] % full.ndim, tuple(local_shape(full, mesh)[d] for d in rows.dims)
    slices = []
    start: Size = op.args.get("start") or 0
    if op.slots not in (None, tuple(range(len(parts)))) or len(set(parts)) < len(parts):
        raise NotRowwise
    for part in parts:
        if part.shape[dim] in (0, 1):
            raise NotRowwise
        length = local_shape(part, mesh)[dim]
        slices.append(RowSlice(shape, rows.dims.index(dim), start, length, op.args.get("step", 1)))
        start = normal(start + length)
    if known is full:
        window = rows.window
    elif rows.window[-1:] == (slices[parts.index(known)],):
        window = rows.window[:-1]
    else:
        raise NotRowwise
    found = [Rows(rows.dims, (*window, each)) for each in slices]
    return [*found, Rows(rows.dims, window)] if is_joining else [Rows(rows.dims, window), *found]
