import random
from collections import Counter
from itertools import accumulate, permutations

import pytest

from meshwright.errors import PlanError
from meshwright.schedules import Action, Phase, Receive, Release, Send, instructions, make_schedule
from meshwright.schedules.messages import check_order
from tests.schedules.cases import FORMS, neighbour_routes, random_routes, random_schedule, sizes


def forward(stage, microbatch):
    return Action(Phase.FORWARD, stage, microbatch)


def backward(stage, microbatch):
    return Action(Phase.BACKWARD, stage, microbatch)


def key(message):
    return message.source, message.target, message.microbatch


def assert_delivers(schedule, routes):
    """Every message is sent once it is made, and received before it is used, in one order on both ranks."""
    orders, homes = instructions(schedule, routes), schedule.homes
    assert [tuple(step for step in order if isinstance(step, Action)) for order in orders] == [
        *schedule.orders
    ]
    places = {step: (rank, at) for rank, order in enumerate(orders) for at, step in enumerate(order)}
    crossing = [(source, target) for source, target in routes if homes[source] != homes[target]]
    counts = Counter(type(step) for order in orders for step in order)
    assert counts[Send] == counts[Receive] == counts[Release] == len(crossing) * schedule.microbatches
    for source, target in crossing:
        phase = "F" if source < target else "I" if schedule.splits_backward else "B"
        for microbatch in range(schedule.microbatches):
            sent, received, released = (
                places[k(source, target, microbatch)] for k in (Send, Receive, Release)
            )
            assert places[phase, source, microbatch] < sent < released
            assert received < places[phase, target, microbatch]
            assert (sent[0], released[0], received[0]) == (homes[source], homes[source], homes[target])
    posts = [[key(step) for step in order if isinstance(step, Send | Receive)] for order in orders]
    for one, other in permutations(range(len(orders)), 2):
        assert [post for post in posts[one] if other in (homes[post[0]], homes[post[1]])] == [
            post for post in posts[other] if one in (homes[post[0]], homes[post[1]])
        ]


@pytest.mark.parametrize(("name", "chunks"), FORMS)
def test_built_in_schedules_deliver_with_skips_short_batches_and_evaluation(name, chunks):
    rng = random.Random(0)
    for ranks, microbatches in rng.sample(sizes(name), 6):
        schedule = make_schedule(name, ranks, chunks, microbatches)
        routes = random_routes(rng, schedule.stages)
        assert_delivers(schedule, routes)
        assert_delivers(schedule.limited(rng.randint(1, microbatches)), routes)
        assert_delivers(schedule.forward_only(), [route for route in routes if route[0] < route[1]])


def test_any_schedule_that_ends_delivers_on_any_routes():
    for seed in range(80):
        rng = random.Random(seed)
        schedule = random_schedule(rng)
        # Frozen stages leave some routes out.
        assert_delivers(
            schedule, [route for route in random_routes(rng, schedule.stages) if rng.random() < 0.8]
        )


def test_a_receive_is_posted_before_the_action_that_hides_it():
    first, second = instructions(make_schedule("gpipe", 2, 1, 3), neighbour_routes(2))
    assert second[:4] == [Receive(0, 1, 0), Receive(0, 1, 1), forward(1, 0), Receive(0, 1, 2)]
    assert first[:4] == [forward(0, 0), Send(0, 1, 0), forward(0, 1), Send(0, 1, 1)]
    assert first.index(forward(0, 2)) < first.index(Release(0, 1, 0)) < first.index(backward(0, 0))


@pytest.mark.parametrize(("name", "chunks"), FORMS)
def test_send_buffers_do_not_pile_up(name, chunks):
    schedule = make_schedule(name, 3, chunks, 18)
    for order in instructions(schedule, neighbour_routes(schedule.stages)):
        assert max(accumulate({Send: 1, Release: -1}.get(type(step), 0) for step in order)) <= 3


def test_changing_the_result_leaves_the_cache_alone():
    schedule = make_schedule("1f1b", 2, 1, 2)
    instructions(schedule, [(0, 1)])[0].clear()
    assert instructions(schedule, [(0, 1)])[0][0] == forward(0, 0)


def exchange(first_posts, second_posts):
    """The middle of 1F1B, where an activation and a gradient pass each other."""
    return [
        [forward(0, 0), Send(0, 1, 0), forward(0, 1), *first_posts, backward(0, 0)],
        [Receive(0, 1, 0), forward(1, 0), backward(1, 0), *second_posts, forward(1, 1)],
    ]


def test_sends_that_cross_are_refused():
    check_order(exchange([Send(0, 1, 1), Receive(1, 0, 0)], [Receive(0, 1, 1), Send(1, 0, 0)]))
    with pytest.raises(
        PlanError, match=r"rank 0 waits at B.* Send\(stage 0 to 1.*rank 1 .* Send\(stage 1 to 0"
    ):
        check_order(exchange([Send(0, 1, 1), Receive(1, 0, 0)], [Send(1, 0, 0), Receive(0, 1, 1)]))


@pytest.mark.parametrize(
    "orders",
    [
        pytest.param(
            [
                [forward(0, 0), Send(0, 1, 0), forward(0, 1), Send(0, 1, 1)],
                [Receive(0, 1, 1), Receive(0, 1, 0), forward(1, 0), forward(1, 1)],
            ],
            id="receives that would need tags",
        ),
        pytest.param(
            [[forward(0, 0), Release(0, 1, 0), Send(0, 1, 0)], [Receive(0, 1, 0), forward(1, 0)]],
            id="a release before its send",
        ),
        pytest.param(
            [[forward(0, 0), Send(0, 1, 0)], [forward(1, 0), Receive(0, 1, 0)]], id="a receive after its use"
        ),
        pytest.param(
            [[forward(0, 0), Send(0, 1, 0), Send(0, 1, 0)], [Receive(0, 1, 0), forward(1, 0)]],
            id="a send that nobody receives",
        ),
        pytest.param(
            [
                [forward(0, 0), Send(0, 2, 0), Send(0, 1, 0)],
                [Receive(0, 1, 0), forward(1, 0), Send(1, 2, 0)],
                [Receive(1, 2, 0), Receive(0, 2, 0), forward(2, 0)],
            ],
            id="a cycle in which every pair of ranks agrees",
        ),
    ],
)
def test_other_orders_that_hang_are_refused(orders):
    with pytest.raises(PlanError, match="deadlock"):
        check_order(orders)
