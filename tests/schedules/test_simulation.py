import random

import pytest

from meshwright.schedules import make_schedule, simulate
from tests.schedules.cases import needs, random_routes, random_schedule


def starts(schedule, delays):
    return [[slot.start for slot in slots] for slots in simulate(schedule, lambda action: 1, delays)]


def test_transfers_overlap_compute():
    assert starts(make_schedule("gpipe", 2, 1, 3), {(0, 1): 0.5, (1, 0): 0.25}) == [
        [0, 1, 2, 5.75, 6.75, 7.75],
        [1.5, 2.5, 3.5, 4.5, 5.5, 6.5],
    ]


def test_transfers_between_two_ranks_queue():
    assert starts(make_schedule("gpipe", 2, 1, 3), {(0, 1): 10})[1][:3] == [11, 21, 31]


def test_routes_between_the_same_ranks_share_a_link():
    schedule = make_schedule("gpipe", 2, 2, 1).forward_only()
    assert starts(schedule, {(0, 1): 10, (0, 3): 20}) == [[0, 12], [11, 31]]


def test_a_route_may_skip_stages_and_has_its_own_link():
    assert starts(make_schedule("1f1b", 3, 1, 1), {(0, 1): 2, (0, 2): 10, (2, 0): 5}) == [
        [0, 18],
        [3, 13],
        [11, 12],
    ]


def test_a_route_within_a_rank_is_free():
    schedule = make_schedule("zero-bubble-v", 2, 2, 3)
    assert starts(schedule, {(1, 2): 9, (2, 1): 9, (0, 3): 9}) == starts(schedule, {})


@pytest.mark.parametrize("has_delays", [False, True])
def test_every_action_starts_as_soon_as_it_may(has_delays):
    for seed in range(40):
        rng = random.Random(seed)
        schedule = random_schedule(rng)
        homes = schedule.homes
        costs = {action: rng.randint(0, 5) for order in schedule.orders for action in order}
        delays = {route: rng.randint(1, 5) for route in random_routes(rng, len(homes)) if has_delays}
        timeline = simulate(schedule, costs.get, delays)
        ends = {slot.action: slot.end for slots in timeline for slot in slots}
        for order, slots in zip(schedule.orders, timeline):
            assert tuple(slot.action for slot in slots) == order
            free = 0
            for action, start, end in slots:
                arrivals = [
                    ends[action._replace(stage=source)] + delay
                    for (source, target), delay in delays.items()
                    if target == action.stage
                    and homes[source] != homes[target]
                    and (source < target) == (action.phase == "F")
                    and action.phase != "W"
                ]
                earliest = max([free, *arrivals, *(ends[need] for need in needs(action, len(homes)))])
                # Only a queue on a link can hold a message back further.
                assert start >= earliest if arrivals else start == earliest
                assert end == start + costs[action]
                free = end
