"""Records the layouts that a search chose, so that a plan can store them and another capture can follow them.

Ops and tensors are named by their module and their position in it. Every choice is checked against the op's
rule, and an op with no valid choice follows its operands' layouts. So a stale choice can make the step
slower, but never changes its result.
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

# What one axis does at an op or a tensor, as plan files store it:
# - A cut is (axis, the factor or dim that it cuts, blocks, extent).
# - A partial sum is (axis, the operands that are partial, "", "").
Entry = tuple[str, str, str, str]


@dataclass(frozen=True)
class Choices:
    """The layouts that a search chose. The fields' names are keys of plan files."""

    # Axes with no role that completion treats as it does `dp`, and as it does `tp`.
    batch_axes: tuple[str, ...] = ()
    weight_axes: tuple[str, ...] = ()
    axes: tuple[str, ...] = ()  # The axes that were searched.
    entries: dict[str, tuple[Entry, ...]] = field(default_factory=dict)
    holders: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Each parameter's stages.


def frozen_nodes(graph: ShardingGraph) -> set[Node]:
    """Returns the ops whose strategies a search must not change.

    They make or read a value that is private to a rank, so they must all keep what completion gave them.
    """
    nodes, private = set(), set[Value]()
    for node in graph.nodes:
        reads_private = not private.isdisjoint(map(graph.tensor, node.op.inputs))
        if reads_private or node.rule.private:
            nodes.add(node)
        for position in (0,) if reads_private and node.op.target is EXIT else node.rule.private:
            private.add(graph.tensor(node.op.outputs[position]))
    return nodes


def _names(graph: ShardingGraph) -> dict[Node | Value, str]:
    """Returns a stable name for each op, and for each tensor that is an input or passes between functions.

    An op is named `module:op#n`, with `<` before the `#` in backward.
    """
    first_calls: dict[Function, Op] = {}
    for call in graph.program.ops:
        first_calls.setdefault(call.target, call)
    names: dict[Node | Value, str] = {}
    for port in graph.program.inputs:
        names.setdefault(graph.tensor(port.value), port.key)
    seen: Counter[str] = Counter()
    made: dict[Value, str] = {}
    for function, nodes in graph.bodies.items():
        for node in nodes:
            op = node.op
            if op.target is EXIT:
                names.setdefault(graph.tensor(op.output), made[op["x"]])
                continue
            stem = (
                f"{module_path(op.module, first_calls[function])}:{op.name}{'' if node.is_forward else '<'}"
            )
            names[node] = f"{stem}#{seen[stem]}"
            seen[stem] += 1
            made |= {value: f"{names[node]}.{position}" for position, value in enumerate(op.outputs)}
    return names


def _text(size: Size) -> str:
    """Writes a size as a sum of products, such as `2*B+1`, which `_ChoiceReader` parses without `eval`."""
    terms = sympy.Add.make_args(sympy.sympify(size))
    return "+".join(sorted("*".join(map(str, sympy.Mul.make_args(term))) for term in terms))


def record(graph: ShardingGraph, sharding: Sharding, axes: Collection[str]) -> dict[str, tuple[Entry, ...]]:
    """Returns what a sharding does along `axes` at each op and tensor, by name, for `Choices.entries`."""
    entries = {}
    for subject, name in _names(graph).items():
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


def unmatched(graph: ShardingGraph, choices: Choices) -> list[str]:
    """Returns the names of the ops that are in only one of the graph and the choices, in any layer."""
    own, chosen = (set(map(_unnumbered, names)) for names in (_names(graph).values(), choices.entries))
    return sorted(name for name in own ^ chosen if re.search(r"#\d+$", name))


def without_axes(strategy: Strategy, axes: Collection[str]) -> Strategy:
    return Strategy(
        tuple(entry for entry in strategy.cuts if entry[1].axis not in axes),
        tuple(entry for entry in strategy.partials if entry[0] not in axes),
    )


def legal(
    rule: Rule, cuts: Iterable[tuple[str, Cut]], partials: Iterable[tuple[str, tuple[int, ...]]], mesh: Mesh
) -> Strategy | None:
    """Returns the strategy with these cuts and partial operands, or None if the rule does not allow it.

    Axes that cut the same subdim nest in the mesh's order.
    """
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
    """Turns recorded entries back into strategies and layouts. Each is None if it is missing or invalid."""

    def __init__(self, graph: ShardingGraph, choices: Choices, mesh: Mesh) -> None:
        self._names, self._entries, self._mesh = _names(graph), choices.entries, mesh
        self._axes = choices.axes
        # Another capture may fold the layers otherwise. Any layer's choice then serves.
        self._alike = {_unnumbered(name): entries for name, entries in reversed(choices.entries.items())}
        self._symbols = {str(symbol): symbol for symbol in graph.program.sizes}
        self._symbols |= {"B": ROWS} if ROWS in graph.program.sizes else {}
        self._size = functools.cache(self._parse)

    def _parse(self, text: str) -> Size:
        """Reads what `_text` wrote. Other text or an unknown symbol gives zero, which divides no size."""

        def number(word: str) -> Size:
            return int(word) if re.fullmatch(r"-?\d{1,18}", word) else self._symbols.get(word, 0)

        size = normal(sum(math.prod(map(number, term.split("*"))) for term in text.split("+")))
        return size if magnitude(size) > 0 else 0

    def _parts(self, subject: Node | Value) -> tuple[list[tuple[str, Cut]], list[tuple[str, str]]] | None:
        """Returns the recorded cuts, as (factor or dim, cut), and partial sums, as (axis, operands)."""
        name = self._names[subject]
        entries = self._entries.get(name, self._alike.get(_unnumbered(name)))
        if entries is None or any(entry[0] not in self._axes for entry in entries):
            return None
        cuts = [(where, Cut(axis, self._size(b), self._size(e))) for axis, where, b, e in entries if e]
        return cuts, [(axis, where) for axis, where, _, extent in entries if not extent]

    def strategy(self, node: Node, rest: Strategy) -> Strategy | None:
        if (parts := self._parts(node)) is None:
            return None
        cuts, sums = parts
        groups = {",".join(map(str, group)): group for group in node.rule.linear}
        partials = [(axis, groups.get(where, ())) for axis, where in sums]
        return legal(node.rule, [*rest.cuts, *cuts], [*rest.partials, *partials], self._mesh)

    def layout(self, tensor: Value, rest: Layout) -> Layout | None:
        if (parts := self._parts(tensor)) is None:
            return None
        cuts, sums = parts
        dims = {str(dim): dim for dim in range(tensor.ndim)}
        if not all(
            where in dims and divides(product(cut.subdim), tensor.shape[dims[where]]) for where, cut in cuts
        ):
            return None
        return laid_over(
            rest, [(dims[where], cut) for where, cut in cuts], [axis for axis, _ in sums], self._mesh
        )


