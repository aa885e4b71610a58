"""Runs an op shard by shard under a strategy, and compares the result with the whole op's."""

import functools
import itertools
from dataclasses import dataclass, replace

import torch
from torch import nn

from meshwright.capture.batch import Batch
from meshwright.capture.graph import run_op
from meshwright.capture.trace import Request, capture
from meshwright.ir.layout import cuts_over
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op, Program, Role, Symbolic, Value, map_leaves
from meshwright.ir.sizes import coordinate_symbol, evaluate, evaluate_shape
from meshwright.rules.registry import rule_for
from meshwright.rules.strategy import Strategy, input_layouts, local_op, output_layouts, strategies, with_cut
from meshwright.runtime.rank import neutral
from meshwright.runtime.regions import own_part
from meshwright.torch_internals import schema

CPU = torch.device("cpu")
COMBINE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
MESHES = (Mesh(a=2), Mesh(a=4), Mesh(a=2, b=3))


class Holder(nn.Module):
    """Keeps a function's operands as state, so that their sizes are plain numbers."""

    def __init__(self, function, operands):
        super().__init__()
        self.function, self.count = function, len(operands)
        for position, operand in enumerate(operands):
            if operand.is_floating_point():
                self.register_parameter(f"x{position}", nn.Parameter(operand))
            else:
                self.register_buffer(f"x{position}", operand)

    def forward(self):
        return self.function(*(getattr(self, f"x{position}") for position in range(self.count)))


@dataclass
class Recording:
    """A function's program, and the contents of all its values on one device."""

    program: Program
    operands: list[Value | None]
    contents: dict[Value, torch.Tensor]


def record(function, *operands, training=True):
    model = Holder(function, operands)
    trace = capture(model, Batch.of_example(model, ()), Request(training=training))
    program, given = trace.program, {f"x{position}": x for position, x in enumerate(operands)}
    contents = {}
    for port in program.inputs:
        if port.role is Role.COTANGENT:
            contents[port.value] = torch.randn(port.value.shape, dtype=port.value.dtype)
        else:
            contents[port.value] = (trace.constants if port.role is Role.CONSTANT else given)[port.name]
    for op in program.ops:
        contents.update(zip(op.outputs, run(op, [contents[value] for value in op.inputs], {})))
    ports = {port.name: port.value for port in program.inputs}
    return Recording(program, [ports.get(name) for name in given], contents)


def record_call(target, *arguments):
    """One call of an ATen op, as it stands."""
    contents = {}

    def stand_in(leaf):
        if isinstance(leaf, torch.Tensor):
            contents[value := Value(tuple(leaf.shape), leaf.dtype)] = leaf
            return value
        return leaf

    args = {name: map_leaves(stand_in, given) for name, given in schema(target).bind(arguments, {}).items()}
    op = Op(target, args, (stand_in(target(*arguments)),))
    return Recording(Program((), (op,), (), (), {}), list(op.inputs), contents)


def run(op, operands, bindings):
    remaining = dict(zip(op.inputs, operands))

    def argument(leaf):
        if isinstance(leaf, Value):
            return remaining[leaf]
        return CPU if leaf is Symbolic.DEVICE else evaluate(leaf, bindings)

    return run_op(op, argument)


def blocked_strategies(rule, mesh):
    """Cuts of one digit of a factor, as fused QKV and whole heads make them."""
    for factor in rule.free:
        size = rule.sizes[factor]
        for blocks, extent in itertools.product((1, 2, 3), (2, 3, 5)):
            if size % (blocks * extent) == 0 and extent != size:
                (cut,) = cuts_over(mesh.axes[:1], blocks, extent, mesh)
                if strategy := with_cut(rule, Strategy(), factor, cut, mesh):
                    yield strategy


def check_every_strategy(op, contents):
    rule = rule_for(op)
    for mesh in MESHES:
        blocked = blocked_strategies(rule, mesh) if mesh is MESHES[0] else ()
        for strategy in dict.fromkeys([*strategies(rule, mesh), *blocked]):
            if strategy.axes:
                check_strategy(op, contents, strategy, mesh)


