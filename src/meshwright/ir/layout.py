"""Layouts: which part of a tensor each rank of a mesh holds."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from meshwright.errors import HintError
from meshwright.ir.mesh import Mesh
from meshwright.ir.sizes import (
    Bindings,
    Shape,
    Size,
    chunk,
    coordinate_symbol,
    divides,
    evaluate_shape,
    magnitude,
    product,
    quotient,
)

Spec: TypeAlias = tuple[str | tuple[str, ...] | None, ...]
Coordinates: TypeAlias = Mapping[str, Size]


class Cut(NamedTuple):
    """A split of one tensor dim over one mesh axis.

    The dim is viewed as three sub-dims, `[blocks, extent, rest]`, and only `extent` is split, as by
    `torch.chunk`. Six heads of 64 on four ranks have `blocks=1, extent=6`, so no head is ever split. A fused
    QKV weight on two ranks has `blocks=3, extent=2`, so each rank gets half of Q, of K and of V.

    An even split is always written with the axis's size as `extent`, so that equal layouts compare equal.
    Cuts with the same `blocks` and `extent` nest: the later one splits the piece that the earlier one left.
    """

    axis: str
    blocks: Size
    extent: Size

    @property
    def subdim(self) -> tuple[Size, Size]:
        """Identifies the sub-dim that this cut splits."""
        return self.blocks, self.extent

    @property
    def digit(self) -> tuple[Size, Size]:
        """The name of `subdim` in released passes."""
        return self.subdim

    def is_outside(self, other: "Cut") -> bool:
        """Whether this cut's sub-dim lies within the `blocks` of `other`, so that they do not overlap."""
        return divides(product(self.subdim), other.blocks)


Cuts: TypeAlias = tuple[Cut, ...]


def cuts_over(axes: Sequence[str], blocks: Size, extent: Size, mesh: Mesh) -> Cuts:
    """Returns the cuts that split the sub-dim `(blocks, extent)` over each axis in turn.

    Axes of size 1 get no cut. Once an axis does not divide what is left, it and the later ones nest.
    """
    axes = [axis for axis in axes if mesh.size(axis) > 1]
    cuts: list[Cut] = []
    for position, axis in enumerate(axes):
        if extent == 1:
            break
        rest = quotient(extent, mesh.size(axis))
        if rest is None or (rest == 1 and position + 1 < len(axes)):
            return (*cuts, *(Cut(nested, blocks, extent) for nested in axes[position:]))
        cuts.append(Cut(axis, blocks, mesh.size(axis)))
        blocks, extent = product((blocks, mesh.size(axis))), rest
    return tuple(cuts)


def joined(cuts: Cuts, new: Cut) -> Cuts | None:
    """Returns a dim's cuts with `new` added, outermost first, or None if `new` overlaps one of them."""
    if all(cut.subdim == new.subdim or cut.is_outside(new) or new.is_outside(cut) for cut in cuts):
        return tuple(sorted((*cuts, new), key=lambda cut: magnitude(cut.blocks)))
    return None


def is_spent(cuts: Cuts, new: Cut, mesh: Mesh) -> bool:
    """Whether `new` would only leave ranks idle, because each already holds just one index of its sub-dim."""
    return any(cut.subdim == new.subdim and cut.extent == mesh.size(cut.axis) for cut in cuts)


class LocalRange(NamedTuple):
    """The range of indices that one rank holds of the sub-dim `(blocks, extent)`."""

    blocks: Size
    extent: Size
    start: Size
    length: Size


def spans(cuts: Cuts, mesh: Mesh, coordinates: Coordinates | None = None) -> list[LocalRange]:
    """Returns the range that a rank holds of each sub-dim that is split.

    Without `coordinates`, the ranges are expressions in the rank's coordinates, and so hold for every rank.
    """
    result = []
    for (blocks, extent), nested in itertools.groupby(cuts, key=lambda cut: cut.subdim):
        start, length = 0, extent
        for cut in nested:
            index = coordinate_symbol(cut.axis) if coordinates is None else coordinates[cut.axis]
            offset, length = chunk(length, mesh.size(cut.axis), index)
            start += offset
        result.append(LocalRange(blocks, extent, start, length))
    return result


@functools.lru_cache(maxsize=1 << 14)
def local_size(size: Size, cuts: Cuts, mesh: Mesh) -> Size:
    """Returns the size of a rank's shard of a dim. If the split is uneven, it depends on the rank."""
    held = spans(cuts, mesh)
    uncut = quotient(size, product(span.extent for span in held))
    assert uncut is not None, f"{cuts} do not fit a size of {size}"
    return product((uncut, *(span.length for span in held)))


def is_one_range(cuts: Cuts, mesh: Mesh) -> bool:
    """Whether each rank's shard of the dim is one contiguous range of indices."""
    blocks: Size | None = 1
    for span in spans(cuts, mesh):
        if span.blocks != blocks:
            return False
        blocks = product((span.blocks, span.extent)) if span.length == 1 else None
    return True


def local_start(size: Size, cuts: Cuts, mesh: Mesh) -> Size:
    """Returns the index in the full dim at which a rank's shard starts. The shard must be contiguous."""
    assert is_one_range(cuts, mesh)
    return sum(s.start * quotient(size, product((s.blocks, s.extent))) for s in spans(cuts, mesh))


