"""The watch finds what Python reads and changes, and leaves debuggers and coverage tools working."""

import itertools
import random
import signal
import sys

import numpy as np
import pytest
import torch
from torch import nn

from meshwright.capture.guards.outside_state import put_back
from meshwright.capture.guards.settings import SettingGuards
from meshwright.capture.watching.events import unwatched
from meshwright.capture.watching.watch import Watch
from tests.capture.setting_cases import CASES, Box, change_what_is_unread

CALLS = 0


def watched(function):
    """The settings and changes of two calls, as capture makes."""
    watch = Watch(nn.Module(), [], torch.Tensor)
    for _ in range(2):
        with watch.forward():
            function()
    assert watch.is_complete
    return watch.findings()


@pytest.mark.parametrize("name", CASES)
def test_a_change_to_what_was_read_fails_the_guards(name):
    read, change = CASES[name]()
    settings, changes = watched(read)
    guards = SettingGuards(settings)
    assert not changes
    assert guards.is_current()
    if name != "a_getter_in_c":
        change_what_is_unread()
        assert guards.changed() == []
    try:
        change(2.0)
        assert read() == 2.0
        assert not guards.is_current()
    finally:
        change(1.0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a_chain_through_locals", "ARGS.loss.beta"),
        ("a_chain_of_items", "CFG['a']['b']"),
        ("a_closure", "beta"),
        ("a_class_attribute", "Base.beta"),
        ("getenv", "environ['MW_TEST_BETA']"),
    ],
)
def test_a_setting_has_the_name_that_the_code_gives_it(name, expected):
    read, change = CASES[name]()
    guards = SettingGuards(watched(read)[0])
    change(2.0)
    changed = guards.changed()
    change(1.0)
    assert changed == [expected]


def test_what_a_call_makes_for_itself_is_neither_guarded_nor_undone():
    def build():
        box = Box(items=[])
        box.count = 1
        box.items.append(box.count)

    settings, changes = watched(build)
    assert not changes
    assert not any(isinstance(setting.location.container, list) for setting in settings)


def test_state_is_named_and_put_back():
    class Counted:
        calls = 0

    total, history, table, generator = 0, [], np.zeros(2), np.random.default_rng(0)
    own, flags, steps = random.Random(0), {}, itertools.count()

    def count():
        global CALLS
        nonlocal total
        CALLS += 1
        total += 1
        Counted.calls += 1
        history.append(generator.random() + own.random())
        table[0] += 1
        flags["is_loaded"] = True
        next(steps)

    changes = watched(count)[1]
    recurring = {change.name: change.line.number for change in changes if change.recurs}
    assert recurring.keys() == {
        "CALLS",
        "total",
        "Counted.calls",
        "history",
        "table",
        "generator",
        "own",
        "steps",
    }
    assert recurring["CALLS"] == count.__code__.co_firstlineno + 3
    put_back(changes, keeps_stand_ins=True)
    assert (CALLS, total, Counted.calls, history, table[0]) == (0, 0, 0, [], 0)
    assert (generator.random(), own.random()) == (
        np.random.default_rng(0).random(),
        random.Random(0).random(),
    )
    assert flags == {"is_loaded": True}


def test_a_signal_handler_is_no_part_of_the_model():
    signals = []
    earlier = signal.signal(signal.SIGUSR1, lambda number, frame: signals.append(number))
    try:
        changes = watched(lambda: signal.raise_signal(signal.SIGUSR1))[1]
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert len(signals) == 2
    assert not changes


def test_another_trace_function_gets_the_same_events():
    read, change = CASES["a_generator_and_a_handler"]()
    paused = unwatched(CASES["a_closure"]()[0])

    def events_of(run):
        events, earlier = [], sys.gettrace()

        def trace(frame, event, argument):
            if frame.f_code.co_filename == read.__code__.co_filename:
                events.append((event, frame.f_lineno))
            return trace

        sys.settrace(trace)
        try:
            result = run(lambda: (paused(), read()))
            assert sys.gettrace() is trace
        finally:
            sys.settrace(earlier)
        return events, result

    events, (settings, _) = events_of(watched)
    assert events == events_of(lambda function: (function(), function()))[0]
    guards = SettingGuards(settings)
    change(2.0)
    changed = guards.changed()
    change(1.0)
    assert changed == ["ARGS.loss.beta"]
