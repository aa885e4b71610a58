"""A shard in a file is never taken for the full tensor."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import meshwright as mw
from meshwright.errors import UsageError
from meshwright.runtime.eager.tensor import ShardedTensor
from tests.eager.subjects import FSDP, PP, is_first, three_four, values
from tests.training.decoder import Decoder, assert_equal, text, twins

ADVICE = r"mw\.save.*mw\.full_state_dict"


def trained(mesh):
    model, _ = twins(mesh, Decoder(layers=2), text(4), search=False)
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    torch.manual_seed(1)
    model(**text(4)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def saved_by_the_first(mesh, folder):
    model, optimizer = trained(mesh)
    before = mw.full_state_dict(model)
    if is_first():
        with pytest.warns(UserWarning, match=ADVICE):
            torch.save([model.state_dict(), optimizer.state_dict()], folder / "all.pt")
    dist.barrier()
    for owner, state in zip((model, optimizer), torch.load(folder / "all.pt")):
        if not is_first():
            with pytest.raises(UsageError, match=f"rank 0's shard.*{ADVICE}"):
                owner.load_state_dict(state)
    assert_equal(mw.full_state_dict(model), before)


@pytest.mark.parametrize("mesh", [FSDP, PP], ids=str)
def test_another_ranks_shards_are_refused(two_ranks, mesh, tmp_path):
    two_ranks.run(saved_by_the_first, mesh, tmp_path)
    weights = torch.load(tmp_path / "all.pt")[0]
    assert isinstance(weights["blocks.0.up.weight"], ShardedTensor)
    assert 0 < weights["blocks.0.up.weight"].to_local().numel() <= 7 * 12
    with pytest.raises(RuntimeError, match=ADVICE):
        Decoder(layers=2).load_state_dict(weights)


def saved_by_each(mesh, folder):
    model, optimizer = trained(mesh)
    file = folder / f"{dist.get_rank()}.pt"
    with warnings.catch_warnings(action="ignore"):
        torch.save([model.state_dict(), optimizer.state_dict()], file)
    step(model, optimizer)
    after = mw.full_state_dict(model)
    for owner, state in zip((model, optimizer), torch.load(file)):
        owner.load_state_dict(state)
    step(model, optimizer)
    assert_equal(mw.full_state_dict(model), after)


@pytest.mark.parametrize("mesh", [FSDP, PP], ids=str)
def test_a_file_for_each_rank_loads(two_ranks, mesh, tmp_path):
    two_ranks.run(saved_by_each, mesh, tmp_path)


def saved_as_stock_dtensors(folder):
    model, w = three_four()
    stock = DTensor.from_local(w.data.to_local() * 2, w.device_mesh, w.placements)
    torch.save({"weight": stock}, folder / f"{dist.get_rank()}.pt")
    dist.barrier()
    with pytest.raises(UsageError, match=ADVICE):
        model.load_state_dict(torch.load(folder / f"{1 - dist.get_rank()}.pt"))
    model.load_state_dict(torch.load(folder / f"{dist.get_rank()}.pt"))
    return values(w)


def test_files_of_stock_dtensors_load_only_on_their_own_rank(two_ranks, tmp_path):
    assert two_ranks.run(saved_as_stock_dtensors, tmp_path) == [[6, 8]] * 2


def replicated(folder):
    model, w = three_four()
    norm = w.detach().norm()
    mw.save(folder / "checkpoint", model, None, norm=norm)
    assert mw.load(folder / "checkpoint", model, None)["norm"] == 5
    if is_first():
        with warnings.catch_warnings(action="error"):
            torch.save(norm, folder / "norm.pt")


def test_a_replicated_result_is_saved_as_a_plain_tensor(two_ranks, tmp_path):
    two_ranks.run(replicated, tmp_path)
    norm = torch.load(tmp_path / "norm.pt")
    assert type(norm) is torch.Tensor and norm == 5
