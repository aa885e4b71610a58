"""What a search decided, in a form that a plan can store and another capture of the model can follow.

Ops and tensors are named by their module and their place in it. Every choice is checked against the op's
rule, and an op with none that fits follows its operands, so a stale choice costs time and never a result.
"""

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import sympy

from meshwright.ir.folding import module_path
from meshwright.ir.layout import Cut, Layout
from meshwright.ir.mesh import Mesh
from meshwright.ir.primitives import constrain, store
from meshwright.ir.program import Function, Op, Role, Value
from meshwright.ir.sizes import ROWS, Size, divides, magnitude, normal, product
from meshwright.rules.rule import Rule
from meshwright.rules.strategy import (
    Operand,
    Strategy,
    input_layouts,
    merge,
    output_layouts,
    pass_partials,
    with_cut,
)
from meshwright.sharding.completion import Sharding
from meshwright.sharding.graph import EXIT, Node, ShardingGraph
from meshwright.sharding.storage import storage_layout

# An axis; the factor or dim that it cuts; the cut's blocks and extent. With no extent, it is a pending sum,
# and the second field lists the operands that hold it.
Entry = tuple[str, str, str, str]


@dataclass(frozen=True)
class Choices:
    # Free axes that completion starts on the batch, and on the weights.
    batch_axes: tuple[str, ...] = ()
    weight_axes: tuple[str, ...] = ()
    axes: tuple[str, ...] = ()  # Those that were searched.
    entries: dict[str, tuple[Entry, ...]] = field(default_factory=dict)
    holders: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Each parameter's stages.


def frozen_nodes(network: ShardingGraph) -> set[Node]:
    """Ops that share a rank's private notes must all keep the strategy that completion gave them."""
    nodes, notes = set(), set[Value]()
    for node in network.nodes:
        reads_notes = not notes.isdisjoint(map(network.tensor, node.op.inputs))
        if reads_notes or node.rule.private:
            nodes.add(node)
        for position in (0,) if reads_notes and node.op.target is EXIT else node.rule.private:
            notes.add(network.tensor(node.op.outputs[position]))
    return nodes


def _names(network: ShardingGraph) -> dict[Node | Value, str]:
    """Of the ops, and of the tensors that are inputs or pass between functions."""
    first_calls: dict[Function, Op] = {}
    for call in network.program.ops:
        first_calls.setdefault(call.target, call)
    names: dict[Node | Value, str] = {}
    for port in network.program.inputs:
        names.setdefault(network.tensor(port.value), port.key)
    seen: Counter[str] = Counter()
    made: dict[Value, str] = {}
    for function, nodes in network.bodies.items():
        for node in nodes:
            op = node.op
            if op.target is EXIT:
                names.setdefault(network.tensor(op.output), made[op["x"]])
                continue
            stem = (
                f"{module_path(op.module, first_calls[function])}:{op.name}{'' if node.is_forward else '<'}"
            )
            names[node] = f"{stem}#{seen[stem]}"
            seen[stem] += 1
            made |= {value: f"{names[node]}.{position}" for position, value in enumerate(op.outputs)}
    return names


def _text(size: Size) -> str:
    terms = sympy.Add.make_args(sympy.sympify(size))
    return "+".join(sorted("*".join(map(str, sympy.Mul.make_args(term))) for term in terms))


def record(network: ShardingGraph, sharding: Sharding, axes: Collection[str]) -> dict[str, tuple[Entry, ...]]:
    entries = {}
    for subject, name in _names(network).items():
        cuts: Iterable[tuple[str, Cut]]
        if isinstance(subject, Node):
            cuts, sums = sharding.strategies[subject].cuts, sharding.strategies[subject].partials
        else:
            layout = sharding.layouts[subject]
            cuts = [(str(dim), cut) for dim, own in enumerate(layout.dims) for cut in own]
            sums = tuple((axis, (0,)) for axis, kind in layout.partial if kind == "sum")
        entries[name] = (
            *(
                (cut.axis, where, _text(cut.blocks), _text(cut.extent))
                for where, cut in cuts
                if cut.axis in axes
            ),
            *((axis, ",".join(map(str, group)), "", "") for axis, group in sums if axis in axes),
        )
    return entries


def unmatched(network: ShardingGraph, choices: Choices) -> list[str]:
    """The ops that only one of a program and the choices has, whichever layer they are in."""
    own, chosen = (set(map(_unnumbered, names)) for names in (_names(network).values(), choices.entries))
    return sorted(name for name in own ^ chosen if re.search(r"#\d+$", name))


