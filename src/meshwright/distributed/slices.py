"""Which elements of a tensor a rank holds, and how to pick them out of a larger piece."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from meshwright.distributed.host_copies import to_device
from meshwright.ir.layout import Coordinates, Cuts, Layout, spans
from meshwright.ir.mesh import Mesh
from meshwright.ir.sizes import Bindings, Shape, evaluate, evaluate_shape

Indices: TypeAlias = range | np.ndarray  # Ascending positions along one dim of the full tensor.
Region: TypeAlias = tuple[Indices, ...]  # One for each dim.


@dataclass(frozen=True)
class Subtensor:
    """A part of a local tensor: `tensor[index]`, which has this shape."""

    index: tuple[Any, ...]
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def region(shape: Shape, layout: Layout, mesh: Mesh, coordinates: Coordinates, sizes: Bindings) -> Region:
    """Returns the indices of the full tensor that the rank at `coordinates` holds under a layout."""
    return tuple(
        _held_indices(n, cuts, mesh, coordinates, sizes)
        for n, cuts in zip(evaluate_shape(shape, sizes), layout.dims)
    )


def _held_indices(size: int, cuts: Cuts, mesh: Mesh, coordinates: Coordinates, sizes: Bindings) -> Indices:
    """Returns the indices that a rank holds along one dim, which is split by `cuts`."""
    concrete = tuple(
        c._replace(blocks=evaluate(c.blocks, sizes), extent=evaluate(c.extent, sizes)) for c in cuts
    )
    held: Indices = range(size)
    for blocks, extent, start, length in spans(concrete, mesh, coordinates) if size else ():
        unit = size // (blocks * extent)
        if blocks == 1:
            held = intersection(held, range(start * unit, (start + length) * unit))
        else:
            held = intersection(
                held, np.arange(size).reshape(blocks, extent, unit)[:, start : start + length].ravel()
            )
    return held


def intersection(first: Indices, second: Indices) -> Indices:
    """Returns the indices that are in both, as a range if they are consecutive."""
    if isinstance(first, range) and isinstance(second, range):
        start = max(first.start, second.start)
        return range(start, max(start, min(first.stop, second.stop)))
    common = np.intersect1d(_array(first), _array(second), assume_unique=True)
    if not len(common):
        return range(0)
    return _as_range(common) or common


def _array(indices: Indices) -> np.ndarray:
    return np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices


def _as_range(indices: np.ndarray) -> range | None:
    """Returns ascending indices as a range, or None if they have gaps. There must be at least one."""
    return (
        range(int(indices[0]), int(indices[-1]) + 1) if indices[-1] - indices[0] + 1 == len(indices) else None
    )


def select(part: Region, within: Region, device: torch.device) -> Subtensor:
    """Returns where the elements that the two regions share lie in a tensor that holds `within`."""
    picks: list[Indices] = []
    for wanted, held in zip(part, within):
        common = intersection(wanted, held)
        if not len(common):
            picks.append(range(0))
        elif isinstance(common, range) and isinstance(held, range):
            picks.append(range(common.start - held.start, common.stop - held.start))
        else:
            positions = np.searchsorted(_array(held), _array(common))
            picks.append(_as_range(positions) or positions)
    shape = tuple(map(len, picks))
    if sum(not isinstance(pick, range) for pick in picks) > 1:
        return Subtensor(tuple(_index(grid, device) for grid in np.ix_(*map(_array, picks))), shape)
    index = [slice(p.start, p.stop) if isinstance(p, range) else _index(p, device) for p in picks]
    return Subtensor(tuple(index), shape)


def _index(positions: np.ndarray, device: torch.device) -> torch.Tensor:
    return to_device(torch.tensor(positions, device="cpu"), device)


def own_part(
    shape: Shape, layout: Layout, mesh: Mesh, rank: int, device: torch.device, sizes: Bindings
) -> Subtensor:
    """Returns where a rank's shard lies in the full tensor."""
    full = tuple(map(range, evaluate_shape(shape, sizes)))
    return select(region(shape, layout, mesh, mesh.coordinates(rank), sizes), full, device)


def shard_of(full: torch.Tensor, layout: Layout, mesh: Mesh, rank: int, sizes: Bindings) -> torch.Tensor:
    """Returns a rank's shard of a full tensor. It may be a view."""
    if not layout.cut_axes:
        return full
    return full[own_part(tuple(full.shape), layout, mesh, rank, full.device, sizes).index]
