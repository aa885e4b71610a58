"""Recomputes small values of the batch on the host, so that Python can read them with no GPU sync."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor

from meshwright.decompositions.graph import run_ops
from meshwright.distributed.host_copies import to_host
from meshwright.distributed.slices import region, select
from meshwright.ir.analysis import is_relabelling
from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.primitives import cast
from meshwright.ir.program import Op, Port, Program, Reshard, Role, Value, map_leaves
from meshwright.ir.sizes import Bindings, coordinate_symbol, evaluate, evaluate_shape
from meshwright.kernels.indexing import index, index_put
from meshwright.rules.registry import register
from meshwright.torch_internals import OpOverload

_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class HostProgram:
    """Ops of a rank program that run on the host, on its copies of the inputs. None of them communicates."""

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]
    mesh: Mesh
    symbols: tuple[sympy.Symbol, ...]  # The sizes, and the rank's coordinates.

    def __repr__(self) -> str:
        return f"<{len(self.ops)} ops>"

    def run(self, operands: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        """Returns the outputs for these operands. `sizes` has the value of each of `symbols`."""
        known, bound = dict(zip(self.inputs, operands)), dict(zip(self.symbols, sizes))
        for op in self.ops:
            if op.target is Reshard.SLICE:
                known[op.output] = self._sliced(op, known[op.inputs[0]], bound)
            elif all(evaluate(extent, bound) for extent in op.extents):
                run_ops([op], known, lambda size: evaluate(size, bound))
            else:
                for value in op.outputs:
                    shape = evaluate_shape(value.layout.local_shape(value.shape, self.mesh), bound)
                    known[value] = torch.zeros(shape, dtype=value.dtype, device=_CPU)
        return [known[value] for value in self.outputs]

    def _sliced(self, op: Op, x: Tensor, bound: Bindings) -> Tensor:
        place = {axis: bound[coordinate_symbol(axis)] for axis in self.mesh.axes}
        held, kept = (region(v.shape, v.layout, self.mesh, place, bound) for v in (op.inputs[0], op.output))
        return x[select(kept, held, _CPU).index]


def on_host(
    operands: Sequence[Tensor], program: HostProgram | None = None, sizes: Sequence[int] = ()
) -> list[Tensor]:
    """Returns the program's results on the host or, with no program, the operands themselves.

    It syncs only if an operand is on a GPU.
    """
    operands = to_host(operands)
    return program.run(operands, sizes) if program else operands


register(on_host, has_host_results=True)


class HostValues:
    """Finds the values that the host can compute from the batch and constants, and builds ops to do so.

    `ports` collects the inputs that the program must gain for those ops.
    """

    def __init__(self, step: Program, makers: Mapping[Value, Op], mesh: Mesh) -> None:
        self._makers, self._mesh = makers, mesh
        self._symbols = (*step.sizes, *map(coordinate_symbol, mesh.axes))
        self._sources = {
            port.value: port
            for port in step.ports(Role.BATCH, Role.CONSTANT)
            if port.value.ndim <= 2 or not port.value.dtype.is_floating_point
        }
        self.ports: dict[Value, Port] = {}  # The port for the host's copy of each input.
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Value, int | None] = {}

    def number(self, value: Value) -> int | None:
        """Returns a value number, or None if the host cannot compute the value.

        Values that the same ops compute from the same inputs, as recomputed ones are, get the same number.
        """
        if value not in self._known:
            how = value if value in self._sources else self._how_made(value)
            self._known[value] = None if how is None else self._numbers.setdefault(how, len(self._numbers))
        return self._known[value]

    def _how_made(self, value: Value) -> Hashable:
        """Returns a key for the op and the operands that make a value, or None if the host cannot."""
        op = self._makers.get(value)
        if op is None or not _suits_host(op) or any(self.number(x) is None for x in op.inputs):
            return None
        args = map_leaves(
            lambda x: (Value, self.number(x)) if type(x) is Value else x, tuple(op.args.items())
        )
        return op.target, args, op.slots, op.outputs.index(value), value.token

    def op_for(self, values: Sequence[Value], module: str) -> Op:
        """Returns an op that computes these values on the host, from ports alone. Each needs a `number`."""
        inputs: dict[Value, None] = {}
        ops: dict[Op, None] = {}

        def visit(value: Value) -> None:
            if value in self._sources:
                inputs[value] = None
            elif (op := self._makers[value]) not in ops:
                for operand in op.inputs:
                    visit(operand)
                ops[op] = None

        for value in values:
            visit(value)
        for value in inputs:
            self.ports.setdefault(value, Port(Role.HOST, self._sources[value].key, value.twin()))
        args: dict[str, Any] = {
            "operands": tuple(self.ports[value].value for value in inputs),
            "program": HostProgram(tuple(inputs), tuple(ops), tuple(values), self._mesh, self._symbols),
            "sizes": self._symbols,
        }
        return replace(copy_to_host(values, module), args=args)


def copy_to_host(values: Sequence[Value], module: str) -> Op:
    """Returns an op that copies these values from the device. It syncs, so `HostValues.op_for` is better."""
    twins = tuple(Value(x.shape, x.dtype, x.layout or Layout.replicated(x.ndim)) for x in values)
    return Op(on_host, {"operands": tuple(values)}, twins, module, tuple(range(len(twins))))


def _suits_host(op: Op) -> bool:
    """Whether the host gets exactly the device's result. Float arithmetic may round differently."""
    is_aten = isinstance(op.target, OpOverload) and op.target.namespace == "aten"
    if op.draws or not (is_aten or op.target in (Reshard.SLICE, cast, index, index_put)):
        return False
    is_exact = op.target is torch.ops.aten.full.default or is_relabelling(op)
    return is_exact or not any(value.dtype.is_floating_point for value in op.outputs)
