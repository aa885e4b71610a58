"""The `cp` role: it cuts the sequence, and attention then trades it for heads or passes keys round a ring."""

from collections.abc import Callable
from dataclasses import replace

from meshwright.cluster import Cluster
from meshwright.cost.pricing import Pricer
from meshwright.errors import MeshError
from meshwright.ir.layout import Layout, cuts_over
from meshwright.ir.mesh import Mesh
from meshwright.ir.program import Op, Port, Program, Role, Value
from meshwright.ir.sizes import evaluate
from meshwright.rules.rule import Rule, RuleKind
from meshwright.rules.strategy import Strategy, input_layouts, local_op, output_layouts
from meshwright.sharding.graph import Node, ShardingGraph
from meshwright.sharding.propagation import Propagation
from meshwright.sharding.routing import Router


def sequence_length(network: ShardingGraph) -> int:
    """The most queries that an attention op has, at the example's sizes; 0 if there is no such op."""
    lengths = (node.op["q"].shape[2] for node in _attentions(network))
    return max((evaluate(length, network.program.sizes) for length in lengths), default=0)


def _attentions(network: ShardingGraph) -> list[Node]:
    return [node for node in network.nodes if node.rule.kind is RuleKind.ATTENTION]


def _offer(flow: Propagation, value: Value, dim: int) -> None:
    cuts = cuts_over(["cp"], 1, value.shape[dim], flow.mesh)
    flow.offer(value, Layout(tuple(cuts if d == dim else () for d in range(value.ndim))))


def split_sequence(flow: Propagation, is_first: bool) -> None:
    """The cut spreads outwards from attention, so labels and padding, which are needed whole, stay so."""
    network = flow.network
    operands = [
        (value, 2)
        for node in _attentions(network)
        for value in (*(node.op[name] for name in "qkv"), *node.op.outputs[:3])
    ]
    operands = operands or _written_out(network)
    if is_first and not operands:
        raise MeshError("The axis 'cp' splits a sequence, and the batch has none. Use dp or fsdp.")
    flow.barred.update((tensor, "cp") for tensor in _mask_sources(network))
    for value, dim in operands:
        _offer(flow, value, dim)
    flow.run()


def _written_out(network: ShardingGraph) -> list[tuple[Value, int]]:
    """With no attention op, the cut starts at the batch, and at the queries of whatever looks like scores."""
    inputs = [port.value for port in network.program.ports(Role.BATCH)]
    inputs = [x for x in inputs if x.ndim > 2 or (x.ndim == 2 and not x.dtype.is_floating_point)]
    lengths = {x.shape[1] for x in inputs}
    products = [n.op.output for n in network.nodes if n.is_forward and n.rule.kind is RuleKind.CONTRACTION]
    scores = [x for x in products if x.ndim > 2 and lengths.issuperset(x.shape[-2:])]
    return [(x, x.ndim - 2) for x in scores] + [(x, 1) for x in inputs]


def _mask_sources(network: ShardingGraph) -> set[Value]:
    """The parts of masks, and the positions and padding that they come from. Every rank needs them whole."""
    makers = {network.tensor(value): node.op for node in network.nodes for value in node.op.outputs}
    todo = [part for node in _attentions(network) for part in node.op.args.get("parts", ())]
    found: set[Value] = set()
    while todo:
        tensor = network.tensor(todo.pop())
        if tensor not in found and not tensor.dtype.is_floating_point:
            found.add(tensor)
            todo += makers[tensor].inputs if tensor in makers else ()
    return found


def _nested(rule: Rule, strategy: Strategy, factor: str, mesh: Mesh) -> Strategy | None:
    """The strategy with `cp` on a factor, inside the axes that cut it already."""
    old = strategy.cuts_of(factor)
    new = cuts_over([*(cut.axis for cut in old), "cp"], 1, rule.sizes.get(factor, 1), mesh)
    return replace(strategy, cuts=(*strategy.cuts, (factor, new[-1]))) if new and new[:-1] == old else None


def by_heads(node: Node, strategy: Strategy, mesh: Mesh) -> Strategy | None:
    """Every rank gets all the queries of some heads, so a mask that is no recipe would be whole."""
    mask = node.op["mask"]
    return None if mask is not None and mask.shape[2] != 1 else _nested(node.rule, strategy, "kv", mesh)


def by_ring(node: Node, strategy: Strategy, mesh: Mesh) -> Strategy | None:
    """One axis on both queries and keys is what the rule lowers to a ring."""
    op, length = node.op, node.op["q"].shape[2]
    if (
        node.rule.exchanged
        and op["mask"] is None
        and op["k"].shape[2] == length
        and not strategy.cuts_of("query")
    ):
        cuts = [(factor, cut) for factor in ("query", "key") for cut in cuts_over(["cp"], 1, length, mesh)]
        return replace(strategy, cuts=(*strategy.cuts, *cuts))
    return None


