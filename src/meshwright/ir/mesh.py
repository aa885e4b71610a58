"""The device mesh: ranks arranged along named axes."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from meshwright.errors import MeshError

MAX_RANKS = 1 << 20
ROLES = ("pp", "dp", "fsdp", "ep", "cp", "tp")  # Outermost first: the last needs the fastest links.
REPLICA_AXES = ("dp", "fsdp")  # Along these, ranks need not exchange any activations.
BATCH_AXES = (*REPLICA_AXES, "ep")
DATA_AXES = (*BATCH_AXES, "cp")  # Weights in use are replicated over these, except for experts.


class Mesh:
    """A grid of ranks with named axes, as in `Mesh(dp=2, tp=4)`.

    Axes are given outermost first. `ranks` fills the grid in row-major order, and defaults to 0, 1, 2 and so
    on.
    """

    def __init__(self, *, ranks: Iterable[int] | None = None, **sizes: int) -> None:
        for axis, size in sizes.items():
            if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
                raise MeshError(f"Mesh axis {axis!r} has size {size!r}. Give a whole number from 1 up.")
        self._sizes = {axis: int(size) for axis, size in sizes.items()}
        count = math.prod(self.shape)
        if count > MAX_RANKS:
            raise MeshError(f"A mesh may have at most {MAX_RANKS:,} ranks, and this one has {count:,}.")
        try:
            self._ranks = tuple(range(count) if ranks is None else map(operator.index, ranks))
        except TypeError:
            raise MeshError(f"A mesh's ranks are a list of whole numbers, not {ranks!r}.") from None
        if len(self._ranks) != count or len(set(self._ranks)) != count or min(self._ranks) < 0:
            raise MeshError(
                f"A mesh of shape {self.shape} needs {count} different ranks from 0 up, "
                f"and got {list(self._ranks)}."
            )
        # Axis names are left out: a string's hash differs between processes, and a mesh may be pickled.
        self._hash = hash((self.shape, self._ranks))

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(self._sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._sizes.values())

    @property
    def ranks(self) -> tuple[int, ...]:
        return self._ranks

    def size(self, *axes: str | int) -> int:
        """Returns the number of ranks along some axes, by name or index. With none, counts all ranks."""
        if len(axes) == 1 and type(axis := axes[0]) is str and axis in self._sizes:  # The usual call.
            return self._sizes[axis]
        return math.prod(self._sizes[name] for name in self._names(axes)) if axes else len(self._ranks)

    def coordinates(self, rank: int) -> dict[str, int]:
        """Returns a rank's index along each axis."""
        if rank not in self:
            raise MeshError(f"Rank {rank} is not in {self}.")
        return dict(zip(self.axes, map(int, np.unravel_index(self._positions[rank], self.shape))))

    def submesh(self, **fixed: int) -> "Mesh":
        """Returns the mesh that is left when some axes are fixed at an index, as in `mesh.submesh(dp=0)`."""
        for axis, index in fixed.items():
            if not -self.size(axis) <= index < self.size(axis):
                raise MeshError(f"Index {index} is outside axis {axis!r} of {self}.")
        grid = self._grid[tuple(fixed.get(axis, slice(None)) for axis in self.axes)]
        rest = {axis: size for axis, size in self._sizes.items() if axis not in fixed}
        return Mesh(ranks=np.ravel(grid).tolist(), **rest)

    def stage(self, index: int) -> "Mesh":
        """Returns the sub-mesh of one pp rank. A mesh with no `pp` axis is its own stage 0."""
        return self._stages[index]

    @functools.cached_property
    def _stages(self) -> list["Mesh"]:
        return [self.submesh(pp=index) for index in range(self.pp_size)] if "pp" in self else [self]

    @property
    def pp_size(self) -> int:
        """The size of the `pp` axis, or 1 if there is none."""
        return self._sizes.get("pp", 1)

    depth = pp_size  # Its name in released programs.

    @property
    def replicas(self) -> int:
        """How many ways the batch is split."""
        return math.prod(self._sizes.get(axis, 1) for axis in BATCH_AXES)

    @property
    def replica_axes(self) -> tuple[str, ...]:
        """Those of `dp` and `fsdp` that have several ranks. Ranks that differ along neither are a replica."""
        return tuple(axis for axis in self.axes if axis in REPLICA_AXES and self.size(axis) > 1)

    @property
    def replica_size(self) -> int:
        return len(self) // math.prod(map(self.size, self.replica_axes))

    def groups(self, *axes: str | int) -> list[tuple[int, ...]]:
        """Returns the process groups for these axes: each set of ranks that differ only along them."""
        along = [self.axes.index(name) for name in self._names(axes)]
        grid = np.moveaxis(self._grid, along, range(-len(along), 0))
        return list(map(tuple, grid.reshape(-1, math.prod(self.shape[i] for i in along)).tolist()))

    def group(self, rank: int, axes: Sequence[str]) -> tuple[int, ...]:
        """Returns the process group of `rank` along `axes`, in ascending order."""
        along = self._names(axes)
        fixed = {axis: index for axis, index in self.coordinates(rank).items() if axis not in along}
        return tuple(sorted(self.submesh(**fixed).ranks))

    def ascending(self) -> "Mesh | None":
        """Returns a mesh with the same groups whose ranks ascend along every axis, if one exists."""
        grid = self._grid
        for axis in range(grid.ndim):
            grid = np.sort(grid, axis)
        mesh = Mesh(ranks=np.ravel(grid).tolist(), **self._sizes)
        same = all(
            set(map(frozenset, mesh.groups(a))) == set(map(frozenset, self.groups(a))) for a in self.axes
        )
        return mesh if same else None

    def _names(self, axes: Sequence[str | int]) -> list[str]:
        names = [self._name(axis) for axis in axes]
        if len(set(names)) != len(names):
            raise MeshError(f"{axes} names an axis of {self} twice.")
        return names

    def _name(self, axis: str | int) -> str:
        if isinstance(axis, str) and axis in self._sizes:
            return axis
        if isinstance(axis, int) and -len(self._sizes) <= axis < len(self._sizes):
            return self.axes[axis]
        raise MeshError(f"{self} has no axis {axis!r}.")

    @functools.cached_property
    def _grid(self) -> np.ndarray:
        return np.array(self._ranks).reshape(self.shape)

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {rank: position for position, rank in enumerate(self._ranks)}

    def __getitem__(self, axis: str | int) -> int:
        return self.size(axis)

    def __contains__(self, item: object) -> bool:
        """Whether a rank, or an axis name, belongs to the mesh."""
        return item in (self._sizes if isinstance(item, str) else self._positions)

    def __iter__(self) -> Iterator[int]:
        return iter(self._ranks)

    def __len__(self) -> int:
        return len(self._ranks)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mesh):
            return NotImplemented
        return (self.axes, self.shape, self._ranks) == (other.axes, other.shape, other._ranks)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        fields = [f"{axis}={size}" for axis, size in self._sizes.items()]
        if self._ranks != tuple(range(len(self))):
            fields.append(f"ranks={list(self._ranks)}")
        return f"Mesh({', '.join(fields)})"
