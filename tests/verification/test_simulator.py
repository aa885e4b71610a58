"""The simulator carries collectives out, and catches ranks that talk past each other."""

import pytest
import torch

from meshwright.errors import VerificationError
from meshwright.ir.layout import Layout
from meshwright.ir.mesh import Mesh
from meshwright.verification.simulator import MAX_SIMULATED_RANKS, Simulator, assemble

PAIR, GRID = Mesh(a=2), Mesh(a=2, b=3)


def reduce(rank, axes=("a",), reduction="sum", size=2, dtype=torch.float32):
    return rank.transport.all_reduce(torch.full((size,), rank.number, dtype=dtype), reduction, axes)


def test_a_reduction_stays_within_its_group_and_is_logged():
    simulator = Simulator(GRID)
    results = simulator.run(lambda rank: (reduce(rank, ("b",))()[0], reduce(rank, ("a",), "max")()[0]))
    assert [results[rank] for rank in GRID] == [(3, 3), (3, 4), (3, 5), (12, 3), (12, 4), (12, 5)]
    assert simulator.log == [("all_reduce", 8, ("b",)), ("all_reduce", 8, ("a",))]


def test_ranks_may_wait_for_collectives_in_any_order():
    def task(rank):
        pending = [reduce(rank, size=size) for size in (1, 2)]
        return [len(wait()) for wait in (reversed(pending) if rank.number else pending)]

    assert Simulator(PAIR).run(task) == {0: [1, 2], 1: [2, 1]}


@pytest.mark.parametrize(
    "other",
    [
        lambda rank: reduce(rank, size=3),
        lambda rank: reduce(rank, reduction="max"),
        lambda rank: reduce(rank, dtype=torch.int32),
        lambda rank: rank.transport.all_gather(torch.zeros(2), [2, 2], ("a",)),
    ],
    ids=["size", "reduction", "dtype", "op"],
)
def test_mismatched_collectives_are_caught(other):
    with pytest.raises(VerificationError, match="Mismatched collectives"):
        Simulator(PAIR).run(lambda rank: (other if rank.number else reduce)(rank)())


def test_ranks_that_disagree_on_the_sizes_of_pieces_are_caught():
    def task(rank):
        return rank.transport.all_to_all(torch.zeros(3), [1, 2], [1, 2], ("a",))()

    with pytest.raises(VerificationError, match="Mismatched collectives"):
        Simulator(PAIR).run(task)


def test_a_mismatch_is_caught_though_no_rank_waits_for_it():
    with pytest.raises(VerificationError, match="Mismatched collectives"):
        Simulator(PAIR).run(lambda rank: reduce(rank, size=1 + rank.number))


def test_a_cycle_of_waits_is_a_deadlock():
    def task(rank):
        for axis in "ab" if rank.number in (0, 3) else "ba":
            reduce(rank, (axis,))()

    with pytest.raises(VerificationError, match=r"Deadlock: rank 0 waits for all_reduce over \('a',\)"):
        Simulator(Mesh(a=2, b=2)).run(task)


@pytest.mark.parametrize("absent", [0, 1])
def test_waiting_for_a_rank_that_has_finished_is_a_deadlock(absent):
    with pytest.raises(VerificationError, match=f"Deadlock: rank {1 - absent} waits"):
        Simulator(PAIR).run(lambda rank: rank.number == absent or reduce(rank)())


def test_a_collective_that_one_rank_skips_is_caught_though_none_waits():
    with pytest.raises(VerificationError, match=r"Ranks \[1\] never joined"):
        Simulator(PAIR).run(lambda rank: rank.number or reduce(rank))


def test_one_ranks_error_comes_first_and_the_simulator_can_run_again():
    simulator = Simulator(GRID)
    with pytest.raises(ZeroDivisionError):
        simulator.run(lambda rank: 1 / (rank.number - 4) and reduce(rank, ("a", "b"))())
    assert simulator.run(lambda rank: reduce(rank, ("a", "b"))()[0])[4] == 15


def test_replicas_must_agree_to_the_last_bit():
    whole, layout = torch.tensor([1.0, torch.nan, 3.0]), Layout.of(("a",), (3,), GRID)
    shards = {rank: whole.chunk(2)[rank // 3].clone() for rank in GRID}
    torch.testing.assert_close(assemble("w", shards, (3,), layout, GRID, {}), whole, equal_nan=True)
    shards[5] = shards[5].nextafter(torch.zeros(1))
    with pytest.raises(VerificationError, match="ranks 3 and 5 differ in w"):
        assemble("w", shards, (3,), layout, GRID, {})


def test_a_mesh_that_is_too_large_is_refused():
    with pytest.raises(VerificationError, match="small mesh"):
        Simulator(Mesh(a=MAX_SIMULATED_RANKS + 1))