METHODS: tuple[Callable[[Node, Strategy, Mesh], Strategy | None], ...] = (by_heads, by_ring)


def choose_cp_method(flow: Propagation, cluster: Cluster) -> dict[Value, Layout]:
    """Give `cp` a place in the ops that need whole sequences. Returns the layouts of attention's operands.

    Where no method suits attention, its queries stay cut and its keys are gathered.
    """
    network, chosen, held = flow.network, {}, {}
    router = Router(flow.mesh, cluster, network.program.sizes)
    for node in _attentions(network):
        op, strategy = node.op, flow.strategies[node]
        if any(cut.axis == "cp" and factor != "query" for factor, cut in strategy.cuts):
            continue  # A hint has put it elsewhere.
        rest = Strategy(tuple(entry for entry in strategy.cuts if entry[1].axis != "cp"))
        options = [found for method in METHODS if (found := method(node, rest, flow.mesh))]
        # Backward comes later, and does as its forward did.
        key = frozenset(options), op["causal"], op.args.get("recipe"), *(op[name].shape for name in "qkv")
        if options and key not in chosen:
            chosen[key] = min(options, key=lambda option: _seconds(flow, node, option, cluster, router))
        _adopt(flow, node, chosen.get(key, strategy))
        for value, layout in zip(op.inputs[:3], input_layouts(node.rule, flow.strategies[node])):
            if (
                options
                and "grad" not in op.args
                and network.tensor(value) not in {*network.ports, *flow.pinned}
            ):
                held[network.tensor(value)] = layout  # Backward then finds them as it needs them.
    for node in network.nodes:
        _step_aside(flow, node)
    return held


def _adopt(flow: Propagation, node: Node, strategy: Strategy) -> None:
    flow.strategies[node] = strategy
    layouts = input_layouts(node.rule, strategy) + output_layouts(node.rule, strategy)
    for (value, _), layout in zip(node.slots, layouts):
        flow.offer(value, layout)
    flow.run()


def _step_aside(flow: Propagation, node: Node) -> None:
    """An op that needs an activation's whole sequence, as a shift or a scan does, takes some of its features.

    That is an all-to-all before the op and one after it, where a gather would hold everything on each rank.
    """
    rule, strategy = node.rule, flow.strategies[node]
    if "cp" in strategy.axes or rule.kind is RuleKind.ATTENTION:
        return
    for value, dims in zip(node.op.inputs, rule.inputs):
        cut = [dim for dim, cuts in enumerate(flow.layout(value).dims) if any(c.axis == "cp" for c in cuts)]
        if not cut or not value.dtype.is_floating_point:
            continue
        options = [
            (size, factor, found)
            for factor in rule.free
            if all(any(factor in dim for dim in own) for own in (dims, *rule.outputs[:1]))
            and factor not in rule.ranged
            and (size := evaluate(rule.sizes[factor], flow.network.program.sizes)) >= flow.mesh.size("cp")
            and (found := _nested(rule, strategy, factor, flow.mesh))
        ]
        if options:
            if node.op.output.ndim == value.ndim:
                _offer(flow, node.op.output, cut[0])
            _adopt(flow, node, max(options, key=lambda option: option[:2])[2])
            return


def _seconds(flow: Propagation, node: Node, strategy: Strategy, cluster: Cluster, router: Router) -> float:
    """Of the op, and of bringing its operands and results from and to where they are."""
    ops: list[Op] = []

    def moved(value: Value, layout: Layout) -> Value:
        for hop in router(value, layout):
            ops.append(Op(hop.kind, {"x": value, "axes": hop.axes}, (replace(value, layout=hop.target),)))
            value = ops[-1].output
        return value

    op, rule, mesh = node.op, node.rule, flow.mesh
    inputs = [replace(value, layout=flow.layout(value)) for value in op.inputs]
    operands = list(map(moved, inputs, input_layouts(rule, strategy)))
    results = tuple(replace(v, layout=made) for v, made in zip(op.outputs, output_layouts(rule, strategy)))
    ops.append(local_op(op.with_inputs(operands, outputs=results), strategy, mesh))
    moved(results[0], flow.layout(op.output))
    ports = tuple(Port(Role.BATCH, "", value) for value in inputs)
    program = Program(ports, tuple(ops), (), (), flow.network.program.sizes)
    prices = Pricer(program, mesh, cluster, cluster.device(mesh.ranks[0])).prices()
    return sum(price.compute + price.wire for price in prices)
