import pytest
import torch.distributed as dist

from meshwright.distributed import faults, process_group
from meshwright.errors import JobError

HEAD = "NCCL error in: ProcessGroupNCCL.cpp:2007"


@pytest.fixture
def store(monkeypatch):
    """Rank 0 of a watched job of two."""
    monkeypatch.setattr(faults, "_GRACE_SECONDS", 0.2)
    monkeypatch.setattr(faults, "_boards", [faults._Board(store := dist.HashStore(), 0, 2)])
    return store


@pytest.mark.parametrize(
    "words",
    [
        "invalid usage\nncclInvalidUsage\nLast error:\nDuplicate GPU detected : rank 0 and rank 1",
        "unhandled cuda error\nncclUnhandledCudaError\nLast error:\nCuda failure 2 'out of memory'",
        "unhandled system error\nLast error:\nError while creating shared memory segment /dev/shm/nccl-x",
    ],
)
def test_an_error_of_nccl_is_shown_as_it_is_and_told_to_the_others(store, words):
    error = dist.DistBackendError(f"{HEAD}, {words}")
    assert faults.announce(error) is error
    assert words.rpartition("\n")[2].replace("'", "") in store.get("cause").decode().replace("'", "")


def test_a_peer_that_nccl_has_lost_is_explained_and_its_words_are_kept(store):
    store.set("cause", "Rank 1 failed first, with ValueError: x")
    words = f"{HEAD}, remote process exited or there was a network error\nLast error:\nNET/IB : error 12"
    shown = faults.announce(dist.DistBackendError(words))
    assert isinstance(shown, JobError)
    assert str(shown).startswith("Rank 1 failed first") and words in str(shown)


def test_a_rank_that_has_failed_does_not_wait_to_destroy_its_group(store, monkeypatch):
    calls = []
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "destroy_process_group", lambda: calls.append("destroyed"))
    process_group._leave()
    faults.announce(ValueError())
    process_group._leave()
    assert calls == ["destroyed"]
