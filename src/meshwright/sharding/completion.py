"""From the axes' roles and a few hints, a strategy for every op and a layout for every value."""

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
from meshwright.sharding.granularity import best_grain, hinted_layout
from meshwright.sharding.graph import EXIT, Node, ShardingGraph
from meshwright.sharding.propagation import Causes, Propagation
from meshwright.sharding.sequence import choose_cp_method, split_sequence
from meshwright.sharding.storage import storage_layout


@dataclass(frozen=True)
class Sharding:
    """Where a value's layout differs from what an op gives or takes, partitioning puts a reshard."""

    strategies: Mapping[Node, Strategy]
    layouts: Mapping[Value, Layout]  # By tensor. For the program's inputs, as they are stored.
    in_use: Mapping[str, Layout]  # The inputs' layouts in use, by key.
    causes: Causes = field(default_factory=dict)


def complete(
    network: ShardingGraph,
    mesh: Mesh,
    hints: Mapping[str, Spec],
    rows: Size,
    stored: Mapping[str, Layout],
    cluster: Cluster,
    weight_axes: Sequence[str] = (),
    batch_axes: Sequence[str] = (),
) -> Sharding:
    """`hints` and `stored` go by key. A parameter that `stored` lacks is stored to suit its use.

    `weight_axes` go to the products' weights, and `batch_axes` split the batch as `dp` does.
    """
    flow = Propagation(network, mesh)
    flow.replicated |= set(batch_axes)
    hinted = {network.tensor(port.value): port for port in network.program.inputs if port.key in hints}
    marks = [node.op for node in network.nodes if node.op.target is constrain]
    for value in (*hinted, *(op.output for op in marks)):
        flow.pin(value, Layout.whole(value.ndim))

    # Weights go before activations, so that a sequence hint reshards around the products, not the weights.
    for port in hinted.values():
        if port.role is not Role.BATCH:
            flow.pin(port.value, hinted_layout(network, port.value, hints[port.key], mesh))
            flow.bind_users(port.value)
    if "ep" in mesh and mesh.size("ep") > 1:
        _check_has_experts(flow, is_first=not stored)
        split_experts(flow)
    _split_rows(flow, rows, [*BATCH_AXES, *batch_axes])
    flow.run()
    if has_cp := "cp" in mesh and mesh.size("cp") > 1:
        split_sequence(flow, is_first=not stored)
    for value, spec in [(p.value, hints[p.key]) for p in hinted.values() if p.role is Role.BATCH] + [
        (op.output, op["spec"]) for op in marks
    ]:
        flow.pin(value, hinted_layout(network, value, spec, mesh))
    flow.run()
    for axis in weight_axes:
        _split_weights(flow, axis)
    return _resolve_partials(flow, stored, choose_cp_method(flow, cluster) if has_cp else {})


def _check_has_experts(flow: Propagation, is_first: bool) -> None:
    is_hinted = any("ep" in flow.layout(tensor).axes for tensor in flow.pinned)
    if is_first and not is_hinted and not expert_count(flow.network):
        raise MeshError(
            "The axis 'ep' splits experts, and the model has no experts module of transformers that can be "
            "split. Use dp or fsdp, or put 'ep' on the weights of your own experts with hints."
        )


def _split_rows(flow: Propagation, rows: Size, axes: Sequence[str]) -> None:
    cuts = cuts_over([axis for axis in flow.mesh.axes if axis in axes], 1, rows, flow.mesh)
    for port in flow.network.program.ports(Role.BATCH):
        if port.value.shape[:1] == (rows,):
            flow.offer(port.value, Layout((cuts, *Layout.whole(port.value.ndim - 1).dims)))


def _split_weights(flow: Propagation, axis: str) -> None:
    """Give an axis that no hint uses to the output features of each product that has none yet.

    What follows from one such cut takes the axis to the product's partners, as in Megatron-LM.
    """
    network, mesh = flow.network, flow.mesh
    for is_last_resort in (False, True):
        if is_last_resort and any(axis in strategy.axes for strategy in flow.strategies.values()):
            return
        for node in network.nodes:
            if (
                not node.is_forward
                or node.rule.kind is not RuleKind.CONTRACTION
                or axis in flow.strategies[node].axes
            ):
                continue
            weight, dims = node.slots[1]
            dim = next((dim for dim, factors in enumerate(dims) if "n" in factors), None)
            if dim is not None and all(isinstance(size, int) for size in weight.shape):
                grain = best_grain(network, weight, dim, mesh.size(axis))
                if is_last_resort or not grain.is_blocked:
                    cuts = cuts_over([axis], grain.blocks, grain.extent, mesh)
                    flow.offer(weight, Layout(tuple(cuts if d == dim else () for d in range(weight.ndim))))
                    flow.run()


def _resolve_partials(
    flow: Propagation, stored: Mapping[str, Layout], fixed: Mapping[Value, Layout]
) -> Sharding:
    """In program order, decide how far each pending sum travels and how each value is held."""
    network = flow.network
    held = {tensor: flow.layout(tensor) for tensor in network.ports} | dict(fixed)
    homes = {}
    for tensor, port in network.ports.items():
        if port.role is Role.PARAMETER:
            homes[tensor] = stored.get(port.key) or storage_layout(held[tensor], tensor.shape, flow.mesh)
        elif port.role in (Role.BUFFER, Role.CONSTANT):
            homes[tensor] = Layout.whole(tensor.ndim)
    in_use = {port.key: flow.layout(port.value) for port in network.program.inputs}
    strategies = {}
    owners: dict[Value, Strategy] = {}  # For each private value, the strategy that made it.
    for node in network.nodes:
        op = node.op
        given = [held[network.tensor(value)] for value in op.inputs]
        owner = next((owners[t] for t in map(network.tensor, op.inputs) if t in owners), None)
        strategies[node] = (
            owner
            if owner and op.target is not EXIT
            else pass_partials(node.rule, flow.strategies[node], given, partial(_is_no_larger, flow, op))
        )
        for position in (0,) if owner and op.target is EXIT else node.rule.private:
            owners[network.tensor(op.outputs[position])] = owner or strategies[node]
        for value, made in zip(op.outputs, layouts_under(op, node.rule, strategies[node], flow.mesh)[1]):
            tensor = network.tensor(value)
            if op.target is store:
                made = homes.get(network.tensor(op["like"])) or Layout.whole(value.ndim)
            elif op.target is constrain:
                made = flow.layout(value)
            elif op.target is EXIT:
                pending = given[0].partial
                shared = flow.layout(value).without(dict(pending)).with_partial(pending)
                made = shared if network.producers[tensor] > 1 and not owner else given[0]
            elif made.partial and network.uses[value] > 1:
                made = _reduced(made, flow.layout(value))
            held.setdefault(tensor, made)
    return Sharding(strategies, held | homes, in_use, flow.causes)


def _is_no_larger(flow: Propagation, op: Op, group: tuple[int, ...]) -> bool:
    return sum(map(flow.elements, op.outputs)) <= sum(flow.elements(op.inputs[i]) for i in group)


def _reduced(made: Layout, wanted: Layout) -> Layout:
    """Reduce once for all readers, and scatter where they want it sharded."""
    layout = made.with_partial(())
    for dim, cuts in enumerate(wanted.dims):
        for cut in cuts:
            if cut.axis in dict(made.partial):
                layout = layout.with_cut(dim, cut) or layout
    return layout