@dataclass(frozen=True)
class Layout:
    """How a tensor is spread over a mesh: the cuts of each dim, and the axes over which it is partial.

    Over a partial axis, each rank holds one term of a sum, max or min that has not been reduced yet. Over any
    axis that the layout does not name, the tensor is replicated.
    """

    dims: tuple[Cuts, ...]
    partial: tuple[tuple[str, str], ...] = ()  # (axis, "sum" | "max" | "min"), sorted

    @classmethod
    @functools.cache
    def replicated(cls, ndim: int) -> "Layout":
        """Returns the layout of a tensor that is replicated on every rank."""
        return cls(((),) * ndim)

    whole = replicated  # Its name in released passes.

    @classmethod
    def of(cls, spec: Spec, shape: Shape, mesh: Mesh, **partial: str) -> "Layout":
        """Returns the layout that splits each dim as `torch.chunk` does, over the axes that the spec names.

        Keywords name the partial axes, as in `tp="sum"`.
        """
        if len(spec) != len(shape):
            raise HintError(f"The spec {spec} has {len(spec)} dims, and the tensor has shape {shape}.")
        named = [*partial, *(axis for entry in spec for axis in axes_of(entry))]
        if len(set(named)) != len(named):
            raise HintError(f"The spec {spec} uses an axis twice, among {named}.")
        dims = tuple(cuts_over(axes_of(entry), 1, size, mesh) for entry, size in zip(spec, shape))
        return cls(dims, tuple(sorted(partial.items())))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Layout, (self.dims, self.partial)  # A hash does not carry over to another process.

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.dims, self.partial))

    @functools.cached_property
    def cut_axes(self) -> tuple[str, ...]:
        """The mesh axes that split some dim."""
        return tuple(cut.axis for cuts in self.dims for cut in cuts)

    @functools.cached_property
    def axes(self) -> frozenset[str]:
        """The mesh axes over which the tensor is split or partial."""
        return frozenset((*self.cut_axes, *dict(self.partial)))

    @property
    def spec(self) -> Spec:
        """The axes that split each dim, as a hint gives them. It leaves out sub-dims and partial axes."""
        names = [tuple(cut.axis for cut in cuts) for cuts in self.dims]
        return tuple(axes if len(axes) > 1 else next(iter(axes), None) for axes in names)

    def local_shape(self, shape: Shape, mesh: Mesh) -> Shape:
        return tuple(local_size(size, cuts, mesh) if cuts else size for size, cuts in zip(shape, self.dims))

    def at_sizes(self, sizes: Bindings, mesh: Mesh) -> "Layout":
        """Returns the layout with its symbolic sizes evaluated, and even splits written as such."""

        def evaluated(cuts: Cuts) -> Iterable[Cut]:
            for subdim, nested in itertools.groupby(cuts, key=lambda cut: cut.subdim):
                axes, (blocks, extent) = [cut.axis for cut in nested], evaluate_shape(subdim, sizes)
                if extent > 1:
                    yield from cuts_over(axes, blocks, extent, mesh)
                else:
                    yield from (Cut(axis, blocks, extent) for axis in axes)

        return Layout(tuple(tuple(evaluated(cuts)) for cuts in self.dims), self.partial)

    def with_cut(self, dim: int, cut: Cut) -> "Layout | None":
        """Returns the layout with one more cut, or None if its axis is in use or it overlaps another cut."""
        cuts = None if cut.axis in self.axes else joined(self.dims[dim], cut)
        return None if cuts is None else Layout((*self.dims[:dim], cuts, *self.dims[dim + 1 :]), self.partial)

    def with_partial(self, partial: Iterable[tuple[str, str]]) -> "Layout":
        """Returns the same cuts with these `(axis, reduction)` pairs in place of the layout's own."""
        return Layout(self.dims, tuple(sorted(partial)))

    def without(self, axes: Iterable[str]) -> "Layout":
        """Returns the layout made replicated over these axes."""
        dropped = set(axes)
        return Layout(
            tuple(tuple(cut for cut in cuts if cut.axis not in dropped) for cuts in self.dims),
            tuple((axis, kind) for axis, kind in self.partial if axis not in dropped),
        )

    def describe(self, shape: Shape) -> str:
        """Returns text such as `[B@dp, S, 1536@tp/3] partial(fsdp)`, where `/3` is a cut's `blocks`."""
        dims = []
        for size, cuts in zip(shape, self.dims):
            text, blocks = str(size), [1]
            for cut in cuts:
                text += f"@{cut.axis}" + ("" if cut.blocks in blocks else f"/{cut.blocks}")
                blocks = [cut.blocks, product(cut.subdim)]
            dims.append(text)
        partial = ", ".join(axis if kind == "sum" else f"{kind} {axis}" for axis, kind in self.partial)
        return f"[{', '.join(dims)}]" + (f" partial({partial})" if partial else "")


def axes_of(entry: str | Sequence[str] | None) -> tuple[str, ...]:
    """Returns the axes that one entry of a spec names."""
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)
