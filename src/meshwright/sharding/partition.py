"""Partitioning: rewrites a one-device program into the one that every rank runs on its own shards."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from meshwright.errors import HintError
from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.primitives import constrain, replica_term, store
from meshwright.ir.program import Function, Op, Program, Role, Symbolic, Value
from meshwright.rules.strategy import layouts_under, local_op
from meshwright.sharding.completion import Sharding
from meshwright.sharding.graph import EXIT, Node, ShardingGraph
from meshwright.sharding.reshard import Hop
from meshwright.sharding.storage import replica_layout

Router = Callable[[Value, Layout], list[Hop]]


def partition(
    program: Program, graph: ShardingGraph, sharding: Sharding, mesh: Mesh, router: Router
) -> Program:
    """Returns the rank program: each op on local shards, with a reshard wherever two layouts differ.

    `program` is the graph's own program, or its skeleton.
    """
    replicas = mesh.replica_axes if graph.private_axes else ()

    @functools.cache
    def typed(tensor: Value) -> Value:
        return Value(tensor.shape, tensor.dtype, sharding.layouts[tensor])

    def held(value: Value) -> Value:
        return typed(graph.tensor(value)).twin()

    def write_function(function: Function) -> Function:
        writer = _FunctionBuilder(router, {value: held(value) for value in function.inputs})
        inputs = tuple(writer.values.values())
        for node in graph.bodies[function]:
            layouts = [held(value).layout for value in node.op.outputs]
            if replicas and _is_gradient_of_weight(node, graph):
                _write_replica_term(writer, node.op, layouts[0], replicas)
            else:
                _write_node(writer, node, sharding, mesh, layouts, replicas)
        outputs = tuple(writer.values[value] for value in graph.exits(function))
        return Function(function.name, inputs, tuple(writer.ops), outputs)

    functions = {function: write_function(function) for function in graph.bodies}
    main = _FunctionBuilder(router, {port.value: held(port.value) for port in program.inputs})
    inputs = tuple(replace(port, value=main.values[port.value]) for port in program.inputs)

    def write_calls(calls: tuple[Op, ...]) -> None:
        for call in calls:
            results = tuple(map(held, call.outputs))
            arguments = [main.values[value] for value in call.inputs]
            main.ops.append(call.with_inputs(arguments, target=functions[call.target], outputs=results))
            main.values.update(zip(call.outputs, results))

    write_calls(program.forward)
    made = {port: main.values[port.value] for port in program.ports(Role.OUTPUT)}
    returned = {port: main.laid_out(x, graph.output_layout(x.layout), "") for port, x in made.items()}
    count = len(main.ops)
    write_calls(program.backward)
    outputs = tuple(
        replace(port, value=returned.get(port) or main.values[port.value]) for port in program.outputs
    )
    return Program(inputs, tuple(main.ops[:count]), tuple(main.ops[count:]), outputs, program.sizes)


class _FunctionBuilder:
    """Collects the ops of one function. A value is resharded once for all the ops that need that layout."""

    def __init__(self, router: Router, values: dict[Value, Value]) -> None:
        self.ops: list[Op] = []
        self.values = values
        self.partial_sources: dict[Value, str] = {}  # The module that made a value partial.
        self._router = router
        self._copies: dict[tuple[Value, Layout], Value] = {}

    def laid_out(self, value: Value, layout: Layout, module: str) -> Value:
        """Returns the value in a layout, adding the collectives that this takes.

        They are attributed to `module` or, for a partial value, to the module that made it partial.
        """
        current, module = value, self.partial_sources.get(value, module)
        for hop in self._router(value, layout) if value.layout != layout else ():
            if (value, hop.target) not in self._copies:
                self._copies[value, hop.target] = result = value.with_layout(hop.target)
                self.ops.append(Op(hop.kind, {"x": current, "axes": hop.axes}, (result,), module))
            current = self._copies[value, hop.target]
        return current

    def contiguous(self, value: Value, module: str) -> Value:
        self.ops.append(Op(torch.ops.aten.contiguous.default, {"self": value}, (value.twin(),), module))
        return self.ops[-1].output


def _is_gradient_of_weight(node: Node, graph: ShardingGraph) -> bool:
    if node.op.target is not store or node.is_forward:
        return False
    return graph.ports[graph.tensor(node.op["like"])].role is Role.PARAMETER


def _write_replica_term(writer: _FunctionBuilder, op: Op, stored: Layout, replicas: tuple[str, ...]) -> None:
    """Appends the ops that finish one replica's gradient, and then add up those of all replicas."""
    own = writer.laid_out(writer.values[op["x"]], replica_layout(stored), op.module)
    term = own.with_layout(own.layout.with_partial((axis, "sum") for axis in replicas))
    writer.ops.append(Op(replica_term, {"x": own, "rank": Symbolic.RANK}, (term,), op.module))
    writer.values[op.output] = writer.laid_out(term, stored, op.module)


def _write_node(
    writer: _FunctionBuilder,
    node: Node,
    sharding: Sharding,
    mesh: Mesh,
    held: list[Layout],
    replicas: tuple[str, ...],
) -> None:
    """Appends one op's local form, with reshards of its inputs, and of its outputs to `held`."""
    op, rule, strategy = node.op, node.rule, sharding.strategies[node]
    if op.target in (EXIT, constrain, store):
        writer.values[op.output] = writer.laid_out(writer.values[op["x"]], held[0], op.module)
        return
    taken, given = layouts_under(op, rule, strategy, mesh)
    if replicas and any(not layout.axes.isdisjoint(replicas) for layout in (*taken, *given)):
        raise HintError(
            f"{op.name} in {op.module or 'the model'} is asked to be split along {' or '.join(replicas)}. "
            "Under per_rank=True those ranks run different batches, so name another axis."
        )
    operands = [
        writer.laid_out(writer.values[value], layout, op.module) for value, layout in zip(op.inputs, taken)
    ]
    if rule.dense or op.draws:  # Random numbers land in memory order.
        operands = [writer.contiguous(value, op.module) for value in operands]
    results = tuple(v.with_layout(layout) for v, layout in zip(op.outputs, given))
    writer.ops.append(local_op(op.with_inputs(operands, outputs=results), strategy, mesh))
    source = next(
        (writer.partial_sources[v] for v in operands if v.layout.partial and v in writer.partial_sources),
        op.module,
    )
    for value, result, layout in zip(op.outputs, results, held):
        if result.layout.partial:
            writer.partial_sources[result] = source
        writer.values[value] = writer.laid_out(result, layout, op.module)
