"""Parameters and gradients act as the full tensors, whatever is done with them."""

import pytest
import torch

from tests.eager.random_ops import pair, run_sequence
from tests.training.decoder import assert_equal, text

TWO = [{"fsdp": 2}, {"tp": 2}, {"pp": 2}, {"dp": 2}]
FOUR = [{"fsdp": 4}, {"fsdp": 2, "tp": 2}, {"pp": 2, "tp": 2}, {"dp": 2, "tp": 2}, {"fsdp": 2, "cp": 2}]
MORE = [{"pp": 2, "fsdp": 2}, {"tp": 4}, {"fsdp": 2, "ep": 2}, {"pp": 4}]
LENGTH = 60


def sequences(mesh, seeds):
    parallel, single = pair(mesh, zero=1) if list(mesh) == ["dp"] else pair(mesh)
    start = {name: tensor.clone() for name, tensor in single.state_dict().items()}
    for seed in seeds:
        torch.manual_seed(seed)
        batch = text(4)
        for model in (parallel, single):
            model.load_state_dict(start)
            model.zero_grad()
            model(**batch).loss.backward()
        assert run_sequence(parallel, single, seed, LENGTH) > LENGTH / 4
        with torch.no_grad():  # The step sees the writes too.
            assert_equal(parallel(**batch).loss.float(), single(**batch).loss.float())


@pytest.mark.parametrize("mesh", TWO, ids=str)
def test_on_two_ranks(two_ranks, mesh):
    two_ranks.run(sequences, mesh, range(5))


@pytest.mark.parametrize("mesh", FOUR, ids=str)
def test_on_four_ranks(four_ranks, mesh):
    four_ranks.run(sequences, mesh, range(12, 14))


@pytest.mark.full
@pytest.mark.parametrize("mesh", TWO + FOUR + MORE, ids=str)
def test_many_sequences(two_ranks, four_ranks, mesh):
    (two_ranks if mesh in TWO else four_ranks).run(sequences, mesh, range(100, 200))
