"""Prunes backward for a call in which only some of the outputs were used."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch

from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Control, Op, Program, Reshard, Role, Symbolic, Value, live_ops
from meshwright.ir.region import Region


def with_only_cotangents(program: Program, used: Collection[str], mesh: Mesh) -> Program:
    """Returns the program with a backward that takes only the cotangents of the outputs named in `used`.

    Gradients are linear in the cotangents, so a value that depends only on unused ones is zero, and is not
    computed. A gradient that is zero for this reason is left out, as autograd leaves it `None`.
    """
    live = {port.value for port in program.ports(Role.COTANGENT) if port.name in used}
    zero = {port.value for port in program.ports(Role.COTANGENT)} - live
    removed = set(zero)
    ops: list[Op] = []
    for op in program.backward:
        for read, made in _dependencies(op):
            if not live.isdisjoint(read):
                live.update(made)
            elif not zero.isdisjoint(read):
                zero.update(made)
        if zero.issuperset(op.outputs):
            removed.update(op.outputs)
        else:
            operands = [_zeros(value, mesh, ops) if value in removed else value for value in op.inputs]
            ops.append(op if removed.isdisjoint(op.inputs) else op.with_inputs(operands))
    outputs = tuple(port for port in program.outputs if port.value not in zero)
    inputs = tuple(port for port in program.inputs if port.value not in zero)
    return replace(
        program, inputs=inputs, backward=live_ops(ops, {port.value for port in outputs}), outputs=outputs
    )


def _dependencies(op: Op) -> Iterator[tuple[Sequence[Value], Sequence[Value]]]:
    """Yields pairs of operands and the results that depend on them.

    A bucket or an fx region gives one pair for each member, since its members may be independent.
    """
    if isinstance(op.target, Reshard | Control):
        yield from zip(zip(op.inputs), zip(op.outputs))
    else:
        for member in op.target.ops if isinstance(op.target, Region) else (op,):
            yield member.inputs, member.outputs


def _zeros(like: Value, mesh: Mesh, ops: list[Op]) -> Value:
    """Appends to `ops` an op that makes zeros like this value, and returns its result."""
    size = like.layout.local_shape(like.shape, mesh) if like.layout else like.shape
    args = {"size": size, "fill_value": 0, "dtype": like.dtype}
    ops.append(Op(torch.ops.aten.full.default, {**args, "device": Symbolic.DEVICE}, (like.twin(),)))
    return ops[-1].output