def without_axes(strategy: Strategy, axes: Collection[str]) -> Strategy:
    return Strategy(
        tuple(entry for entry in strategy.cuts if entry[1].axis not in axes),
        tuple(entry for entry in strategy.partials if entry[0] not in axes),
    )


def legal(
    rule: Rule, cuts: Iterable[tuple[str, Cut]], partials: Iterable[tuple[str, tuple[int, ...]]], mesh: Mesh
) -> Strategy | None:
    """The strategy of these parts, if the rule allows it. Axes on one digit nest in the mesh's order."""
    strategy: Strategy | None = Strategy()
    for factor, cut in sorted(
        cuts, key=lambda entry: (magnitude(entry[1].blocks), mesh.axes.index(entry[1].axis))
    ):
        if (
            strategy is None
            or factor not in rule.free
            or not divides(product(cut.subdim), rule.sizes[factor])
        ):
            return None
        strategy = with_cut(rule, strategy, factor, cut, mesh)
    for axis, group in sorted(partials):
        if strategy is None or group not in rule.linear or axis in strategy.axes:
            return None
        strategy = strategy.passing(axis, group)
    return strategy


class _ChoiceReader:
    def __init__(self, network: ShardingGraph, choices: Choices, mesh: Mesh) -> None:
        self._names, self._entries, self._mesh = _names(network), choices.entries, mesh
        self._axes = choices.axes
        # Another capture may fold the layers otherwise. Any layer's choice then serves.
        self._alike = {_unnumbered(name): entries for name, entries in reversed(choices.entries.items())}
        self._symbols = {str(symbol): symbol for symbol in network.program.sizes}
        self._symbols |= {"B": ROWS} if ROWS in network.program.sizes else {}
        self._size = functools.cache(self._parse)

    def _parse(self, text: str) -> Size:
        """Zero, which divides no size, for text that is no sum of products of this program's symbols."""

        def number(word: str) -> Size:
            return int(word) if re.fullmatch(r"-?\d{1,18}", word) else self._symbols.get(word, 0)

        size = normal(sum(math.prod(map(number, term.split("*"))) for term in text.split("+")))
        return size if magnitude(size) > 0 else 0

    def _parts(self, subject: Node | Value) -> tuple[list[tuple[str, Cut]], list[tuple[str, str]]] | None:
        name = self._names[subject]
        entries = self._entries.get(name, self._alike.get(_unnumbered(name)))
        if entries is None or any(entry[0] not in self._axes for entry in entries):
            return None
        cuts = [(where, Cut(axis, self._size(b), self._size(e))) for axis, where, b, e in entries if e]
        return cuts, [(axis, where) for axis, where, _, extent in entries if not extent]

    def strategy(self, node: Node, rest: Strategy) -> Strategy | None:
        if (parts := self._parts(node)) is None:
            return None
        groups = {",".join(map(str, group)): group for group in node.rule.linear}
        partials = [(axis, groups.get(where, ())) for axis, where in parts[1]]
        return legal(node.rule, [*rest.cuts, *parts[0]], [*rest.partials, *partials], self._mesh)

    def layout(self, tensor: Value, rest: Layout) -> Layout | None:
        if (parts := self._parts(tensor)) is None:
            return None
        dims = {str(dim): dim for dim in range(tensor.ndim)}
        if not all(
            where in dims and divides(product(cut.subdim), tensor.shape[dims[where]])
            for where, cut in parts[0]
        ):
            return None
        return laid_over(
            rest, [(dims[where], cut) for where, cut in parts[0]], [axis for axis, _ in parts[1]], self._mesh
        )


def _unnumbered(name: str) -> str:
    module, colon, rest = name.partition(":")
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", module) + colon + rest


def laid_over(
    rest: Layout, cuts: Iterable[tuple[int, Cut]], sums: Iterable[str], mesh: Mesh
) -> Layout | None:
    """A layout with more axes, if they fit. Axes on one digit nest in the mesh's order."""
    layout: Layout | None = Layout(((),) * len(rest.dims), rest.partial)
    for dim, cut in sorted([*_cuts(rest), *cuts], key=lambda entry: mesh.axes.index(entry[1].axis)):
        layout = layout and layout.with_cut(dim, cut)
    for axis in sums:
        if layout is None or axis in layout.axes or any(kind != "sum" for _, kind in layout.partial):
            return None
        layout = layout.with_partial([*layout.partial, (axis, "sum")])
    return layout


