"""Cuts a flat rank program into one for each stage, with ports for the values that cross."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from meshwright.ir.accumulation import AccumulationPhases
from meshwright.ir.analysis import carries_gradient
from meshwright.ir.layout import Layout, cuts_over
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op, Port, Program, Reshard, Role, StageRoute, Value, live_ops
from meshwright.ir.rewrite import substituted
from meshwright.ir.sizes import Shape, magnitude
from meshwright.pipeline.dataflow import Dataflow

aten = torch.ops.aten


def cut(flow: Dataflow, stage_of: Mapping[Op, int], homes: tuple[int, ...], mesh: Mesh) -> list[Program]:
    """`mesh` is that of one stage. A stage's inputs include only the parameters that it must hold.

    Where several stages read a parameter, each returns its own term of the gradient.
    """
    program = flow.program
    places = {op: frozenset([stage]) for op, stage in stage_of.items()}
    for op in _gradient_sums(flow):
        if len(terms := frozenset().union(*(places[flow.maker[value]] for value in op.inputs))) > 1:
            places[op] = terms
    stages = [_Stage(number, flow, places) for number in range(len(homes))]
    for op, where in places.items():
        for number in where:
            stages[number].own.add(op)
    first_reader: dict[str, int] = {}
    for op in flow.forward:
        for name in flow.parameters(op):
            first_reader.setdefault(name, stage_of[op])
    for port in program.outputs:
        rebuilt_on = first_reader.get(flow.weights.get(port.value, port.name), len(homes) - 1)
        for number in places[flow.maker[port.value]] if port.value in flow.on_one_stage else [rebuilt_on]:
            stages[number].outputs.append(port)
    late = AccumulationPhases(program).last_only
    for stage in stages:
        for value in stage.foreign_values():
            route = StageRoute(stage_of[flow.maker[value]], stage.number, value in late)
            name = f"{route.source}-{route.target}-{len(stage.received)}"
            stages[route.source].outputs.append(Port(Role.SENT, name, value, route))
            stage.receive(
                Port(Role.RECEIVED, name, value, route), mesh, homes[route.source] != homes[route.target]
            )
    return [stage.program() for stage in stages]


def _gradient_sums(flow: Dataflow) -> list[Op]:
    """The linear ops that only finish parameters' gradients, which each stage can apply to its own term."""
    parameters = set(flow.weights.values())
    others = {
        port.value for port in flow.program.outputs if not (port.is_backward and port.name in parameters)
    }
    sums: dict[Op, None] = {}
    for op in reversed(flow.backward):
        if op.target is aten.add.Tensor:
            types = {(value.shape, value.dtype, value.layout) for value in (*op.inputs, op.output)}
            is_linear = len(op.inputs) == 2 and len(types) == 1 and op.args.get("alpha", 1) == 1
        else:
            is_linear = len(op.inputs) == 1 and carries_gradient(op)
        if (
            is_linear
            and flow.on_one_stage.issuperset(op.inputs)
            and others.isdisjoint(op.outputs)
            and all(reader in sums for value in op.outputs for reader in flow.readers[value])
        ):
            sums[op] = None
    return list(reversed(sums))


class _Stage:
    def __init__(self, number: int, flow: Dataflow, places: Mapping[Op, frozenset[int]]) -> None:
        self.number, self._flow, self._places = number, flow, places
        self.own: set[Op] = set()
        self.outputs: list[Port] = []
        self.received: list[Port] = []
        self._arrivals: dict[bool, list[Op]] = defaultdict(list)  # By whether they come in backward.

    def _is_here(self, value: Value) -> bool:
        return value not in self._flow.on_one_stage or self._flow.maker[value] in self.own

    def foreign_values(self) -> list[Value]:
        whole = (op for op in self._in_order(self.own) if len(self._places[op]) == 1)
        return list(dict.fromkeys(value for op in whole for value in op.inputs if not self._is_here(value)))

    def _in_order(self, ops: Iterable[Op]) -> list[Op]:
        return sorted(ops, key=self._flow.position.__getitem__)

    def receive(self, port: Port, mesh: Mesh, is_far: bool) -> None:
        """Replicas each receive a part and gather the rest, so that a byte crosses between meshes once."""
        value, readers = port.value, self.own.intersection(self._flow.readers[port.value])
        reader = self._in_order(readers)[0]
        if is_far and len(readers) == 1 and reader.target in (Reshard.SLICE, Reshard.ALL_TO_ALL):
            self.own.remove(reader)  # The message itself changes the layout.
            value = reader.output
        transit = spread(value.layout, value.shape, mesh) if is_far else value.layout
        if transit != value.layout:
            axes = tuple(axis for axis in mesh.axes if axis in transit.axes - value.layout.axes)
            args = {"x": replace(value, layout=transit), "axes": axes}
            self._arrivals[port.is_backward].append(Op(Reshard.ALL_GATHER, args, (value,), reader.module))
            value = self._arrivals[port.is_backward][-1].inputs[0]
        self.received.append(replace(port, value=value))

    def program(self) -> Program:
        flow, whole = self._flow, self._flow.program
        same: dict[Value, Value] = {}
        phases: dict[bool, list[Op]] = {False: [], True: []}
        for op in self._in_order(self.own | self._rebuilt()):
            present = [value for value in op.inputs if self._is_here(value)]
            if len(self._places.get(op, ())) > 1 and len(present) < len(op.inputs):
                same[op.output] = same.get(present[0], present[0])
            else:
                phases[flow.position[op] >= len(whole.forward)].append(substituted(op, same))
        outputs = tuple(replace(port, value=same.get(port.value, port.value)) for port in self.outputs)
        needed = {port.value for port in outputs}
        backward = live_ops(self._arrivals[True] + phases[True], needed)
        forward = live_ops(self._arrivals[False] + phases[False], needed)
        written = {port.name for port in outputs if port.role in (Role.GRADIENT, Role.UPDATE)}
        inputs = [port for port in whole.inputs if port.value in needed or port.key in written]
        return Program((*inputs, *self.received), forward, backward, outputs, whole.sizes)

    def _rebuilt(self) -> set[Op]:
        flow, found = self._flow, set()
        wanted = [*(value for op in self.own for value in op.inputs), *(port.value for port in self.outputs)]
        while wanted:
            value = wanted.pop()
            if value not in flow.on_one_stage and (op := flow.maker.get(value)) and op not in found:
                found.add(op)
                wanted += op.inputs
        return found


def spread(layout: Layout, shape: Shape, mesh: Mesh) -> Layout:
    """The layout, with the axes along which it is replicated on its longest whole dim."""
    idle = [axis for axis in mesh.axes if axis not in layout.axes]
    whole = [dim for dim, cuts in enumerate(layout.dims) if not cuts]
    if not whole:
        return layout
    dim = max(
        whole,
        key=lambda dim: (isinstance(shape[dim], int) and shape[dim] >= len(mesh), magnitude(shape[dim])),
    )
    cuts = cuts_over(idle, 1, shape[dim], mesh)
    return replace(layout, dims=(*layout.dims[:dim], cuts, *layout.dims[dim + 1 :]))
