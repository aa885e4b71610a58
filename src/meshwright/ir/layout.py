"""Layouts: which part of a tensor each rank of a mesh holds."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from meshwright.errors import HintError
from meshwright.ir.mesh import Mesh
from meshwright.ir.sizes import Shape, Size, chunk, coordinate_symbol, divides, magnitude, product, quotient

Spec: TypeAlias = tuple[str | tuple[str, ...] | None, ...]
Coordinates: TypeAlias = Mapping[str, Size]


class Cut(NamedTuple):
    """One mesh axis on one dim: see the dim as `[blocks, extent, rest]` and chunk `extent`.

    Six heads of 64 on four ranks are `(1, 6)`, which never cuts inside a head. Fused QKV on two ranks
    is `(3, 2)`. An even cut is always written with its axis's size as extent, so equal layouts compare
    equal. Cuts with the same blocks and extent nest: the later one chunks the earlier one's piece.
    """

    axis: str
    blocks: Size
    extent: Size

    @property
    def subdim(self) -> tuple[Size, Size]:
        return self.blocks, self.extent

    def is_outside(self, other: "Cut") -> bool:
        return divides(product(self.subdim), other.blocks)


Cuts: TypeAlias = tuple[Cut, ...]


def cuts_over(axes: Sequence[str], blocks: Size, extent: Size, mesh: Mesh) -> Cuts:
    """Chunk one range by each axis in turn."""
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
    """`cuts` and `new` on one dim, outermost first, or None where they overlap."""
    if all(cut.subdim == new.subdim or cut.is_outside(new) or new.is_outside(cut) for cut in cuts):
        return tuple(sorted((*cuts, new), key=lambda cut: magnitude(cut.blocks)))
    return None


def is_spent(cuts: Cuts, new: Cut, mesh: Mesh) -> bool:
    """Whether each rank already holds one index of the digit, so that `new` would only leave ranks idle."""
    return any(cut.subdim == new.subdim and cut.extent == mesh.size(cut.axis) for cut in cuts)


class LocalRange(NamedTuple):
    """The range that one rank holds of a digit of a dim."""

    blocks: Size
    extent: Size
    start: Size
    length: Size


def spans(cuts: Cuts, mesh: Mesh, coordinates: Coordinates | None = None) -> list[LocalRange]:
    """What a rank holds of each cut digit; with no coordinates, as expressions that suit every rank."""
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
    held = spans(cuts, mesh)
    uncut = quotient(size, product(span.extent for span in held))
    assert uncut is not None, f"{cuts} do not fit a size of {size}"
    return product((uncut, *(span.length for span in held)))


def is_one_range(cuts: Cuts, mesh: Mesh) -> bool:
    """Whether each rank's share of the dim is a single run of indices."""
    blocks: Size | None = 1
    for span in spans(cuts, mesh):
        if span.blocks != blocks:
            return False
        blocks = product((span.blocks, span.extent)) if span.length == 1 else None
    return True


def local_start(size: Size, cuts: Cuts, mesh: Mesh) -> Size:
    assert is_one_range(cuts, mesh)
    return sum(s.start * quotient(size, product((s.blocks, s.extent))) for s in spans(cuts, mesh))


@dataclass(frozen=True)
class Layout:
    """The cuts of each dim, and the axes along which ranks hold terms of a pending reduction."""

    dims: tuple[Cuts, ...]
    partial: tuple[tuple[str, str], ...] = ()  # (axis, "sum" | "max" | "min"), sorted

    @classmethod
    def whole(cls, ndim: int) -> "Layout":
        return cls(((),) * ndim)

    @classmethod
    def of(cls, spec: Spec, shape: Shape, mesh: Mesh, **partial: str) -> "Layout":
        """Plain `torch.chunk` pieces of each dim that the spec names."""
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
        return tuple(cut.axis for cuts in self.dims for cut in cuts)

    @functools.cached_property
    def axes(self) -> frozenset[str]:
        return frozenset((*self.cut_axes, *dict(self.partial)))

    @property
    def spec(self) -> Spec:
        names = [tuple(cut.axis for cut in cuts) for cuts in self.dims]
        return tuple(axes if len(axes) > 1 else next(iter(axes), None) for axes in names)

    def local_shape(self, shape: Shape, mesh: Mesh) -> Shape:
        return tuple(local_size(size, cuts, mesh) if cuts else size for size, cuts in zip(shape, self.dims))

    def with_cut(self, dim: int, cut: Cut) -> "Layout | None":
        cuts = None if cut.axis in self.axes else joined(self.dims[dim], cut)
        return None if cuts is None else replace(self, dims=(*self.dims[:dim], cuts, *self.dims[dim + 1 :]))

    def with_partial(self, partial: Iterable[tuple[str, str]]) -> "Layout":
        return Layout(self.dims, tuple(sorted(partial)))

    def without(self, axes: Iterable[str]) -> "Layout":
        dropped = set(axes)
        return Layout(
            tuple(tuple(cut for cut in cuts if cut.axis not in dropped) for cuts in self.dims),
            tuple(pending for pending in self.partial if pending[0] not in dropped),
        )

    def describe(self, shape: Shape) -> str:
        """As in `[B@dp, S, 1536@tp/3] partial(fsdp)`, where `/3` is a block count."""
        dims = []
        for size, cuts in zip(shape, self.dims):
            text, blocks = str(size), [1]
            for cut in cuts:
                text += f"@{cut.axis}" + ("" if cut.blocks in blocks else f"/{cut.blocks}")
                blocks = [cut.blocks, product(cut.subdim)]
            dims.append(text)
        pending = ", ".join(axis if kind == "sum" else f"{kind} {axis}" for axis, kind in self.partial)
        return f"[{', '.join(dims)}]" + (f" partial({pending})" if pending else "")


def axes_of(entry: str | Sequence[str] | None) -> tuple[str, ...]:
    """The axes that one entry of a spec names."""
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)
