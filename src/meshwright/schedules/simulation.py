"""Simulates when each action of a schedule starts and ends, given what actions and messages cost."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import NamedTuple

from meshwright.schedules.actions import Action, Phase, Schedule

Route = tuple[int, int]  # From one stage to another: activations to a later one, gradients to an earlier.


class Slot(NamedTuple):
    """An action, with the times at which it starts and ends."""

    action: Action
    start: float
    end: float


def simulate(
    schedule: Schedule, duration: Callable[[Action], float], delays: Mapping[Route, float]
) -> list[list[Slot]]:
    """Returns each rank's slots. An action starts as soon as its rank is free and its messages have arrived.

    `delays` holds the time of one microbatch's message on each route. Messages overlap compute, but those
    from one rank to another queue behind one another. Neighbouring stages wait for each other even if
    `delays` has no route between them.
    """
    assert len(schedule.sequence) == sum(map(len, schedule.orders)), "the schedule deadlocks"
    pp_ranks = schedule.homes
    # All that follows is kept by direction, backward then forward, and then by stage.
    arrivals = [[[0.0] * schedule.microbatches for _ in pp_ranks] for _ in range(2)]
    exits = _exits(pp_ranks, delays)
    rank_free = [0.0] * len(schedule.orders)
    link_free: list[dict[int, float]] = [defaultdict(float) for _ in schedule.orders]
    slots: list[list[Slot]] = [[] for _ in schedule.orders]
    for action in schedule.sequence:
        phase, stage, microbatch = action
        rank, is_forward = pp_ranks[stage], phase is Phase.FORWARD
        start = max(rank_free[rank], arrivals[is_forward][stage][microbatch])
        end = rank_free[rank] = start + duration(action)
        slots[rank].append(Slot(action, start, end))
        if phase is Phase.WEIGHTS:
            continue
        for target, delay in exits[is_forward][stage]:
            arrival = end
            if delay is not None:
                links, peer = link_free[rank], pp_ranks[target]
                arrival = links[peer] = max(end, links[peer]) + delay
            if arrival > arrivals[is_forward][target][microbatch]:
                arrivals[is_forward][target][microbatch] = arrival
    return slots


def _exits(
    pp_ranks: tuple[int, ...], delays: Mapping[Route, float]
) -> list[list[list[tuple[int, float | None]]]]:
    """Returns, by direction and stage, the stages on other ranks that wait for it, nearest first.

    Each comes with the delay of its message, or None if it waits without one.
    """
    neighbours = list(pairwise(range(len(pp_ranks))))
    routes = {*delays, *neighbours, *((later, earlier) for earlier, later in neighbours)}
    exits: list[list[list[tuple[int, float | None]]]] = [[[] for _ in pp_ranks] for _ in range(2)]
    for source, target in sorted(routes, key=lambda route: abs(route[0] - route[1])):
        if pp_ranks[source] != pp_ranks[target]:
            exits[source < target][source].append((target, delays.get((source, target))))
    return exits
