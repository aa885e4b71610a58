"""Which ops Inductor may compile, and how it treats each."""

import functools
from typing import Any

import sympy

from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op, leaves
from meshwright.ir.sizes import Size, coordinate_symbol, evaluate
from meshwright.rules.op_info import Treatment
from meshwright.rules.registry import op_info


def treatment_of(target: Any) -> Treatment | None:
    """Returns what Inductor does with an op, or None if the op stays outside compiled code.

    Collectives, users' own ops and look-ups by index are among those that stay outside.
    """
    return op_info(target).treatment


class Fusable:
    """Tells whether an op may be compiled on every rank of a mesh."""

    def __init__(self, mesh: Mesh) -> None:
        self._last_rank = {coordinate_symbol(axis): mesh.size(axis) - 1 for axis in mesh.axes}
        self._have_work = functools.cache(lambda extents: not any(map(self._is_empty, extents)))

    def __call__(self, op: Op) -> bool:
        if treatment_of(op.target) is None or op.draws or op.communicates or not self._have_work(op.extents):
            return False
        for value in op.inputs + op.outputs:
            if value.dtype.is_complex:
                return False
        if not op.may_have_sizes:
            return True
        # A float computed from symbolic sizes would be baked into the compiled code as a constant.
        return all(leaf.is_integer for leaf in leaves(op.args.values()) if isinstance(leaf, sympy.Basic))

    def _is_empty(self, extent: Size) -> bool:
        """Whether a local size is zero on the last rank, whatever the batch.

        That rank would run the op unfused. Then all ranks must, or replicas would round differently.
        """
        is_fixed = isinstance(extent, int) or extent.free_symbols <= self._last_rank.keys()
        return is_fixed and evaluate(extent, self._last_rank) == 0
