import graphlib
import random
import re
from itertools import pairwise
from unittest import mock

import pytest

import meshwright as mw
from meshwright.errors import PlanError
from meshwright.schedules import SCHEDULES, make_schedule
from tests.schedules.cases import needs, random_schedule


@pytest.fixture(autouse=True)
def _forget_registered_schedules():
    with mock.patch.dict(SCHEDULES):
        yield


def made(orders, ranks=2, chunks=1, microbatches=2):
    mw.register_schedule("mine", lambda *sizes: orders)
    return make_schedule("mine", ranks, chunks, microbatches)


def parsed(text):
    """A word is a phase, a stage and a microbatch. A bar starts the next rank."""
    return [[(word[0], int(word[1]), int(word[2:])) for word in part.split()] for part in text.split("|")]


def test_registering_again_replaces_the_schedule():
    assert made(parsed("F00 F01 B00 B01 | F10 B10 F11 B11")).in_flight(0) == 2
    assert made(parsed("F00 B00 F01 B01 | F10 B10 F11 B11")).in_flight(0) == 1


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("F00 F01 B00 B01", "orders for 1 ranks"),
        ("F00 F01 B00 B01 |", "rank 1 holds the stages []"),
        ("F00 F01 B00 B01 F10 | F11 B10 B11", "rank 0 holds the stages [0, 1]"),
        ("F00 F01 B00 | F10 B10 F11 B11 B01", "stage 0 runs on ranks 0 and 1"),
        ("F00 F01 B00 B01 | F20 B20 F21 B21", "Number the stages from 0 to 1"),
        ("F00 F01 B00 | F10 B10 F11 B11", "rank 0 never runs B(stage 0, microbatch 1)"),
        ("F00 F01 | F10 F11", "never runs B(stage 0, microbatch 0)"),
        ("F00 F01 I00 I01 | F10 I10 F11 I11", "never runs W(stage 0, microbatch 0)"),
        ("F00 F00 F01 B00 B01 | F10 B10 F11 B11", "runs F(stage 0, microbatch 0) twice"),
        ("F00 F01 F02 B00 B01 | F10 B10 F11 B11", "Number the microbatches from 0 to 1"),
        ("F0-1 F00 F01 B00 B01 | F10 B10 F11 B11", "Number the microbatches from 0 to 1"),
        ("F00 F01 B01 B00 | F10 B10 F11 B11", "B(stage 0, microbatch 1) before B(stage 0, microbatch 0)"),
        ("F00 F01 B00 B01 | F10 I10 W10 F11 I11 W11", "mixes B with I or W"),
        ("F00 F01 X00 B01 | F10 B10 F11 B11", "gives rank 0 the action ('X', 0, 0)"),
        (
            "F00 B00 F01 B01 | F10 F11 B10 B11",
            "rank 0 waits at B(stage 0, microbatch 0) for B(stage 1, microbatch 0) of rank 1, and "
            "rank 1 waits at F(stage 1, microbatch 1) for F(stage 0, microbatch 1) of rank 0.",
        ),
        (
            "F00 F01 I00 W00 I01 W01 | F10 W10 I10 F11 I11 W11",
            "deadlocks, as rank 1 waits at W(stage 1, microbatch 0) for I(stage 1, microbatch 0) of rank 1.",
        ),
    ],
)
def test_a_faulty_schedule_is_refused_with_its_fault(text, fault):
    with pytest.raises(PlanError, match=re.escape(fault)):
        made(parsed(text))


@pytest.mark.parametrize("orders", [None, [None, None], [("F", 0, 0)], [[("F", 0)]], [[("F", 0.5, 0)]]])
def test_a_malformed_schedule_is_told_the_form(orders):
    with pytest.raises(PlanError, match=re.escape("(phase, stage, microbatch)")):
        made(orders)


@pytest.mark.parametrize(("name", "maker"), [("1f1b", print), ("", print), (print, "mine"), ("mine", [])])
def test_a_bad_registration_changes_nothing(name, maker):
    before = dict(SCHEDULES)
    with pytest.raises(PlanError):
        mw.register_schedule(name, maker)
    assert before == SCHEDULES


def has_cycle(orders, stages):
    graph = graphlib.TopologicalSorter(
        {action: needs(action, stages) for order in orders for action in order}
    )
    for order in orders:
        for earlier, later in pairwise(order):
            graph.add(later, earlier)
    try:
        graph.prepare()
    except graphlib.CycleError:
        return True
    return False


def test_a_schedule_is_refused_exactly_if_its_waits_form_a_cycle():
    verdicts = []
    for seed in range(150):
        rng = random.Random(seed)
        schedule = random_schedule(rng)
        orders = [list(order) for order in schedule.orders]
        order = rng.choice(orders)
        at = rng.randrange(len(order) - 1)
        if order[at][:2] != order[at + 1][:2]:
            order[at], order[at + 1] = order[at + 1], order[at]
        sizes = len(orders), schedule.stages // len(orders), schedule.microbatches
        verdicts.append(has_cycle(orders, schedule.stages))
        if verdicts[-1]:
            with pytest.raises(PlanError, match="deadlocks"):
                made(orders, *sizes)
        else:
            assert made(orders, *sizes).homes == schedule.homes
    assert 20 < sum(verdicts) < 130
