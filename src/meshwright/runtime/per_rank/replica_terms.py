"""Reads and rewrites the part of a per-rank program that lies between replicas."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from meshwright.errors import PlanError
from meshwright.ir.analysis import Flow, is_collective, is_relabelling
from meshwright.ir.mesh import Mesh
from meshwright.ir.primitives import replica_term
from meshwright.ir.program import Control, Op, Port, Program, Reshard, Role, Value, live_ops

aten = torch.ops.aten


def _terms_of(gradient: Value, flow: Flow) -> list[Op]:
    """Returns the `replica_term` ops from which a gradient is reduced. A batch's gradient has none."""
    op = flow.maker.get(gradient)
    if op is None or op.target is replica_term:
        return [op] if op else []
    if op.target is aten.add.Tensor:
        return [term for value in op.inputs for term in _terms_of(value, flow)]
    is_bucket = isinstance(op.target, Reshard | Control)
    return _terms_of(op.inputs[op.outputs.index(gradient) if is_bucket else 0], flow)


def _weight_terms(program: Program) -> dict[Port, list[Op]]:
    if not any(op.target is replica_term for op in program.backward):
        return {}
    flow, weights = Flow(program), {port.name for port in program.ports(Role.PARAMETER)}
    return {
        port: _terms_of(port.value, flow) for port in program.ports(Role.GRADIENT) if port.name in weights
    }


def with_named_terms(program: Program) -> Program:
    """Returns the program with each `replica_term` told whose gradient it is. Equal blocks had shared one."""
    named = {op: op.with_args(name=port.name) for port, ops in _weight_terms(program).items() for op in ops}
    return replace(program, backward=tuple(named.get(op, op) for op in program.backward))


def without_reduction(program: Program) -> Program:
    """Returns the program with this replica's own terms in place of the weights' gradients."""
    backward, outputs = list(program.backward), {port: port for port in program.outputs}
    for port, (first, *others) in _weight_terms(program).items():
        total = first["x"]
        for op in others:
            backward.append(
                Op(aten.add.Tensor, {"self": total, "other": op["x"], "alpha": 1}, (total.twin(),))
            )
            total = backward[-1].output
        outputs[port] = replace(port, value=total)
    live = live_ops(backward, {port.value for port in outputs.values()})
    return replace(program, backward=live, outputs=tuple(outputs.values()))


def check_batches_stay_apart(program: Program, mesh: Mesh) -> None:
    """Raises if anything but a weight's gradient takes one replica's values to another, as a pass might."""
    private = {
        port.value for port in program.inputs if port.role in (Role.BATCH, Role.COTANGENT, Role.RECEIVED)
    }
    for op in program.ops:
        if op.target is replica_term or private.isdisjoint(op.inputs):
            continue
        if is_collective(op) and not set(op["axes"]).isdisjoint(mesh.replica_axes):
            raise PlanError(
                f"The step has {op.name} of activations over {' and '.join(op['axes'])}. Under per_rank=True "
                "those ranks run different batches. Drop the pass that added it."
            )
        private.update(op.outputs)


def between_replicas(program: Program, mesh: Mesh) -> Iterator[Any]:
    """Yields the starts of collectives between replicas, with the weights in them, and the waits for them."""
    names = {port.value: port.name for port in program.ports(Role.PARAMETER)}
    started: dict[Value, int] = {}
    for op in program.ops:
        if op.target is replica_term:
            names[op.output] = op["name"]
        elif isinstance(op.target, Reshard | Control):
            names.update((new, names[old]) for old, new in zip(op.inputs, op.outputs) if old in names)
        elif op.inputs and op.inputs[0] in names and is_relabelling(op):
            names.update(dict.fromkeys(op.outputs, names[op.inputs[0]]))
        if is_collective(op) and not set(op["axes"]).isdisjoint(mesh.replica_axes):
            started[op.output] = len(started)
            members = [
                (names.get(x), x.shape, x.layout, y.layout, y.dtype) for x, y in zip(op.inputs, op.outputs)
            ]
            yield op.name, op["axes"], op.is_async, members
        elif op.target is Control.WAIT and op.inputs[0] in started:
            yield started[op.inputs[0]]
