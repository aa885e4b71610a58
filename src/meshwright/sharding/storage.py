"""How a parameter is stored, which may differ from its layout in use."""

from meshwright.ir.layout import Cuts, Layout, cuts_over
from meshwright.ir.mesh import Mesh
from meshwright.ir.sizes import Shape


def storage_layout(in_use: Layout, shape: Shape, mesh: Mesh) -> Layout:
    """The nearest layout that a DTensor can describe, sharded further by `fsdp`."""
    dims = [_describable(cuts, size, mesh) for cuts, size in zip(in_use.dims, shape)]
    free = [dim for dim, cuts in enumerate(dims) if not cuts and shape[dim] > 1]
    if "fsdp" in mesh and "fsdp" not in in_use.axes and free:
        # The first dim can be gathered with no copy.
        dim = next((dim for dim in free if shape[dim] >= mesh.size("fsdp")), max(free, key=shape.__getitem__))
        dims[dim] = cuts_over(["fsdp"], 1, shape[dim], mesh)
    return Layout(tuple(dims))


def _describable(cuts: Cuts, size: int, mesh: Mesh) -> Cuts:
    if len(cuts) == 1 and cuts[0].extent == mesh.size(cuts[0].axis):
        return cuts
    return cuts_over([axis for axis in mesh.axes if any(cut.axis == axis for cut in cuts)], 1, size, mesh)
