"""One spelling for each thing that ATen can spell in several ways, so that there are fewer rules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshwright.decompositions.graph import Graph
from meshwright.ir.program import Symbolic, Value
from meshwright.ir.sizes import normal
from meshwright.kernels.indexing import Along, index, index_put, index_sum

aten = torch.ops.aten

Args = dict[str, Any]
# Takes the op's arguments and results. Returns the value or values, or None to keep the op as it is.
Speller = Callable[[Graph, Args, Any], Value | Sequence[Value] | None]

CANONICALIZERS: dict[Any, Speller] = {}


def _spells(*targets: Any) -> Callable[[Speller], Speller]:
    def register(speller: Speller) -> Speller:
        CANONICALIZERS.update(dict.fromkeys(targets, speller))
        return speller

    return register


@_spells(aten.detach.default, aten.alias.default, aten.lift_fresh.default, aten.lift_fresh_copy.default)
def _identity(graph: Graph, args: Args, out: Value) -> Value:
    return args["self"]


@_spells(aten.set.source_Tensor)
def _set(graph: Graph, args: Args, out: Value) -> Value:
    return args["source"]


@_spells(aten.clone.default)
def _clone(graph: Graph, args: Args, out: Value) -> Value | None:
    # No value is ever written to, so a copy matters only for its memory format.
    if args["memory_format"] == torch.contiguous_format:
        return graph.emit(aten.contiguous.default, out, self=args["self"])
    return args["self"] if args["memory_format"] in (None, torch.preserve_format) else None


@_spells(aten._to_copy.default)
def _cast(graph: Graph, args: Args, out: Value) -> Value:
    return graph.cast(args["self"], out.dtype)


@_spells(aten.copy.default)
def _copy(graph: Graph, args: Args, out: Value) -> Value:
    source = args["src"]
    return (
        graph.expand(graph.cast(source, out.dtype), out.shape)
        if isinstance(source, Value)
        else graph.full(out, source)
    )


@_spells(aten.fill.Tensor)
def _fill(graph: Graph, args: Args, out: Value) -> Value:
    return graph.expand(graph.cast(args["value"], out.dtype), out.shape)


@_spells(
    aten.view.default,
    aten._unsafe_view.default,
    aten._reshape_alias.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
def _reshape(graph: Graph, args: Args, out: Value) -> Value:
    return graph.reshape(args["self"], out.shape)


@_spells(aten.expand.default)
def _expand(graph: Graph, args: Args, out: Value) -> Value:
    return graph.expand(args["self"], out.shape)


@_spells(aten.permute.default, aten.transpose.int, aten.t.default)
def _permute(graph: Graph, args: Args, out: Value) -> Value:
    dims = [dim % out.ndim for dim in args.get("dims", range(out.ndim))]
    if "dims" not in args and out.ndim:
        first, second = args.get("dim0", 0), args.get("dim1", -1)
        dims[first], dims[second] = dims[second], dims[first]
    if dims == sorted(dims):
        return args["self"]
    return graph.emit(aten.permute.default, out, self=args["self"], dims=tuple(dims))


@_spells(aten.slice.Tensor, aten.slice_backward.default, aten.slice_scatter.default)
def _slice(graph: Graph, args: Args, out: Value) -> Value | None:
    part = args.get("src") or args.get("grad_output") or out
    whole, dim, start = args["self"] if part is out else out, args["dim"] % out.ndim, args["start"] or 0
    if part.shape == whole.shape:
        return whole if part is out else graph.cast(part, out.dtype)
    if isinstance(start, int) and start < 0 and isinstance(whole.shape[dim], int):
        start = max(start + whole.shape[dim], 0)
    args.update(dim=dim, start=start)
    return None


@_spells(aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor)
def _split(graph: Graph, args: Args, outs: list[Value]) -> Sequence[Value]:
    dim = args["dim"] % outs[0].ndim
    named = {"self": args["self"], "split_sizes": tuple(out.shape[dim] for out in outs), "dim": dim}
    return graph.add(aten.split_with_sizes.default, named, outs, tuple(range(len(outs)))).outputs


@_spells(aten.cat.default)
def _cat(graph: Graph, args: Args, out: Value) -> Value:
    dim = args["dim"] % out.ndim
    parts = tuple(
        graph.cast(x, out.dtype) for x in args["tensors"] if x.ndim == out.ndim and x.shape[dim] != 0
    )
    if len(parts) > 1:
        return graph.emit(aten.cat.default, out, tensors=parts, dim=dim)
    return parts[0] if parts else graph.full(out, 0)


def _filled_with(fill: Any) -> Speller:
    return lambda graph, args, out: graph.full(out, args[fill] if isinstance(fill, str) else fill)


for _fill_value, _names in {
    0: "zeros zeros_like new_zeros zero empty_like new_empty new_empty_strided empty_strided empty_permuted",
    1: "ones ones_like new_ones",
    "fill_value": "full full_like new_full",
    "s": "scalar_tensor",
}.items():
    CANONICALIZERS.update({getattr(aten, name).default: _filled_with(_fill_value) for name in _names.split()})
CANONICALIZERS.update({aten.empty.memory_format: _filled_with(0), aten.fill.Scalar: _filled_with("value")})


@_spells(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(graph: Graph, args: Args, out: Value) -> Value:
    bounds = {"start": args.get("start", 0), "end": args["end"], "step": args.get("step", 1)}
    return graph.emit(aten.arange.start_step, out, **bounds, dtype=out.dtype, device=Symbolic.DEVICE)


@_spells(aten.add.Tensor)
def _add(graph: Graph, args: Args, out: Value) -> Value | None:
    for zero, kept in (("other", "self"), ("self", "other")):
        x = args[kept]
        is_result = isinstance(x, Value) and (x.shape, x.dtype) == (out.shape, out.dtype)
        if is_result and args["alpha"] == 1 and graph.is_zero(args[zero]):
            return x
    return _joined_slices(graph, args, out)


def _joined_slices(graph: Graph, args: Args, out: Value) -> Value | None:
    """The gradients of two slices that make up a tensor are its two parts, with no zeros to add."""
    found = [graph.made_by(args[name], aten.slice_backward.default) for name in ("self", "other")]
    parts = [
        op
        for op in found
        if op and op["step"] == 1 and (op.output.shape, op.output.dtype) == (out.shape, out.dtype)
    ]
    if len(parts) != 2 or args["alpha"] != 1 or (dim := parts[0]["dim"]) != parts[1]["dim"]:
        return None
    first, second = parts if parts[0]["start"] == 0 else parts[::-1]
    lengths = [op["grad_output"].shape[dim] for op in (first, second)]
    if (first["start"], second["start"], normal(sum(lengths))) != (
        0,
        lengths[0],
        out.shape[dim],
    ) or 0 in lengths:
        return None
    return graph.emit(aten.cat.default, out, tensors=(first["grad_output"], second["grad_output"]), dim=dim)


@_spells(aten.pow.Tensor_Scalar)
def _power(graph: Graph, args: Args, out: Value) -> Value | None:
    return graph.cast(args["self"], out.dtype) if args["exponent"] == 1 else None


@_spells(aten.div.Scalar)
def _divide(graph: Graph, args: Args, out: Value) -> Value | None:
    # The gradient of a mean: divide, and only then broadcast.
    if (expand := graph.made_by(args["self"], aten.expand.default)) is None:
        return None
    small = Value(expand["self"].shape, out.dtype)
    return graph.expand(
        graph.emit(aten.div.Scalar, small, self=expand["self"], other=args["other"]), out.shape
    )


@_spells(aten.lt.Scalar)
def _less(graph: Graph, args: Args, out: Value) -> Value | None:
    # Dropping layers with probability zero is no branch on chance.
    never = graph.made_by(args["self"], aten.rand.default) and args["other"] == 0
    return graph.full(out, False) if never else None


def _over_dims(target: Any) -> Speller:
    def spell(graph: Graph, args: Args, out: Value) -> Value:
        dim = args.get("dim")
        dims = (dim,) if isinstance(dim, int) else tuple(range(args["self"].ndim)) if dim is None else dim
        extra = {"dtype": args["dtype"]} if "dtype" in args else {}
        return graph.emit(
            target, out, self=args["self"], dim=dims, keepdim=args.get("keepdim", False), **extra
        )

    return spell


CANONICALIZERS.update(
    {
        aten.sum.default: _over_dims(aten.sum.dim_IntList),
        aten.max.default: _over_dims(aten.amax.default),
        aten.min.default: _over_dims(aten.amin.default),
        **dict.fromkeys((aten.any.default, aten.any.dim), _over_dims(aten.any.dims)),
        **dict.fromkeys((aten.all.default, aten.all.dim), _over_dims(aten.all.dims)),
    }
)


def _indices(graph: Graph, table: Value, indices: Sequence[Value | None]) -> tuple[Any, ...]:
    def spell(entry: Value | None, size: Any) -> Any:
        source = entry
        while reshape := graph.made_by(source, aten.reshape.default):
            source = reshape["self"]
        arange = graph.made_by(source, aten.arange.start_step)
        counts = arange is not None and (arange["start"], normal(arange["end"]), arange["step"]) == (
            0,
            size,
            1,
        )
        return (
            Along(entry.shape.index(size), entry.ndim) if entry and counts and size in entry.shape else entry
        )

    return tuple(map(spell, indices, table.shape))


@_spells(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(graph: Graph, args: Args, out: Value) -> Value:
    return graph.emit(index, out, x=args["self"], indices=_indices(graph, args["self"], args["indices"]))


@_spells(aten.scatter_add.default)
def _tally(graph: Graph, args: Args, out: Value) -> Value | Sequence[Value] | None:
    """Adding into a vector, as a count of each expert's tokens does, is a sum that shards can share."""
    if (
        out.ndim != 1
        or args["index"].ndim != 1
        or args["index"].shape != args["src"].shape
        or 0 in args["src"].shape
    ):
        return None
    named = {"self": args["self"], "indices": (args["index"],), "values": args["src"], "accumulate": True}
    return _index_put(graph, named, out)


@_spells(aten.index_put.default, aten._index_put_impl.default, aten._unsafe_index_put.default)
def _index_put(graph: Graph, args: Args, out: Value) -> Value:
    indices = _indices(graph, out, args["indices"])
    if not args["accumulate"]:
        return graph.emit(index_put, out, x=args["self"], indices=indices, values=args["values"])
    added = graph.emit(
        index_sum, out, values=graph.cast(args["values"], out.dtype), indices=indices, size=out.shape
    )
    if graph.is_zero(args["self"]):
        return added
    return graph.emit(aten.add.Tensor, out, self=args["self"], other=added, alpha=1)
