"""Searches every op's strategy and every tensor's layout along some axes. A repeated block is solved once."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from meshwright.ir.layout import Layout
from meshwright.ir.primitives import constrain, store
from meshwright.ir.program import Role, Value
from meshwright.ir.sizes import Size
from meshwright.rules.strategy import Strategy, input_layouts, output_layouts
from meshwright.search.alternatives import Alternatives
from meshwright.search.layout_costs import COMPUTE, LayoutCosts
from meshwright.search.solver import MemoryBudget, solve, total
from meshwright.sharding.choices import frozen_nodes, reduce_shared_partials, without_axes
from meshwright.sharding.completion import Sharding
from meshwright.sharding.graph import EXIT, Node
from meshwright.sharding.storage import storage_layout

_MARKERS = (EXIT, store, constrain)
_TINY_GRAPH = 48  # Ops. Such a graph has its axes solved jointly, or else is searched from every start.
_JOINT_AXES = 2  # The most axes that are solved jointly.
SMALL_GRAPH = 200  # Ops. A larger graph is swept once, and only from its best start.
_MIXES = 6  # The most mixes of the two blends that one `improve` solves.
_SWEEPS = 3
_GAIN = 0.998  # A sweep that gains less ends the search.
_FORWARD_SHARE = 1 / 3
_OVERFLOW_PENALTY = 100.0  # Being over by the whole memory counts as so many steps.

End = tuple[int, tuple[Layout, ...]]  # A site, and the layout that each of its options gives or takes.


@dataclass(frozen=True)
class Limits:
    """What a layout search may not change."""

    hinted: Collection[str]  # Keys of inputs.
    rows: Size  # The batch size, which `tp` never cuts.
    split: Collection[Value] = ()  # Weights that `tp` must split, so that it serves its role.


@dataclass
class Problem:
    """The input of the solver: sites, their options and their costs.

    A *site* is an op or a tensor. Its options are the strategies or layouts that the searched axes allow,
    with its present one first. `pairs` has the costs of resharding between two sites' options.
    """

    subjects: list[Node | Value | None] = field(default_factory=list)
    options: list[list[Any]] = field(default_factory=list)
    own: list[np.ndarray] = field(default_factory=list)
    pairs: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)
    held: dict[int, np.ndarray] = field(default_factory=dict)
    droppable: dict[int, np.ndarray] = field(default_factory=dict)

    def add(self, subject: Node | Value | None, options: list[Any], costs: Sequence[np.ndarray] = ()) -> int:
        """Adds a site, and returns its index."""
        self.subjects.append(subject)
        self.options.append(options)
        self.own.append(np.array(costs) if len(costs) else np.zeros((len(options), 3)))
        return len(self.own) - 1


class LayoutSearch:
    """Improves a sharding along some axes, keeping the others as they are."""

    def __init__(self, layout_costs: LayoutCosts, limits: Limits, exposed_fraction: float) -> None:
        self.exposed_fraction = exposed_fraction
        self._layout_costs, self._limits, self._graph = layout_costs, limits, layout_costs.graph
        self._mesh, self._frozen = layout_costs.settings.mesh, frozen_nodes(layout_costs.graph)
        self._alternatives = functools.cache(
            lambda axis: Alternatives(self._graph, axis, self._mesh, limits.rows if axis == "tp" else None)
        )
        hinted = {tensor for tensor, port in self._graph.ports.items() if port.key in limits.hinted}
        self._pinned = {tensor for tensor in hinted if self._graph.ports[tensor].role is not Role.BATCH}
        self._fixed = hinted | {
            tensor
            for tensor, port in self._graph.ports.items()
            if port.role not in (Role.PARAMETER, Role.BATCH)
        }
        self._stored = {node.op.output for node in self._graph.nodes if node.op.target is store}
        self._prices: tuple[float, float] | None = None

    def run(
        self, start: Sharding, axes: Sequence[str], go_on: Callable[[str], bool] = lambda doing: True
    ) -> tuple[Sharding, float]:
        """Returns the best sharding found and its cost.

        It solves one axis at a time, in the order given, until that gains nothing.
        """
        if self.is_exact(axes):
            return self.improve(start, axes)
        best, cost, idle = start, math.inf, 0
        sweeps = _SWEEPS if len(self._graph.nodes) <= SMALL_GRAPH else 1
        for axis in list(axes) * sweeps:
            if not go_on(f"searching layouts along {axis}"):
                break
            best, new = self.improve(best, [axis])
            cost, idle = new, idle + 1 if new > cost * _GAIN else 1
            if idle == len(axes):
                break
        return best, cost

    @property
    def _blends(self) -> list[np.ndarray]:
        """Weights for the three parts of a cost. A step takes the greater of the weighted sums.

        In the first, the weights' traffic hides behind compute. In the second, compute hides behind it.
        """
        return [np.array([1, 1, self.exposed_fraction]), np.array([self.exposed_fraction, 1, 1])][
            : 1 + (self.exposed_fraction < 1)
        ]

    @property
    def is_tiny(self) -> bool:
        return sum(node.op.target is not EXIT for node in self._graph.nodes) <= _TINY_GRAPH

    def is_exact(self, axes: Sequence[str]) -> bool:
        """Whether one integer program takes all the axes, so that the start does not matter."""
        return len(axes) == 1 or (self.is_tiny and len(axes) <= _JOINT_AXES)

    def cost(self, sharding: Sharding) -> float:
        return self.improve(sharding, ())[1]

    def improve(self, sharding: Sharding, axes: Sequence[str]) -> tuple[Sharding, float]:
        """Returns the best sharding along these axes jointly, given the other axes, and its cost.

        The cost is the greater of two sums, and the solver minimises one. So this bisects on a mix of the
        two.
        """
        problem = self.problem(sharding, axes)
        best, budget = [0] * len(problem.own), self.budget(problem)
        low, high, mix = 0.0, 1.0, 0.0
        for attempt in range(_MIXES if len(self._blends) > 1 else 1) if axes else ():
            blend = (1 - mix) * self._blends[0] + mix * self._blends[-1]
            own, pairs = (
                [cost @ blend for cost in problem.own],
                {k: c @ blend for k, c in problem.pairs.items()},
            )
            picks = solve(own, pairs, budget, best)
            best = min(best, picks, key=lambda option: self.value(problem, budget, option))
            # No sum in between is greater than the greater of the two, so its optimum bounds theirs.
            if self.value(problem, budget, best) * _GAIN <= total(own, pairs, picks) + budget.cost(picks):
                break
            cost = total(problem.own, problem.pairs, picks)
            low, high = (mix, high) if cost @ self._blends[-1] > cost @ self._blends[0] else (low, mix)
            mix = (low + high) / 2 if attempt else 1.0
        return self._adopted(sharding, problem, best) if any(best) else sharding, self.value(
            problem, budget, best
        )

    def value(self, problem: Problem, budget: MemoryBudget, picks: list[int]) -> float:
        """Returns the seconds of these picks, with the charge for memory."""
        cost = total(problem.own, problem.pairs, picks)
        return max(float(cost @ blend) for blend in self._blends) + budget.cost(picks)

    def budget(self, problem: Problem) -> MemoryBudget:
        """Returns the problem's memory budget.

        Its prices are set once, from the first sharding seen, so that all costs can be compared.
        """
        memory = self._layout_costs.settings.memory
        if self._prices is None:
            cost = total(problem.own, problem.pairs, [0] * len(problem.own))
            droppable = sum(nbytes[0] for nbytes in problem.droppable.values())
            self._prices = (
                _FORWARD_SHARE * cost[COMPUTE] / max(droppable, 1),
                _OVERFLOW_PENALTY * cost.sum() / memory,
            )
        return MemoryBudget(problem.held, problem.droppable, memory, min(self._prices), self._prices[1])

    def problem(self, sharding: Sharding, axes: Sequence[str]) -> Problem:
        """Builds the sites and costs for searching along `axes`, starting from a sharding."""
        graph, layout_costs, problem = self._graph, self._layout_costs, Problem()
        sources: dict[Value, End] = {}

        def kept(tensor: Value, is_fixed: bool) -> End:
            if tensor not in sources:
                layouts = self._layouts(tensor, sharding.layouts[tensor], () if is_fixed else axes)
                costs, held, droppable = zip(*(layout_costs.holding(tensor, layout) for layout in layouts))
                site = problem.add(tensor, layouts, costs)
                problem.held[site], problem.droppable[site] = np.array(held), np.array(droppable)
                sources[tensor] = site, tuple(layouts)
            return sources[tensor]

        for tensor in graph.ports:
            kept(tensor, tensor in self._fixed)
        for nodes in graph.bodies.values():
            readers: dict[Value, list[End]] = defaultdict(list)
            for node in nodes:
                op, result = node.op, graph.tensor(node.op.output)
                if op.target in _MARKERS:
                    like = graph.tensor(op["like"]) if op.target is store else None
                    if like in layout_costs.weights:
                        sources[result] = sources[like]
                    # A gradient leaves its function as it is stored.
                    if op["x"] in self._stored:
                        sources.setdefault(result, sources[op["x"]])
                    readers[op["x"]].append(kept(result, op.target is not EXIT or node in self._frozen))
                    continue
                strategies = self._strategies(node, sharding.strategies[node], axes)
                site = problem.add(
                    node,
                    strategies,
                    [layout_costs.calls[node] * layout_costs.computing(node, s) for s in strategies],
                )
                for value, layouts in zip(op.inputs, zip(*(input_layouts(node.rule, s) for s in strategies))):
                    readers[value].append((site, layouts))
                for value, layouts in zip(
                    op.outputs, zip(*(output_layouts(node.rule, s) for s in strategies))
                ):
                    sources[value] = site, layouts
            for value, ends in readers.items():
                self._connect(
                    problem,
                    graph.tensor(value),
                    sources[graph.tensor(value)],
                    ends,
                    layout_costs.calls[nodes[0]],
                )
        for port in graph.program.ports(Role.OUTPUT):
            tensor = graph.tensor(port.value)
            returned = tuple(dict.fromkeys(map(graph.output_layout, sources[tensor][1])))
            site = problem.add(None, [None] * len(returned))
            self._connect(problem, tensor, sources[tensor], [(site, returned)], 1)
        return problem

    def _connect(self, problem: Problem, tensor: Value, source: End, readers: list[End], count: int) -> None:
        """Adds the costs of resharding a tensor from its source to its readers, `count` times in a step.

        Readers in one function share a reshard, so with several an extra site holds the shared layout.
        """
        if len(readers) > 1:
            firsts = [layouts[0] for _, layouts in (source, *readers)]
            shared = tuple(
                dict.fromkeys([*firsts, *(layout for _, layouts in (source, *readers) for layout in layouts)])
            )
            costs = [self._layout_costs.moving(tensor, source[1][:1], shared, count)[0]]
            costs += [
                self._layout_costs.moving(tensor, shared, layouts[:1], count)[:, 0] for _, layouts in readers
            ]
            shared = tuple(shared[i] for i in np.argsort(np.sum(costs, axis=(0, 2)), kind="stable"))
            hub = problem.add(None, list(shared)), shared
            links = [(source, hub), *((hub, reader) for reader in readers)]
        else:
            links = [(source, readers[0])]
        for (i, given), (j, taken) in links:
            problem.pairs[i, j] = problem.pairs.get((i, j), 0) + self._layout_costs.moving(
                tensor, given, taken, count
            )

    def _strategies(self, node: Node, present: Strategy, axes: Sequence[str]) -> list[Strategy]:
        """Returns an op's options.

        They leave out those that would reshard a hinted weight, or gather a weight that `tp` must split.
        """
        if not axes or node in self._frozen:
            return [present]
        found = [without_axes(present, axes)]
        for axis in sorted(axes, key=self._mesh.axes.index):
            found = self._alternatives(axis).strategies(node, found)
        now = input_layouts(node.rule, present)

        def is_allowed(strategy: Strategy) -> bool:
            for value, old, new in zip(
                map(self._graph.tensor, node.op.inputs), now, input_layouts(node.rule, strategy)
            ):
                if (value in self._pinned and new != old) or (
                    value in self._limits.split and "tp" in old.cut_axes and "tp" not in new.cut_axes
                ):
                    return False
            return True

        return list(dict.fromkeys([present, *filter(is_allowed, found)]))

    def _layouts(self, tensor: Value, present: Layout, axes: Sequence[str]) -> list[Layout]:
        """Returns a tensor's options. For a parameter, those are layouts in which it can be stored."""
        port = self._graph.ports.get(tensor)
        is_parameter = port is not None and port.role is Role.PARAMETER
        found = [present.without([*axes, "fsdp"] if is_parameter else axes)] if axes else []
        for axis in sorted(axes, key=self._mesh.axes.index):
            found = self._alternatives(axis).layouts(tensor, found)
        if is_parameter:
            found = [storage_layout(layout, tensor.shape, self._mesh) for layout in found]
            found = [x for x in found if tensor not in self._limits.split or "tp" in x.axes]
        return list(dict.fromkeys([present, *found]))

    def _adopted(self, sharding: Sharding, problem: Problem, picks: list[int]) -> Sharding:
        """Returns the sharding that the solver's picks stand for."""
        graph = self._graph
        chosen = {
            subject: options[pick] for subject, options, pick in zip(problem.subjects, problem.options, picks)
        }
        strategies = {node: chosen.get(node, old) for node, old in sharding.strategies.items()}
        layouts = {tensor: chosen.get(tensor, old) for tensor, old in sharding.layouts.items()}
        for node in graph.nodes:
            op = node.op
            if op.target not in _MARKERS:
                layouts.update(zip(op.outputs, output_layouts(node.rule, strategies[node])))
            elif op.target is store and graph.tensor(op["like"]) in self._layout_costs.weights:
                layouts[op.output] = layouts[graph.tensor(op["like"])]
            elif op["x"] in self._stored:
                layouts[graph.tensor(op.output)] = layouts[op["x"]]
        return reduce_shared_partials(
            graph, Sharding(strategies, layouts, sharding.in_use), self._limits.hinted
        )
