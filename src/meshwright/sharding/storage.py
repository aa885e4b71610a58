"""The layout in which a parameter is stored, which may be more sharded than the one in which it is used."""

from collections.abc import Sequence

from meshwright.ir.layout import Cuts, Layout, axes_of, cuts_over
from meshwright.ir.mesh import REPLICA_AXES, Mesh
from meshwright.ir.sizes import Shape


def storage_axes(mesh: Mesh) -> tuple[str, ...]:
    """Returns the axes that shard stored weights: none without `fsdp`, and with it also `ep` and `cp`."""
    return ("fsdp", "ep", "cp") if "fsdp" in mesh else ()


def storage_layout(in_use: Layout, shape: Shape, mesh: Mesh) -> Layout:
    """Returns the layout nearest to `in_use` that a DTensor can describe, sharded further by `fsdp`."""
    layout = Layout(tuple(_describable(cuts, size, mesh) for cuts, size in zip(in_use.dims, shape)))
    return sharded_further(layout, shape, storage_axes(mesh), mesh)


def replica_layout(stored: Layout) -> Layout:
    """Returns the layout of one replica's gradient of a weight that is stored so, before replicas add up."""
    return Layout(
        tuple(() if any(cut.axis in REPLICA_AXES for cut in cuts) else cuts for cuts in stored.dims)
    )


def sharded_further(layout: Layout, shape: Shape, axes: str | Sequence[str], mesh: Mesh) -> Layout:
    """Returns the layout with those of `axes` that the mesh has on an unsharded dim, if it has one."""
    free = [dim for dim, cuts in enumerate(layout.dims) if not cuts and shape[dim] > 1]
    axes = [axis for axis in mesh.axes if axis in axes_of(axes) and axis not in layout.axes]
    if not axes or not free:
        return layout
    # The first dim can be gathered with no copy.
    dim = next((dim for dim in free if shape[dim] >= mesh.size(*axes)), max(free, key=shape.__getitem__))
    return Layout((*layout.dims[:dim], cuts_over(axes, 1, shape[dim], mesh), *layout.dims[dim + 1 :]))


def _describable(cuts: Cuts, size: int, mesh: Mesh) -> Cuts:
    """Returns one dim's cuts if DTensor can express them, or else contiguous shards on their axes."""
    if len(cuts) == 1 and cuts[0].extent == mesh.size(cuts[0].axis):
        return cuts
    return cuts_over([axis for axis in mesh.axes if any(cut.axis == axis for cut in cuts)], 1, size, mesh)