def _unnumbered(name: str) -> str:
    """Replaces the numbers in a name's module path by `*`, so that all layers share the name."""
    module, colon, rest = name.partition(":")
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", module) + colon + rest


def laid_over(
    rest: Layout, cuts: Iterable[tuple[int, Cut]], sums: Iterable[str], mesh: Mesh
) -> Layout | None:
    """Returns `rest` with more cuts and partial sums, or None if they conflict with it.

    Axes that cut the same subdim nest in the mesh's order.
    """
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
    graph: ShardingGraph,
    base: Sharding,
    choices: Choices,
    mesh: Mesh,
    hinted: Collection[str],
    stored: Mapping[str, Layout],
) -> Sharding:
    """Returns completion's sharding, `base`, with the choices applied along the searched axes.

    Inputs that are `hinted` or already `stored` keep their layouts.
    """
    reader, axes, frozen = _ChoiceReader(graph, choices, mesh), choices.axes, frozen_nodes(graph)
    others = [axis for axis in mesh.axes if axis not in axes]
    held = {tensor: base.layouts[tensor] for tensor in graph.ports}
    for tensor, port in graph.ports.items():
        if port.role in (Role.PARAMETER, Role.BATCH) and port.key not in hinted and port.key not in stored:
            chosen = reader.layout(tensor, base.in_use[port.key].without(axes))
            if chosen and not chosen.partial:
                held[tensor] = (
                    storage_layout(chosen, tensor.shape, mesh) if port.role is Role.PARAMETER else chosen
                )
    strategies, results = {}, {node.op.output for node in graph.nodes if node.op.target is store}
    for node in graph.nodes:
        op, rule, strategy = node.op, node.rule, base.strategies[node]
        given = [held[graph.tensor(value)] for value in op.inputs]
        if op.target not in (EXIT, store, constrain) and node not in frozen:
            rest = without_axes(strategy, axes)
            strategy = (
                reader.strategy(node, rest)
                or _following(rule, rest, [x.without(others) for x in given], mesh)
                or strategy
            )
        strategies[node] = strategy
        for value, made in zip(op.outputs, output_layouts(rule, strategy)):
            tensor = graph.tensor(value)
            if op.target is store:
                like = graph.ports[graph.tensor(op["like"])]
                made = held[graph.tensor(op["like"])] if like.role is Role.PARAMETER else base.layouts[tensor]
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
    return reduce_shared_partials(graph, Sharding(strategies, held, base.in_use, base.causes), hinted)


def _following(rule: Rule, rest: Strategy, given: list[Layout], mesh: Mesh) -> Strategy | None:
    """Returns the strategy that adds the operands' layouts to `rest`, for an op that has no valid choice."""
    strategy = merge(rule, [Operand(dims, layout, 1) for dims, layout in zip(rule.inputs, given)], mesh, rest)
    strategy = pass_partials(rule, strategy, given, lambda group: True)
    return legal(rule, strategy.cuts, strategy.partials, mesh)


def reduce_shared_partials(graph: ShardingGraph, sharding: Sharding, hinted: Collection[str]) -> Sharding:
    """Returns the sharding with a partial value reduced once, where it is made, if its readers disagree on
    it.

    It also updates the layout in which each input that has no hint is used.
    """
    wanted: dict[Value, list[Layout]] = defaultdict(list)
    for node in graph.nodes:
        is_marker = node.op.target in (EXIT, store, constrain)
        layouts = [sharding.layouts[graph.tensor(node.op.output)]] if is_marker else None
        for value, layout in zip(
            node.op.inputs, layouts or input_layouts(node.rule, sharding.strategies[node])
        ):
            wanted[graph.tensor(value)].append(layout)
    held = dict(sharding.layouts)
    for node in graph.nodes:
        for value in node.op.outputs if node.op.target is not EXIT else ():
            if held[value].partial and len(set(wanted[value])) > 1:
                passed = {entry for layout in wanted[value] for entry in layout.partial}
                held[value] = held[value].with_partial(passed.intersection(held[value].partial))
    in_use = dict(sharding.in_use)
    for port in graph.program.ports(Role.PARAMETER, Role.BATCH):
        tensor = graph.tensor(port.value)
        if port.key not in hinted:
            first = wanted[tensor][0] if wanted[tensor] and port.role is Role.PARAMETER else held[tensor]
            in_use[port.key] = first.with_partial(())
    return Sharding(sharding.strategies, held, in_use, sharding.causes)
