"""Cuts a flat rank program into one program for each stage, with ports for the values that cross."""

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


def cut(flow: Dataflow, stage_of: Mapping[Op, int], pp_ranks: tuple[int, ...], mesh: Mesh) -> list[Program]:
    """Returns the program of each stage, given the stage of each op and the pp rank of each stage.

    `mesh` has the ranks of a stage that run one batch. A stage's inputs include only the parameters that it
    must hold. Where several stages read a parameter, each returns its own term of the gradient.
    """
    program = flow.program
    places = {op: frozenset([stage]) for op, stage in stage_of.items()}
    for op in _gradient_sums(flow):
        if len(terms := frozenset().union(*(places[flow.maker[value]] for value in op.inputs))) > 1:
            places[op] = terms
    stages = [_StageBuilder(number, flow, places) for number in range(len(pp_ranks))]
    for op, where in places.items():
        for number in where:
            stages[number].own.add(op)
    first_reader: dict[str, int] = {}
    for op in flow.forward:
        for name in flow.parameters(op):
            first_reader.setdefault(name, stage_of[op])
    for port in program.outputs:
        if port.value in flow.on_one_stage:
            makers = places[flow.maker[port.value]]
        else:  # Any stage can rebuild it. That is left to its weight's first reader, or to the last stage.
            name = flow.weights.get(port.value, port.name)
            makers = frozenset([first_reader.get(name, len(pp_ranks) - 1)])
        for number in makers:
            stages[number].outputs.append(port)
    last_only = AccumulationPhases(program).last_only
    for stage in stages:
        for value in stage.foreign_values():
            route = StageRoute(stage_of[flow.maker[value]], stage.number, value in last_only)
            name = f"{route.source}-{route.target}-{len(stage.received)}"
            stages[route.source].outputs.append(Port(Role.SENT, name, value, route))
            is_remote = pp_ranks[route.source] != pp_ranks[route.target]
            stage.receive(Port(Role.RECEIVED, name, value, route), mesh, is_remote)
    return [stage.program() for stage in stages]


def _gradient_sums(flow: Dataflow) -> list[Op]:
    """Returns the linear ops that only finish parameters' gradients.

    Since they are linear, each stage can apply them to its own term of a tied weight's gradient.
    """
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


class _StageBuilder:
    """Collects the ops and the ports of one stage. `places` are the stages on which each op runs."""

    def __init__(self, number: int, flow: Dataflow, places: Mapping[Op, frozenset[int]]) -> None:
        self.number, self._flow, self._places = number, flow, places
        self.own: set[Op] = set()
        self.outputs: list[Port] = []
        self.received: list[Port] = []
        self._arrivals: dict[bool, list[Op]] = defaultdict(list)  # By whether they come in backward.

    def _is_here(self, value: Value) -> bool:
        return value not in self._flow.on_one_stage or self._flow.maker[value] in self.own

    def foreign_values(self) -> list[Value]:
        """Returns the values that this stage reads and another stage makes."""
        ops = (op for op in self._in_order(self.own) if len(self._places[op]) == 1)
        return list(dict.fromkeys(value for op in ops for value in op.inputs if not self._is_here(value)))

    def _in_order(self, ops: Iterable[Op]) -> list[Op]:
        return sorted(ops, key=self._flow.position.__getitem__)

    def receive(self, port: Port, mesh: Mesh, is_remote: bool) -> None:
        """Adds a port by which a value comes from another stage.

        If that stage is on another pp rank (`is_remote`), each replica of the value receives a part and they
        all-gather it. So each byte crosses between the two meshes only once.
        """
        value, readers = port.value, self.own.intersection(self._flow.readers[port.value])
        reader = self._in_order(readers)[0]
        if is_remote and len(readers) == 1 and reader.target in (Reshard.SLICE, Reshard.ALL_TO_ALL):
            self.own.remove(reader)  # The message itself changes the layout.
            value = reader.output
        transit = spread(value.layout, value.shape, mesh) if is_remote else value.layout
        if transit != value.layout:
            axes = tuple(axis for axis in mesh.axes if axis in transit.axes - value.layout.axes)
            args = {"x": replace(value, layout=transit), "axes": axes}
            self._arrivals[port.is_backward].append(Op(Reshard.ALL_GATHER, args, (value,), reader.module))
            value = self._arrivals[port.is_backward][-1].inputs[0]
        self.received.append(replace(port, value=value))

    def program(self) -> Program:
        """Returns the stage's program. An addition whose other term is on another stage is dropped."""
        flow, uncut = self._flow, self._flow.program
        same: dict[Value, Value] = {}
        phases: dict[bool, list[Op]] = {False: [], True: []}
        for op in self._in_order(self.own | self._rebuilt()):
            present = [value for value in op.inputs if self._is_here(value)]
            if len(self._places.get(op, ())) > 1 and len(present) < len(op.inputs):
                same[op.output] = same.get(present[0], present[0])
            else:
                phases[flow.position[op] >= len(uncut.forward)].append(substituted(op, same))
        outputs = tuple(replace(port, value=same.get(port.value, port.value)) for port in self.outputs)
        needed = {port.value for port in outputs}
        backward = live_ops(self._arrivals[True] + phases[True], needed)
        forward = live_ops(self._arrivals[False] + phases[False], needed)
        written = {port.name for port in outputs if port.role in (Role.GRADIENT, Role.UPDATE)}
        inputs = [port for port in uncut.inputs if port.value in needed or port.key in written]
        return Program((*inputs, *self.received), forward, backward, outputs, uncut.sizes)

    def _rebuilt(self) -> set[Op]:
        """Returns the ops that belong to no one stage and whose results this stage needs."""
        flow, found = self._flow, set()
        wanted = [*(value for op in self.own for value in op.inputs), *(port.value for port in self.outputs)]
        while wanted:
            value = wanted.pop()
            if value not in flow.on_one_stage and (op := flow.maker.get(value)) and op not in found:
                found.add(op)
                wanted += op.inputs
        return found


def spread(layout: Layout, shape: Shape, mesh: Mesh) -> Layout:
    """Returns the layout with its longest unsharded dim sharded over all the axes that replicate it."""
    idle = [axis for axis in mesh.axes if axis not in layout.axes]
    unsharded = [dim for dim, cuts in enumerate(layout.dims) if not cuts]
    if not unsharded:
        return layout
    dim = max(
        unsharded,
        key=lambda dim: (isinstance(shape[dim], int) and shape[dim] >= len(mesh), magnitude(shape[dim])),
    )
    cuts = cuts_over(idle, 1, shape[dim], mesh)
    return replace(layout, dims=(*layout.dims[:dim], cuts, *layout.dims[dim + 1 :]))
