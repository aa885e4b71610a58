from itertools import accumulate

import pytest

from meshwright.errors import PlanError
from meshwright.schedules import SCHEDULES, default_chunks, make_schedule
from meshwright.schedules.checks import check_schedule
from tests.schedules.cases import FORMS, idle_time, sizes, spelled


def most_held(order):
    return max(accumulate({"F": 1, "B": -1, "I": 0, "W": -1}[action.phase] for action in order))


@pytest.mark.parametrize(("name", "chunks"), [form for form in FORMS if "zero" not in form[0]])
def test_the_bubble_is_the_textbooks(name, chunks):
    for ranks, microbatches in sizes(name):
        bubble = idle_time(name, ranks, chunks, microbatches) / (3 * chunks * microbatches)
        if chunks == 1 or microbatches >= ranks:
            assert bubble == (ranks - 1) / (microbatches * chunks)


@pytest.mark.parametrize(("name", "chunks"), [("zero-bubble", 1), ("zero-bubble-v", 2)])
def test_zero_bubble_idles_less_than_1f1b_in_the_same_memory(name, chunks):
    for ranks, microbatches in sizes(name):
        idle = idle_time(name, ranks, chunks, microbatches)
        assert idle <= 2 * chunks * (ranks - 1)  # 1F1B has 3 for this 2.
        if microbatches >= chunks * ranks:
            assert idle == ranks - 1  # No schedule gets the first microbatch to the last rank sooner.
        assert max(map(most_held, make_schedule(name, ranks, chunks, microbatches).orders)) <= chunks * ranks


@pytest.mark.parametrize(
    ("name", "held"),
    [
        ("1f1b", [4, 3, 2, 1]),
        ("zero-bubble", [4, 4, 4, 4]),
        ("zero-bubble-v", [8, 7, 6, 5, 4, 3, 2, 1]),
        ("interleaved", [8, 8, 7, 5, 4, 4, 3, 1]),
    ],
)
@pytest.mark.parametrize("microbatches", [16, 64])
def test_activations_in_flight_do_not_grow_with_microbatches(name, held, microbatches):
    schedule = make_schedule(name, 4, default_chunks(name), microbatches)
    assert [schedule.in_flight(stage) for stage in range(schedule.stages)] == held


def test_gpipe_holds_every_microbatch():
    assert make_schedule("gpipe", 2, 1, 7).in_flight(1) == 7


def test_the_orders_of_1f1b():
    assert [spelled(order) for order in make_schedule("1f1b", 1, 1, 3).orders] == ["F0 B0 F1 B1 F2 B2"]
    assert [spelled(order) for order in make_schedule("1f1b", 2, 1, 3).orders] == [
        "F0 F1 B0 F2 B1 B2",
        "F0 B0 F1 B1 F2 B2",
    ]


@pytest.mark.parametrize(
    ("name", "homes", "splits"),
    [
        ("gpipe", (0, 1, 2), False),
        ("1f1b", (0, 1, 2), False),
        ("interleaved", (0, 1, 2, 0, 1, 2), False),
        ("zero-bubble", (0, 1, 2), True),
        ("zero-bubble-v", (0, 1, 2, 2, 1, 0), True),
    ],
)
def test_a_schedule_describes_itself(name, homes, splits):
    schedule = make_schedule(name, 3, default_chunks(name), 5)
    assert (schedule.homes, schedule.stages, schedule.microbatches) == (homes, len(homes), 5)
    assert schedule.splits_backward == splits
    assert make_schedule(name, 3, default_chunks(name), 5) is schedule


@pytest.mark.parametrize(("name", "chunks"), FORMS)
def test_a_short_batch_is_a_whole_schedule_on_the_same_homes(name, chunks):
    schedule = make_schedule(name, 3, chunks, 7)
    for count in range(1, 9):
        check_schedule(schedule.limited(count), 3, chunks, min(count, 7))
        assert schedule.limited(count).homes == schedule.homes


def test_evaluation_is_one_forward_through_every_stage():
    schedule = make_schedule("zero-bubble-v", 2, 2, 4).forward_only()
    assert schedule.orders == ((("F", 0, 0), ("F", 3, 0)), (("F", 1, 0), ("F", 2, 0)))
    assert (schedule.microbatches, schedule.splits_backward, schedule.in_flight(0)) == (1, False, 1)


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (("1f1b", 2, 2, 4), "Set chunks=1"),
        (("zero-bubble", 2, 3, 4), "Set chunks=1"),
        (("zero-bubble-v", 2, 1, 4), "Set chunks=2"),
        (("interleaved", 4, 2, 3), "Set microbatches=4 or more"),
        (("gpipe", 2, 1, 0), "microbatches=0 .* 1 or more"),
        (("gpipe", 2, 1.5, 2), "chunks=1.5 .* whole number"),
        (("1F1B", 2, 1, 4), ".*".join(SCHEDULES)),
    ],
)
def test_an_error_says_what_to_change(arguments, fix):
    with pytest.raises(PlanError, match=fix):
        make_schedule(*arguments)
