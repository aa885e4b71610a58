"""Rewrites ATen's many synonyms as one canonical op each, so that fewer ops need rules.

For example, `view`, `squeeze` and `unsqueeze` all become `reshape`. Ops that do nothing are dropped.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshwright.decompositions.graph import Graph
from meshwright.ir.program import Symbolic, Value
from meshwright.ir.sizes import normal
from meshwright.kernels.indexing import Along, index, index_put, index_sum

aten = torch.ops.aten

Args = dict[str, Any]
# Takes the graph, and an op's arguments and results. Returns the value or values that replace the results, or
# None to keep the op. It may then still have changed the arguments in place.
Canonicalizer = Callable[[Graph, Args, Any], Value | Sequence[Value] | None]

CANONICALIZERS: dict[Any, Canonicalizer] = {}
_PARTS = (aten.slice.Tensor, aten.select.int, aten.split_with_sizes.default, aten.unbind.int)


def _canonicalizes(*targets: Any) -> Callable[[Canonicalizer], Canonicalizer]:
    def register(canonicalizer: Canonicalizer) -> Canonicalizer:
        CANONICALIZERS.update(dict.fromkeys(targets, canonicalizer))
        return canonicalizer

    return register


@_canonicalizes(
    aten.detach.default, aten.alias.default, aten.lift_fresh.default, aten.lift_fresh_copy.default
)
def _identity(graph: Graph, args: Args, out: Value) -> Value:
    return args["self"]


@_canonicalizes(aten.set.source_Tensor)
def _set(graph: Graph, args: Args, out: Value) -> Value:
    return args["source"]


@_canonicalizes(aten.clone.default)
def _clone(graph: Graph, args: Args, out: Value) -> Value | None:
    # No value is ever written to, so a copy matters only for its memory format.
    if args["memory_format"] == torch.contiguous_format:
        return graph.emit(aten.contiguous.default, out, self=args["self"])
    return args["self"] if args["memory_format"] in (None, torch.preserve_format) else None


@_canonicalizes(aten._conj.default)
def _conjugate(graph: Graph, args: Args, out: Value) -> Value:
    """Conjugates at once, since values have no lazy conjugate bit. The model's tensor is still a view."""
    return graph.emit(aten._conj_physical.default, out, self=args["self"])


@_canonicalizes(aten.view_as_complex.default)
def _view_as_complex(graph: Graph, args: Args, out: Value) -> None:
    """Copies a part of a tensor first. The op needs an even storage offset, and `_clone` drops copies."""
    maker = graph.producers.get(args["self"])
    while maker and maker.target in (aten.reshape.default, aten.permute.default, aten.contiguous.default):
        maker = graph.producers.get(maker["self"])
    if maker and maker.target in _PARTS:
        x = args["self"]
        args["self"] = graph.emit(aten.clone.default, x, self=x, memory_format=torch.contiguous_format)


@_canonicalizes(aten._to_copy.default)
def _cast(graph: Graph, args: Args, out: Value) -> Value:
    return graph.cast(args["self"], out.dtype)


@_canonicalizes(aten.copy.default)
def _copy(graph: Graph, args: Args, out: Value) -> Value:
    source = args["src"]
    if isinstance(source, Value):
        return graph.expand(graph.cast(source, out.dtype), out.shape)
    return graph.full(out, source)


@_canonicalizes(aten.fill.Tensor)
def _fill(graph: Graph, args: Args, out: Value) -> Value:
    return graph.expand(graph.cast(args["value"], out.dtype), out.shape)


