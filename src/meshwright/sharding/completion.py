"""Completion: infers a strategy for every op and a layout for every value, from axes' roles and hints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from meshwright.cluster import Cluster
from meshwright.errors import MeshError
from meshwright.ir.layout import Layout, Spec, cuts_over
from meshwright.ir.mesh import BATCH_AXES, Mesh
from meshwright.ir.primitives import constrain, store
from meshwright.ir.program import Op, Role, Value
from meshwright.ir.sizes import Size
from meshwright.rules.rule import RuleKind
from meshwright.rules.strategy import Strategy, layouts_under, pass_partials
from meshwright.sharding.experts import expert_count, split_experts
from meshwright.sharding.granularity import best_granularity, hinted_layout
from meshwright.sharding.graph import EXIT, Node, ShardingGraph
from meshwright.sharding.propagation import Causes, Propagation
from meshwright.sharding.sequence import choose_cp_method, split_sequence
from meshwright.sharding.storage import storage_layout


@dataclass(frozen=True)
class Sharding:
    """The strategy of every op and the layout of every tensor.

    Where a value's layout differs from the one that an op gives or takes, partitioning inserts a reshard.
    """

    strategies: Mapping[Node, Strategy]
    layouts: Mapping[Value, Layout]  # By tensor. For the program's inputs, as they are stored.
    in_use: Mapping[str, Layout]  # The inputs' layouts in use, by key.
    causes: Causes = field(default_factory=dict)


def complete(
    graph: ShardingGraph,
    mesh: Mesh,
    hints: Mapping[str, Spec],
    rows: Size,
    stored: Mapping[str, Layout],
    cluster: Cluster,
    weight_axes: Sequence[str] = (),
    batch_axes: Sequence[str] = (),
) -> Sharding:
    """Returns the sharding that follows from the mesh's roles and the hints.

    `hints` and `stored` are keyed by input. `stored` fixes how parameters are stored, and one that it lacks
    is stored to suit its use. `rows` is the batch size. `weight_axes` split the matmuls' weights as `tp`
    does, and `batch_axes` split the batch as `dp` does.
    """
    propagation = Propagation(graph, mesh)
    propagation.replicated |= set(batch_axes)
    hinted = {graph.tensor(port.value): port for port in graph.program.inputs if port.key in hints}
    marks = [node.op for node in graph.nodes if node.op.target is constrain]
    for value in (*hinted, *(op.output for op in marks)):
        propagation.pin(value, Layout.replicated(value.ndim))

    # Weights go before activations, so that a sequence hint reshards around the matmuls, not the weights.
    for port in hinted.values():
        if port.role is not Role.BATCH:
            propagation.pin(port.value, hinted_layout(graph, port.value, hints[port.key], mesh))
            propagation.bind_users(port.value)
    if "ep" in mesh and mesh.size("ep") > 1 and graph.nodes:
        _check_has_experts(propagation, is_first=not stored)
        split_experts(propagation)
    _split_batch(propagation, rows, [a for a in (*BATCH_AXES, *batch_axes) if a not in graph.private_axes])
    propagation.run()
    if has_cp := "cp" in mesh and mesh.size("cp") > 1 and bool(graph.nodes):
        split_sequence(propagation, is_first=not stored)
    input_hints = [(port.value, hints[port.key]) for port in hinted.values() if port.role is Role.BATCH]
    activation_hints = [(op.output, op["spec"]) for op in marks]
    for value, spec in input_hints + activation_hints:
        propagation.pin(value, hinted_layout(graph, value, spec, mesh).without(graph.private_axes))
    propagation.run()
    for axis in weight_axes:
        _split_weights(propagation, axis)
    return _resolve_partials(propagation, stored, choose_cp_method(propagation, cluster) if has_cp else {})


def _check_has_experts(propagation: Propagation, is_first: bool) -> None:
    """Raises if `ep` has nothing to split. Steps after the first may skip the experts."""
    is_hinted = any("ep" in propagation.layout(tensor).axes for tensor in propagation.pinned)
    if is_first and not is_hinted and not expert_count(propagation.graph):
        raise MeshError(
            "The axis 'ep' splits experts, and the model has no experts module of transformers that can be "
            "split. Use dp or fsdp, or put 'ep' on the weights of your own experts with hints."
        )


def _split_batch(propagation: Propagation, rows: Size, axes: Sequence[str]) -> None:
    """Cuts dim 0 of every input that has the batch size there, along those of `axes` that the mesh has."""
    cuts = cuts_over([axis for axis in propagation.mesh.axes if axis in axes], 1, rows, propagation.mesh)
    for port in propagation.graph.program.ports(Role.BATCH):
        if port.value.shape[:1] == (rows,):
            propagation.offer(port.value, Layout((cuts, *Layout.replicated(port.value.ndim - 1).dims)))


def _split_weights(propagation: Propagation, axis: str) -> None:
    """Splits the matmuls' weights along an axis that no hint uses, as Megatron-LM does.

    Each matmul that the axis has not reached becomes column-parallel. Propagation then makes the matmul that
    reads its output row-parallel. Cuts that some op would have to gather are used only if there is no other.
    """
    graph, mesh = propagation.graph, propagation.mesh
    for is_last_resort in (False, True):
        if is_last_resort and any(axis in strategy.axes for strategy in propagation.strategies.values()):
            return
        for node in graph.nodes:
            if (
                not node.is_forward
                or node.rule.kind is not RuleKind.CONTRACTION
                or axis in propagation.strategies[node].axes
            ):
                continue
            weight, dims = node.slots[1]
            dim = next((dim for dim, factors in enumerate(dims) if "n" in factors), None)
            if dim is not None and all(isinstance(size, int) for size in weight.shape):
                granularity = best_granularity(graph, weight, dim, mesh.size(axis))
                if is_last_resort or not granularity.is_blocked:
                    cuts = cuts_over([axis], granularity.blocks, granularity.extent, mesh)
                    propagation.offer(
                        weight, Layout(tuple(cuts if d == dim else () for d in range(weight.ndim)))
                    )
                    propagation.run()


def _resolve_partials(
    propagation: Propagation, stored: Mapping[str, Layout], fixed: Mapping[Value, Layout]
) -> Sharding:
    """Decides, in program order, where each partial value is reduced and in which layout each value is held.

    A partial value passes through linear ops that do not make it larger, unless it has several readers.
    `fixed` gives layouts that are already decided.
    """
    graph = propagation.graph
    held = {tensor: propagation.layout(tensor) for tensor in graph.ports} | dict(fixed)
    storage = {}
    for tensor, port in graph.ports.items():
        if port.role is Role.PARAMETER:
            storage[tensor] = stored.get(port.key) or storage_layout(
                held[tensor], tensor.shape, propagation.mesh
            )
        elif port.role in (Role.BUFFER, Role.CONSTANT):
            storage[tensor] = Layout.replicated(tensor.ndim)
    in_use = {port.key: propagation.layout(port.value) for port in graph.program.inputs}
    strategies = {}
    owners: dict[Value, Strategy] = {}  # For each private value, the strategy that made it.
    for node in graph.nodes:
        op = node.op
        given = [held[graph.tensor(value)] for value in op.inputs]
        owner = next((owners[t] for t in map(graph.tensor, op.inputs) if t in owners), None)
        strategies[node] = (
            owner
            if owner and op.target is not EXIT
            else pass_partials(
                node.rule, propagation.strategies[node], given, partial(_is_no_larger, propagation, op)
            )
        )
        for position in (0,) if owner and op.target is EXIT else node.rule.private:
            owners[graph.tensor(op.outputs[position])] = owner or strategies[node]
        for value, made in zip(
            op.outputs, layouts_under(op, node.rule, strategies[node], propagation.mesh)[1]
        ):
            tensor = graph.tensor(value)
            if op.target is store:
                made = storage.get(graph.tensor(op["like"])) or Layout.replicated(value.ndim)
            elif op.target is constrain:
                made = propagation.layout(value)
            elif op.target is EXIT:
                partials = given[0].partial
                shared = propagation.layout(value).without(dict(partials)).with_partial(partials)
                made = shared if graph.producers[tensor] > 1 and not owner else given[0]
            elif made.partial and graph.uses[value] > 1:
                made = _reduced(made, propagation.layout(value))
            held.setdefault(tensor, made)
    return Sharding(strategies, held | storage, in_use, propagation.causes)


def _is_no_larger(propagation: Propagation, op: Op, group: tuple[int, ...]) -> bool:
    """Whether an op's outputs are no larger than its partial operands, so that reducing can wait."""
    return sum(map(propagation.elements, op.outputs)) <= sum(
        propagation.elements(op.inputs[i]) for i in group
    )


def _reduced(made: Layout, wanted: Layout) -> Layout:
    """Returns the layout after one reduction for all readers: a reduce-scatter where they want it sharded."""
    layout = made.with_partial(())
    for dim, cuts in enumerate(wanted.dims):
        for cut in cuts:
            if cut.axis in dict(made.partial):
                layout = layout.with_cut(dim, cut) or layout
    return layout