def _cuts(layout: Layout) -> Iterator[tuple[int, Cut]]:
    return ((dim, cut) for dim, cuts in enumerate(layout.dims) for cut in cuts)


def follow(
    network: ShardingGraph,
    base: Sharding,
    choices: Choices,
    mesh: Mesh,
    hinted: Collection[str],
    stored: Mapping[str, Layout],
) -> Sharding:
    """Lay the choices over what completion gave. Inputs that are hinted or `stored` stay as they are."""
    reader, axes, frozen = _ChoiceReader(network, choices, mesh), choices.axes, frozen_nodes(network)
    others = [axis for axis in mesh.axes if axis not in axes]
    held = {tensor: base.layouts[tensor] for tensor in network.ports}
    for tensor, port in network.ports.items():
        if port.role in (Role.PARAMETER, Role.BATCH) and port.key not in hinted and port.key not in stored:
            chosen = reader.layout(tensor, base.in_use[port.key].without(axes))
            if chosen and not chosen.partial:
                held[tensor] = (
                    storage_layout(chosen, tensor.shape, mesh) if port.role is Role.PARAMETER else chosen
                )
    strategies, results = {}, {node.op.output for node in network.nodes if node.op.target is store}
    for node in network.nodes:
        op, rule, strategy = node.op, node.rule, base.strategies[node]
        given = [held[network.tensor(value)] for value in op.inputs]
        if op.target not in (EXIT, store, constrain) and node not in frozen:
            rest = without_axes(strategy, axes)
            strategy = (
                reader.strategy(node, rest)
                or _following(rule, rest, [x.without(others) for x in given], mesh)
                or strategy
            )
        strategies[node] = strategy
        for value, made in zip(op.outputs, output_layouts(rule, strategy)):
            tensor = network.tensor(value)
            if op.target is store:
                like = network.ports[network.tensor(op["like"])]
                made = (
                    held[network.tensor(op["like"])] if like.role is Role.PARAMETER else base.layouts[tensor]
                )
            elif op.target is constrain or node in frozen:
                made = base.layouts[tensor]
            elif op.target is EXIT:
                chosen = (
                    None if op["x"] in results else reader.layout(tensor, base.layouts[tensor].without(axes))
                )
                made = chosen or given[0]
            elif (
                made == output_layouts(rule, base.strategies[node])[op.outputs.index(value)]
                and not made.partial
            ):
                made = base.layouts[tensor]
            held.setdefault(tensor, made)
    return reduce_shared_partials(network, Sharding(strategies, held, base.in_use, base.causes), hinted)


def _following(rule: Rule, rest: Strategy, given: list[Layout], mesh: Mesh) -> Strategy | None:
    strategy = merge(rule, [Operand(dims, layout, 1) for dims, layout in zip(rule.inputs, given)], mesh, rest)
    strategy = pass_partials(rule, strategy, given, lambda group: True)
    return legal(rule, strategy.cuts, strategy.partials, mesh)


def reduce_shared_partials(network: ShardingGraph, sharding: Sharding, hinted: Collection[str]) -> Sharding:
    """Reduce a pending sum once for readers that want it otherwise, and note how each input is used."""
    wanted: dict[Value, list[Layout]] = defaultdict(list)
    for node in network.nodes:
        is_marker = node.op.target in (EXIT, store, constrain)
        layouts = [sharding.layouts[network.tensor(node.op.output)]] if is_marker else None
        for value, layout in zip(
            node.op.inputs, layouts or input_layouts(node.rule, sharding.strategies[node])
        ):
            wanted[network.tensor(value)].append(layout)
    held = dict(sharding.layouts)
    for node in network.nodes:
        for value in node.op.outputs if node.op.target is not EXIT else ():
            if held[value].partial and len(set(wanted[value])) > 1:
                passed = {entry for layout in wanted[value] for entry in layout.partial}
                held[value] = held[value].with_partial(passed.intersection(held[value].partial))
    in_use = dict(sharding.in_use)
    for port in network.program.ports(Role.PARAMETER, Role.BATCH):
        tensor = network.tensor(port.value)
        if port.key not in hinted:
            first = wanted[tensor][0] if wanted[tensor] and port.role is Role.PARAMETER else held[tensor]
            in_use[port.key] = first.with_partial(())
    return Sharding(sharding.strategies, held, in_use, sharding.causes)
