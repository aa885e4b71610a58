"""Solves the layout problem: picks one option at each site, for the least total cost.

Each option has a cost of its own, and each pair of neighbouring sites has a matrix of costs. Sites with at
most two neighbours are eliminated exactly, and HiGHS solves the rest as an integer program.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import highspy
import numpy as np

Pairs = Mapping[tuple[int, int], np.ndarray]

_GAP = 1e-3
_WHOLE = 1e-6  # A variable this near to a whole number counts as one, as it does in HiGHS.
_MAX_NODES = 200  # Of branch and bound. A limit on time would make plans differ from run to run.


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that each site's options hold, and the price of holding more than `limit`.

    The `droppable` bytes are activations, which recomputation can free at a price in time.
    """

    held: Mapping[int, np.ndarray]
    droppable: Mapping[int, np.ndarray]
    limit: float
    drop_price: float  # For each byte.
    overflow_price: float  # For each byte that is still over the limit: high, so that it is a last resort.

    def cost(self, picks: list[int]) -> float:
        """Returns the seconds charged to these picks for exceeding the limit."""
        held, droppable = (
            sum(n[picks[site]] for site, n in part.items()) for part in (self.held, self.droppable)
        )
        excess = max(held - self.limit, 0.0)
        return min(excess, droppable) * self.drop_price + max(excess - droppable, 0.0) * self.overflow_price


def solve(own: list[np.ndarray], pairs: Pairs, budget: MemoryBudget, start: list[int]) -> list[int]:
    """Returns the index of the best option at each site, to a part in a thousand of the optimum.

    An infinite cost bars an option or a pair. The picks `start` must have a finite cost.
    """
    # Without the budget more sites are eliminated, so try that first if the start is within the limit.
    if not budget.cost(start) and not budget.cost(picks := _solve(own, pairs, None, start)):
        return picks
    return _solve(own, pairs, budget, start)


def total(own: list[np.ndarray], pairs: Pairs, picks: list[int]) -> np.ndarray:
    """Returns the sum of the picked options' own costs and their pairs' costs."""
    alone = sum(cost[pick] for cost, pick in zip(own, picks))
    return np.asarray(alone + sum(cost[picks[i], picks[j]] for (i, j), cost in pairs.items()))


def _solve(own: list[np.ndarray], pairs: Pairs, budget: MemoryBudget | None, start: list[int]) -> list[int]:
    """Eliminates what sites it can, solves the rest, and then picks for the eliminated ones."""
    graph = _ReducedProblem(own, pairs)
    graph.eliminate(kept={site for site, held in budget.held.items() if np.ptp(held)} if budget else ())
    scale = float(total(own, pairs, start)) or 1.0
    picks = dict(enumerate(start)) | _integer_program(graph, budget, start, scale)
    for site, neighbours, best in reversed(graph.eliminated):
        picks[site] = int(best[tuple(picks[neighbour] for neighbour in neighbours)])
    return [picks[site] for site in range(len(own))]


class _ReducedProblem:
    """The costs of the sites that remain, into which those of the eliminated sites are folded."""

    def __init__(self, own: list[np.ndarray], pairs: Pairs) -> None:
        self.own = dict(enumerate(own))
        self.edges: dict[int, dict[int, np.ndarray]] = {site: {} for site in self.own}
        # Each eliminated site, its neighbours, and its best option for every choice of theirs.
        self.eliminated: list[tuple[int, list[int], np.ndarray]] = []
        for (i, j), cost in pairs.items():
            self._add(i, j, cost)

    def _add(self, i: int, j: int, cost: np.ndarray) -> None:
        if i == j:
            self.own[i] = self.own[i] + cost.diagonal()
        elif cost.shape[1] == 1:
            self.own[i] = self.own[i] + cost[:, 0]
        elif cost.shape[0] == 1:
            self.own[j] = self.own[j] + cost[0]
        else:
            self.edges[i][j] = cost = cost + self.edges[i].get(j, 0)
            self.edges[j][i] = cost.T

    def eliminate(self, kept: Collection[int]) -> None:
        """Folds each site with at most two neighbours, such as a view, into them. Those in `kept` stay."""
        todo = list(self.own)
        while todo:
            site = todo.pop()
            if site in kept or site not in self.own or len(self.edges[site]) > 2:
                continue
            cost, edges = self.own.pop(site), self.edges.pop(site)
            for neighbour, matrix in edges.items():
                del self.edges[neighbour][site]
                cost = cost[..., None] + matrix.reshape(len(matrix), *[1] * (cost.ndim - 1), -1)
            neighbours, least = list(edges), cost.min(axis=0)
            self.eliminated.append((site, neighbours, cost.argmin(axis=0)))
            if len(neighbours) == 2:
                self._add(neighbours[0], neighbours[1], least)
            elif neighbours:
                self.own[neighbours[0]] = self.own[neighbours[0]] + least
            todo += neighbours


