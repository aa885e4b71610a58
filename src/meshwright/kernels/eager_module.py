"""The op by which a compiled step calls one of the model's modules eagerly, because it cannot be captured."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from meshwright.ir.layout import Layout, cuts_over
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op
from meshwright.ir.sizes import Shape


@dataclass(frozen=True)
class EagerModule:
    """The target of an op that runs a module's forward, or its backward, on the eager executor.

    The op's arguments `splits` and `full_shapes` have an entry for each operand and then each result:
    whether the batch axes `axes` split its rows, and its shape. The module's weights are no operands, since
    the executor gathers them itself.
    """

    path: str
    number: int  # Tells apart the calls in one forward.
    signature: str  # Describes the call's arguments.
    is_backward: bool = False

    @property
    def label(self) -> str:
        return f"eager.{self.path}.{self.number}.{'backward' if self.is_backward else 'forward'}"

    def __call__(self, rank: Any, **args: Any) -> list[Any]:
        return rank.module_calls[-1](self, **args)

    def layouts(self, op: Op, mesh: Mesh) -> tuple[tuple[Layout, ...], tuple[Layout, ...]]:
        """Returns the layouts of the operands and of the results."""
        values = op.inputs + op.outputs
        layouts = [
            layout_of_rows(v.shape, op["axes"] if is_split else (), mesh)
            for v, is_split in zip(values, op["splits"])
        ]
        return tuple(layouts[: len(op.inputs)]), tuple(layouts[len(op.inputs) :])


def layout_of_rows(shape: Shape, axes: Sequence[str], mesh: Mesh) -> Layout:
    """Returns the layout in which these axes split the first dim, if there is one."""
    replicated = Layout.replicated(len(shape))
    return Layout((cuts_over(axes, 1, shape[0], mesh), *replicated.dims[1:])) if shape else replicated
