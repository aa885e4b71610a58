"""Backward for a caller who used only some of the outputs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch

from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Control, Op, Program, Reshard, Role, Symbolic, Value, live_ops
from meshwright.ir.region import Region


def with_only_cotangents(program: Program, used: Collection[str], mesh: Mesh) -> Program:
    """Gradients are linear in the cotangents, so whatever depends on unused ones alone is zero.

    A gradient that is zero for that reason is left out, as autograd leaves it `None`.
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
    """The members of a bucket, or of a region, may have nothing to do with one another."""
    if isinstance(op.target, Reshard | Control):
        yield from zip(zip(op.inputs), zip(op.outputs))
    else:
        for member in op.target.ops if isinstance(op.target, Region) else (op,):
            yield member.inputs, member.outputs


def _zeros(like: Value, mesh: Mesh, ops: list[Op]) -> Value:
    size = like.layout.local_shape(like.shape, mesh) if like.layout else like.shape
    args = {"size": size, "fill_value": 0, "dtype": like.dtype}
    ops.append(Op(torch.ops.aten.full.default, {**args, "device": Symbolic.DEVICE}, (like.twin(),)))
    return ops[-1].output