def _integer_program(
    graph: _ReducedProblem, budget: MemoryBudget | None, start: list[int], scale: float
) -> dict[int, int]:
    """Returns the best option at each remaining site.

    Each option has a binary variable. Each pair of sites has a matrix of continuous variables, whose rows and
    columns sum to those binaries. Costs are divided by `scale`, to keep them near one.
    """
    if not graph.own:
        return {}
    model = _Model()
    columns = {site: model.add_columns(cost / scale) for site, cost in graph.own.items()}
    binaries = np.concatenate(list(columns.values()))
    for own in columns.values():
        model.add_row(own, np.ones(len(own)), 1, 1)
    for i, j in [(a, b) for a in graph.edges for b in graph.edges[a] if a < b]:
        joint = model.add_columns(graph.edges[i][j] / scale)
        for margins, lines in ((columns[i], joint), (columns[j], joint.T)):
            signs = np.append(np.ones(lines.shape[1]), -1)
            for row in np.column_stack([lines, margins]):
                model.add_row(row, signs, 0, 0)
    if budget is not None:
        unit = budget.limit
        prices = np.array([budget.drop_price, budget.overflow_price]) * unit / scale
        dropped, over = model.add_columns(prices, most=np.inf)
        for part, sign, slack, bound in (
            (budget.held, 1, [dropped, over], unit),
            (budget.droppable, -1, [dropped], 0),
        ):
            free = [site for site in part if site in columns]
            fixed = sum(part[site][0] for site in part if site not in columns)
            indices = np.concatenate([*(columns[site] for site in free), slack])
            values = np.concatenate([*(part[site] / unit for site in free), -np.ones(len(slack))])
            model.add_row(indices, sign * values, -np.inf, (bound - sign * fixed) / unit)
    solution = model.solve(binaries, np.array([columns[site][start[site]] for site in columns]))
    return {
        site: start[site] if solution is None else int(solution[own].argmax())
        for site, own in columns.items()
    }


class _Model:
    """A mixed integer program for HiGHS, built column by column and row by row."""

    def __init__(self) -> None:
        self._costs: list[np.ndarray] = []
        self._most: list[float] = []  # The upper bound of each variable.
        self._rows: list[tuple[np.ndarray, np.ndarray, float, float]] = []

    def add_columns(self, costs: np.ndarray, most: float = 1.0) -> np.ndarray:
        """Adds a variable for each cost, and returns their indices. One of infinite cost is fixed at zero."""
        first = len(self._most)
        self._costs.append(costs.ravel())
        self._most += [most] * costs.size
        return np.arange(first, first + costs.size, dtype=np.int32).reshape(costs.shape)

    def add_row(self, indices: np.ndarray, values: np.ndarray, least: float, most: float) -> None:
        self._rows.append((indices, values, least, most))

    def solve(self, binaries: np.ndarray, start: np.ndarray) -> np.ndarray | None:
        """Returns the solution, or None if none is found. `start` lists binaries to try first.

        It first lets the binaries take fractions. That is several times faster, and seldom gives any.
        """
        relaxed = self._in_highs(presolve="off")
        relaxed.run()
        if relaxed.getModelStatus() == highspy.HighsModelStatus.kOptimal:
            values = np.array(relaxed.getSolution().col_value)
            if np.allclose(values[binaries], values[binaries].round(), rtol=0, atol=_WHOLE):
                return values
        highs = self._in_highs(mip_rel_gap=_GAP, mip_max_nodes=_MAX_NODES)
        highs.changeColsIntegrality(len(binaries), binaries, np.ones(len(binaries), dtype=np.uint8))
        highs.setSolution(len(binaries), binaries, np.isin(binaries, start).astype(float))
        highs.run()
        solution = highs.getSolution()
        return np.array(solution.col_value) if solution.value_valid else None

    def _in_highs(self, **options: str | float) -> highspy.Highs:
        """Returns a solver with these options that holds the program, with all its variables continuous."""
        highs = highspy.Highs()
        for name, value in {"output_flag": False, "threads": 1, **options}.items():
            highs.setOptionValue(name, value)
        costs = np.concatenate(self._costs)
        is_open = np.isfinite(costs)
        highs.addVars(len(costs), np.zeros(len(costs)), np.where(is_open, self._most, 0.0))
        highs.changeColsCost(len(costs), np.arange(len(costs), dtype=np.int32), np.where(is_open, costs, 0.0))
        indices, values, least, most = zip(*self._rows)
        starts = np.cumsum([0, *map(len, indices)], dtype=np.int32)
        flat = np.concatenate(indices).astype(np.int32), np.concatenate(values)
        highs.addRows(
            len(least), np.array(least, float), np.array(most, float), starts[-1], starts[:-1], *flat
        )
        return highs