def check_strategy(op, contents, strategy, mesh):
    rule = rule_for(op)
    taken, given = input_layouts(rule, strategy), output_layouts(rule, strategy)
    where = f"{op.name} on {mesh}: " + " ".join(
        layout.describe(value.shape) for value, layout in zip(op.inputs + op.outputs, taken + given)
    )
    for layout in taken + given:
        assert len(layout.axes) == len(layout.cut_axes) + len(layout.partial), f"an axis used twice: {where}"
    wholes = [contents[value] for value in op.inputs]
    operands = [distribute(whole, layout, mesh) for whole, layout in zip(wholes, taken)]
    # An op may read one value twice, in two layouts.
    placed = op.with_inputs([replace(value, layout=layout) for value, layout in zip(op.inputs, taken)])
    local = local_op(placed, strategy, mesh)
    rule_for(local)  # The cost model asks for this, and the arguments are no longer the whole op's.
    results = {}
    for rank in mesh:
        shards = {value: shards[rank] for value, shards in zip(placed.inputs, operands)}
        results[rank] = _run_on_rank(local, rule, shards, given, mesh, rank)
    is_chance = op.draws and not torch.equal(run(op, wholes, {})[0], contents[op.output])
    for position, (value, layout) in enumerate(zip(op.outputs, given)):
        shards = {rank: result[position] for rank, result in results.items()}
        for whole in collect(shards, value.shape, layout, mesh, where):
            assert whole.dtype == value.dtype, where
            assert is_chance or is_close(whole, contents[value]), where


def is_close(ours, theirs):
    tolerance = 1e-4 if theirs.dtype == torch.float32 else 1e-10
    return torch.allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


@functools.cache
def _bindings(mesh, rank):
    return {coordinate_symbol(axis): index for axis, index in mesh.coordinates(rank).items()}


def _run_on_rank(op, rule, shards, layouts, mesh, rank):
    bindings = _bindings(mesh, rank)
    if all(evaluate_shape(op.extents, bindings)):
        return run(op, [shards[v].contiguous() if rule.dense else shards[v] for v in op.inputs], bindings)
    return [
        neutral(evaluate_shape(layout.local_shape(v.shape, mesh), bindings), v.dtype, rule.reduction, CPU)
        for v, layout in zip(op.outputs, layouts)
    ]


@functools.cache
def _places(shape, layout, mesh):
    """Each rank's part, its position among the terms of a pending reduction, and which replica it is."""
    places = {}
    for rank in mesh:
        at = mesh.coordinates(rank)
        term = tuple(at[axis] for axis, _ in layout.partial)
        replica = tuple(at[axis] for axis in mesh.axes if axis not in layout.axes)
        places[rank] = own_part(shape, layout, mesh, rank, CPU, {}), term, replica
    return places


def distribute(whole, layout, mesh):
    """Each rank's shard. A pending reduction gets unlike terms, and odd ranks get reversed strides."""
    places = _places(tuple(whole.shape), layout, mesh)
    positions = list(dict.fromkeys(term for _, term, _ in places.values()))
    terms = dict(zip(positions, _terms(whole, len(positions), _reduction(layout))))
    shards = {}
    for rank, (part, term, _) in places.items():
        shard, backwards = terms[term][part.index], list(reversed(range(whole.ndim)))
        shards[rank] = shard.permute(backwards).contiguous().permute(backwards) if rank % 2 else shard
    return shards


def _reduction(layout):
    (kind,) = {kind for _, kind in layout.partial} or {"sum"}
    return kind


def _terms(whole, count, reduction):
    if count == 1:
        return [whole]
    if reduction == "sum" and whole.dtype != torch.bool:
        noise = [torch.randint(-3, 4, whole.shape).to(whole.dtype) for _ in range(count - 1)]
        return [*noise, whole - sum(noise)]
    winner = torch.randint(count, whole.shape)
    loser = torch.zeros_like(whole) if reduction == "sum" else whole + (1 if reduction == "min" else -1)
    return [torch.where(winner == term, whole, loser) for term in range(count)]


def collect(shards, shape, layout, mesh, where=""):
    """The whole tensor, as each set of replicas has it."""
    terms = {}
    for rank, (part, term, replica) in _places(shape, layout, mesh).items():
        assert shards[rank].shape == part.shape, f"rank {rank} has shape {shards[rank].shape}: {where}"
        terms.setdefault(replica, {}).setdefault(term, shards[rank].new_zeros(shape))[part.index] = shards[
            rank
        ]
    return [functools.reduce(COMBINE[_reduction(layout)], own.values()) for own in terms.values()]
