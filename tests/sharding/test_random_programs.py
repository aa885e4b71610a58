"""Whatever the hints, a plan gives the results of one device and keeps each hint."""

import pytest

import meshwright as mw
from tests.sharding.random_programs import random_case


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program_under_random_hints(seed):
    model, batch, options = random_case(seed)
    errors = mw.verify(model, batch, mw.plan(model, batch, **options))
    assert {"loss", "entry.weight.grad"} <= errors.keys()
    assert max(errors.values()) < 1e-9
