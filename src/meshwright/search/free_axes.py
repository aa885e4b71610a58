"""Searches the layouts along mesh axes that have no role, starting from those of DDP, FSDP and TP."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from meshwright.compiler.compile import hinted_axes, lay_out
from meshwright.compiler.options import Options
from meshwright.cost.collectives import wire_time
from meshwright.ir.program import Role
from meshwright.search.candidates import CandidateSearch
from meshwright.search.layout_costs import LayoutCosts
from meshwright.search.layouts import SMALL_GRAPH, LayoutSearch
from meshwright.sharding.choices import Choices, follow, record
from meshwright.sharding.completion import Sharding
from meshwright.sharding.storage import sharded_further

_OTHER_EXPOSED_FRACTIONS = (0.4, 1.0)
_MAY_WIN = 1.4  # A start that is estimated this much slower may still hide its traffic better.
_first = operator.itemgetter(0)
_TYPICAL_BYTES = 1 << 24


def search_free_axes(
    candidates: CandidateSearch,
    options: Options,
    axes: Sequence[str],
    memory: float,
    go_on: Callable[[str], bool],
    recipes: int = 0,
) -> list[tuple[Choices, float]]:
    """Returns the choices that are worth compiling, each with its estimated speed-up over the best start.

    In a small program, how much of the weights' traffic hides behind compute depends on the order of its ops,
    so it is solved for several exposed fractions. After those results come up to `recipes` of the starts that
    came close, unchanged.
    """
    problem, mesh = candidates.problem, options.mesh.stage(0)
    graph, captured = problem.graph, problem.captured
    count, pp_size = options.microbatches, options.mesh.pp_size
    axes = sorted(
        axes, key=lambda axis: -wire_time("all_reduce", _TYPICAL_BYTES, (axis,), mesh, options.cluster)
    )
    unhinted = [axis for axis in axes if axis not in hinted_axes(captured, options) and axis != "tp"]
    starts = []
    # In each start, the axes with the slowest links split the batch, and the others split the weights.
    for split in reversed(range(len(unhinted) + 1)):
        roles = Choices(tuple(a for a in mesh.axes if a in unhinted[:split]), tuple(unhinted[split:]))
        plain = lay_out(captured, graph, captured.rows, replace(options, choices=roles), {})
        starts.append((roles, plain))
        if split:
            starts.append((roles, _fully_sharded(candidates, plain, roles, options)))
    settings = candidates.settings(
        mesh, -(-problem.batch_size // count), count, min(count, pp_size), memory * pp_size
    )
    search = LayoutSearch(
        LayoutCosts(graph, settings), candidates.limits(starts[0][1]), settings.exposed_fraction
    )
    is_small = len(graph.nodes) <= SMALL_GRAPH
    if search.is_exact(axes) or not is_small:
        restarts = 1
    elif search.is_tiny:
        restarts = len(starts)
    else:
        restarts = 2
    found: list[tuple[Choices, float]] = []
    others: list[tuple[float, Choices, Sharding]] = []

    def keep(roles: Choices, sharding: Sharding, gain: float) -> None:
        choices = replace(roles, axes=tuple(axes), entries=record(graph, sharding, axes))
        if all(choices.entries != other.entries for other, _ in found):
            found.append((choices, gain))

    for exposed_fraction in [
        settings.exposed_fraction,
        *(_OTHER_EXPOSED_FRACTIONS if is_small and settings.exposed_fraction < 1 else ()),
    ]:
        search.exposed_fraction = exposed_fraction
        ranked = sorted(((search.cost(start), roles, start) for roles, start in starts), key=_first)
        results = [ranked[0]]
        for _, roles, start in ranked[: restarts if search.is_tiny or not found else 1]:
            sharding, cost = search.run(start, axes, go_on)
            results.append((cost, roles, sharding))
        cost, roles, sharding = min(results, key=_first)
        others = others or [entry for entry in ranked if entry[0] < cost * _MAY_WIN]
        keep(roles, sharding, ranked[0][0] / (cost or 1))
    for _, roles, start in others[:recipes]:
        keep(roles, start, 1.0)
    return found


def _fully_sharded(
    candidates: CandidateSearch, plain: Sharding, roles: Choices, options: Options
) -> Sharding:
    """Returns a sharding with its parameters stored in shards along the batch axes, as FSDP stores them."""
    graph, hints, mesh = (
        candidates.problem.graph,
        candidates.problem.captured.hints,
        options.mesh.stage(0),
    )
    layouts = dict(plain.layouts)
    for tensor, port in graph.ports.items():
        if port.role is Role.PARAMETER:
            layouts[tensor] = sharded_further(plain.in_use[port.key], tensor.shape, roles.batch_axes, mesh)
    entries = record(graph, replace(plain, layouts=layouts), roles.batch_axes)
    return follow(graph, plain, replace(roles, axes=roles.batch_axes, entries=entries), mesh, hints, {})
