"""Prunes backward for a call in which only some of the outputs were used."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch

from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Control, Op, Program, Reshard, Symbolic, Value, live_ops
from meshwright.ir.region import Region
from meshwright.ir.row_loop import PortKind, RowLoop


def with_only_cotangents(program: Program, used: Collection[str], mesh: Mesh) -> Program:
    """Returns the program with a backward that takes only the cotangents of the outputs named in `used`.

    Gradients are linear in the cotangents, so a value that depends only on unused ones is zero, and is not
    computed. A gradient that is zero for this reason is left out, as autograd leaves it `None`. In a stage,
    `used` also names the gradients that it receives.
    """
    live = {port.value for port in program.inputs if port.is_backward and port.name in used}
    zero = {port.value for port in program.inputs if port.is_backward} - live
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

    A bucket or an fx region gives one pair for each member, since its members may be independent. A chunked
    loss gives one for each result.
    """
    if isinstance(op.target, Reshard | Control):
        yield from zip(zip(op.inputs), zip(op.outputs))
    elif isinstance(op.target, RowLoop):
        body = op.target.body
        ports = [port for port in body.inputs if port.name in (PortKind.ROWS, PortKind.SHARED)]
        members = [member for inner in body.forward for member in _members(inner)]
        for slot, result in zip(op.slots or (), op.outputs):
            live_ops(members, needed := {body.outputs[slot].value})
            read = [operand for port, operand in zip(ports, op["operands"]) if port.value in needed]
            yield (*op["xs"], *op["weights"], *read), (result,)
    else:
        for member in _members(op):
            yield member.inputs, member.outputs


def _members(op: Op) -> Sequence[Op]:
    return op.target.ops if isinstance(op.target, Region) else (op,)


def _zeros(like: Value, mesh: Mesh, ops: list[Op]) -> Value:
    """Appends to `ops` an op that makes zeros like this value, and returns its result."""
    size = like.layout.local_shape(like.shape, mesh) if like.layout else like.shape
    args = {"size": size, "fill_value": 0, "dtype": like.dtype}
    ops.append(Op(torch.ops.aten.full.default, {**args, "device": Symbolic.DEVICE}, (like.twin(),)))
    return ops[-1].output