@_canonicalizes(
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


@_canonicalizes(aten.expand.default)
def _expand(graph: Graph, args: Args, out: Value) -> Value:
    return graph.expand(args["self"], out.shape)


@_canonicalizes(aten.permute.default, aten.transpose.int, aten.t.default)
def _permute(graph: Graph, args: Args, out: Value) -> Value:
    dims = [dim % out.ndim for dim in args.get("dims", range(out.ndim))]
    if "dims" not in args and out.ndim:
        first, second = args.get("dim0", 0), args.get("dim1", -1)
        dims[first], dims[second] = dims[second], dims[first]
    if dims == sorted(dims):
        return args["self"]
    return graph.emit(aten.permute.default, out, self=args["self"], dims=tuple(dims))


@_canonicalizes(aten.slice.Tensor, aten.slice_backward.default, aten.slice_scatter.default)
def _slice(graph: Graph, args: Args, out: Value) -> Value | None:
    """Drops a slice of the full tensor. Otherwise makes `dim` and, if it can, `start` non-negative."""
    part = args.get("src") or args.get("grad_output") or out
    full = args["self"] if part is out else out
    dim, start = args["dim"] % out.ndim, args["start"] or 0
    if part.shape == full.shape:
        return full if part is out else graph.cast(part, out.dtype)
    if isinstance(start, int) and start < 0 and isinstance(full.shape[dim], int):
        start = max(start + full.shape[dim], 0)
    args.update(dim=dim, start=start)
    return None


@_canonicalizes(aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor)
def _split(graph: Graph, args: Args, outs: list[Value]) -> Sequence[Value]:
    dim = args["dim"] % outs[0].ndim
    named = {"self": args["self"], "split_sizes": tuple(out.shape[dim] for out in outs), "dim": dim}
    return graph.add(aten.split_with_sizes.default, named, outs, tuple(range(len(outs)))).outputs


@_canonicalizes(aten.cat.default)
def _cat(graph: Graph, args: Args, out: Value) -> Value:
    dim = args["dim"] % out.ndim
    parts = tuple(
        graph.cast(x, out.dtype) for x in args["tensors"] if x.ndim == out.ndim and x.shape[dim] != 0
    )
    if len(parts) > 1:
        return graph.emit(aten.cat.default, out, tensors=parts, dim=dim)
    return parts[0] if parts else graph.full(out, 0)


def _filled_with(fill: Any) -> Canonicalizer:
    """Returns a canonicalizer that emits `full`. `fill` is the value, or the name of its argument."""
    return lambda graph, args, out: graph.full(out, args[fill] if isinstance(fill, str) else fill)


for _fill_value, _names in {
    0: "zeros zeros_like new_zeros zero empty_like new_empty new_empty_strided empty_strided empty_permuted",
    1: "ones ones_like new_ones",
    "fill_value": "full full_like new_full",
    "s": "scalar_tensor",
}.items():
    CANONICALIZERS.update({getattr(aten, name).default: _filled_with(_fill_value) for name in _names.split()})
CANONICALIZERS.update({aten.empty.memory_format: _filled_with(0), aten.fill.Scalar: _filled_with("value")})


@_canonicalizes(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(graph: Graph, args: Args, out: Value) -> Value:
    bounds = {"start": args.get("start", 0), "end": args["end"], "step": args.get("step", 1)}
    return graph.emit(aten.arange.start_step, out, **bounds, dtype=out.dtype, device=Symbolic.DEVICE)


@_canonicalizes(aten.add.Tensor)
def _add(graph: Graph, args: Args, out: Value) -> Value | None:
    """Drops an add of zero, and turns the sum of two complementary slices' gradients into a `cat`."""
    for zero, kept in (("other", "self"), ("self", "other")):
        x = args[kept]
        is_result = isinstance(x, Value) and (x.shape, x.dtype) == (out.shape, out.dtype)
        if is_result and args["alpha"] == 1 and graph.is_zero(args[zero]):
            return x
    return _joined_slices(graph, args, out)


def _joined_slices(graph: Graph, args: Args, out: Value) -> Value | None:
    """Returns a `cat` if the add joins the zero-padded gradients of two slices that make up a tensor."""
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
    are_adjacent = first["start"] == 0 and second["start"] == lengths[0]
    if not are_adjacent or normal(sum(lengths)) != out.shape[dim] or 0 in lengths:
        return None
    return graph.emit(aten.cat.default, out, tensors=(first["grad_output"], second["grad_output"]), dim=dim)


@_canonicalizes(aten.pow.Tensor_Scalar)
def _power(graph: Graph, args: Args, out: Value) -> Value | None:
    return graph.cast(args["self"], out.dtype) if args["exponent"] == 1 else None


@_canonicalizes(aten.div.Scalar)
def _divide(graph: Graph, args: Args, out: Value) -> Value | None:
    """Divides before an `expand`, not after it, so that the gradient of a mean stays a small tensor."""
    if (expand := graph.made_by(args["self"], aten.expand.default)) is None:
        return None
    small = Value(expand["self"].shape, out.dtype)
    return graph.expand(
        graph.emit(aten.div.Scalar, small, self=expand["self"], other=args["other"]), out.shape
    )


@_canonicalizes(aten.lt.Scalar)
def _less(graph: Graph, args: Args, out: Value) -> Value | None:
    """Folds `rand() < 0` to false, so that LayerDrop with a rate of 0 does not branch on a random value."""
    never = graph.made_by(args["self"], aten.rand.default) and args["other"] == 0
    return graph.full(out, False) if never else None


def _over_dims(target: Any) -> Canonicalizer:
    """Returns a canonicalizer that emits the reduction `target`, with an explicit tuple of dims."""

    def canonicalize(graph: Graph, args: Args, out: Value) -> Value:
        dim = args.get("dim")
        dims = (dim,) if isinstance(dim, int) else tuple(range(args["self"].ndim)) if dim is None else dim
        extra = {"dtype": args["dtype"]} if "dtype" in args else {}
        return graph.emit(
            target, out, self=args["self"], dim=dims, keepdim=args.get("keepdim", False), **extra
        )

    return canonicalize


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
    """Returns `indices`, with `Along` in place of each one that is an `arange` over its full dim."""

    def canonicalize(entry: Value | None, size: Any) -> Any:
        source = entry
        while reshape := graph.made_by(source, aten.reshape.default):
            source = reshape["self"]
        arange = graph.made_by(source, aten.arange.start_step)
        if entry is None or arange is None:
            return entry
        covers_dim = (arange["start"], normal(arange["end"]), arange["step"]) == (0, size, 1)
        if covers_dim and size in entry.shape:
            return Along(entry.shape.index(size), entry.ndim)
        return entry

    return tuple(map(canonicalize, indices, table.shape))


@_canonicalizes(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(graph: Graph, args: Args, out: Value) -> Value:
    return graph.emit(index, out, x=args["self"], indices=_indices(graph, args["self"], args["indices"]))


@_canonicalizes(aten.scatter_add.default)
def _scatter_add(graph: Graph, args: Args, out: Value) -> Value | Sequence[Value] | None:
    """Rewrites a `scatter_add` into a vector as `index_sum`, whose shards can each compute a partial result.

    Models use it to count each expert's tokens.
    """
    if (
        out.ndim != 1
        or args["index"].ndim != 1
        or args["index"].shape != args["src"].shape
        or 0 in args["src"].shape
    ):
        return None
    named = {"self": args["self"], "indices": (args["index"],), "values": args["src"], "accumulate": True}
    return _index_put(graph, named, out)


@_canonicalizes(aten.index_put.default, aten._index_put_impl.default, aten._unsafe_index_put.default)
def _index_put(graph: Graph, args: Args, out: Value) -> Value:
    """Emits our `index_put` or, with `accumulate`, an `index_sum` and a separate add."""
    indices = _indices(graph, out, args["indices"])
    if not args["accumulate"]:
        return graph.emit(index_put, out, x=args["self"], indices=indices, values=args["values"])
    added = graph.emit(
        index_sum, out, values=graph.cast(args["values"], out.dtype), indices=indices, size=out.shape
    )
    if graph.is_zero(args["self"]):
        return added
    return graph.emit(aten.add.Tensor, out, self=args["self"], other=added, alpha=1)
