"""A run that is saved and resumed is the run that was never stopped."""

import contextlib
import functools
import random
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import meshwright as mw
from meshwright.checkpoint import folder, writing
from meshwright.errors import CheckpointError, UsageError
from meshwright.torch_internals import local_part
from tests.checkpoint.runs import Model, Run, Small, assert_identical, listed, on_first_rank, rows
from tests.ranks import Ranks
from tests.training.decoder import assert_equal, is_absent

ALONE = {"dp": 1}


def saving_changes_nothing(path, mesh):
    saving = Run(mesh, lambda: Model(dropout=0.3, blocks=1))
    saving.save(path / "0")
    assert not saving.optimizer.state
    losses = saving.train(2)
    saving.save(path / "2")
    losses += saving.train(2)
    run = Run(mesh, lambda: Model(dropout=0.3, blocks=1))
    assert run.train(4) == losses
    unbroken = run.weights()
    run.start(torch.optim.AdamW)
    for step in (2, 0):  # Into a fresh optimizer, and then back to before it had any state.
        run.load(path / str(step))
        assert run.train(4 - step) == losses[step:]
        assert_identical(run.weights(), unbroken)


@pytest.mark.parametrize("mesh", [{"tp": 2}, {"pp": 2}], ids=str)
def test_resuming_is_bit_exact_with_dropout(two_ranks, tmp_path, mesh):
    two_ranks.run(saving_changes_nothing, tmp_path, mesh)


def decoder():
    return Model(blocks=2).double()


def leg(path, mesh, number):
    run = Run(mesh, decoder, seed=number, microbatches=2 if "pp" in mesh else 1, passes=[])
    assert ("pp" in mesh) == any(map(is_absent, run.model.parameters()))
    if number:
        assert run.load(path / "run") == {"leg": number - 1}
    losses = run.train(2)
    run.save(path / "run", leg=number)
    mw.export(path / "export", run.model)
    return losses


def test_a_run_moves_from_plan_to_plan_and_exports_from_each(four_ranks, tmp_path):
    single = Run(None, decoder)

    def check(losses):
        """Stock readers see fused QKV in its original order."""
        assert_equal(losses, single.train(2))
        expected = dict(single.model.state_dict())
        assert_equal(load_file(tmp_path / "export" / "model.safetensors"), expected)
        dcp_to_torch_save(next(tmp_path.glob("run/save-*")), tmp_path / "whole.pt")
        whole = torch.load(tmp_path / "whole.pt", weights_only=False)
        assert_equal(whole["model.blocks.0.qkv.weight"], expected["blocks.0.qkv.weight"])

    check(four_ranks.run(leg, tmp_path, {"fsdp": 2, "tp": 2}, 0)[0])
    with contextlib.closing(Ranks(3, tmp_path)) as three_ranks:
        check(three_ranks.run(leg, tmp_path, {"pp": 3}, 1)[0])
    with torch.random.fork_rng(devices=[]):
        losses = leg(tmp_path, ALONE, 2)
    check(losses)
    check(four_ranks.run(leg, tmp_path, {"pp": 2, "fsdp": 2}, 3)[0])


def with_empty_shards(path, is_saving):
    torch.manual_seed(is_saving)
    hints = {"up.weight": ("tp", None)} if is_saving else {"down.weight": ("tp", None)}
    model = mw.parallelize(Small(5, 3), rows(4, 5), mesh=mw.Mesh(tp=4), hints=hints)
    (mw.save if is_saving else mw.load)(path, model, None)
    return local_part(model.up.weight).numel(), listed(mw.full_state_dict(model))


def test_an_empty_shard_shadows_no_real_one(four_ranks, tmp_path):
    elements, weights = four_ranks.run(with_empty_shards, tmp_path, True)[3]
    assert elements == 0
    assert four_ranks.run(with_empty_shards, tmp_path, False)[0][1] == weights


def other_optimizers(path):
    run = Run({"dp": 2}, zero=1)
    for kind in (
        functools.partial(torch.optim.SGD, momentum=0.9),
        functools.partial(torch.optim.AdamW, fused=True, amsgrad=True),
        torch.optim.NAdam,
    ):
        run.start(kind)
        run.train(2)
        run.save(path)
        losses = run.train(2)
        run.start(kind)
        run.load(path)
        assert run.train(2) == losses


def test_other_optimizers(two_ranks, tmp_path):
    two_ranks.run(other_optimizers, tmp_path)


def test_state_of_another_shape_and_several_optimizers(tmp_path):
    def build():
        model = mw.parallelize(Small(), rows())
        return model, [
            torch.optim.Adafactor(model.up.parameters()),
            torch.optim.Adam(model.down.parameters()),
        ]

    def step(model, optimizers):
        model(**rows()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return mw.full_state_dict(model)

    first, second = build(), build()
    step(*first)
    mw.save(tmp_path, *first)
    expected = step(*first)
    second[0](**rows()).backward()  # Loading drops gradients that belong to other weights.
    mw.load(tmp_path, *second)
    assert_identical(step(*second), expected)


def test_the_loss_scale_is_restored(tmp_path):
    first, second = (mw.parallelize(Small(), rows(), precision="fp16") for _ in range(2))
    optimizer = torch.optim.SGD(first.parameters())
    (first(**rows()) * torch.inf).backward()
    optimizer.step()
    mw.save(tmp_path, first, None)
    assert second._meshwright_state.loss_scale.state_dict() != first._meshwright_state.loss_scale.state_dict()
    mw.load(tmp_path, second, None)
    assert second._meshwright_state.loss_scale.state_dict() == first._meshwright_state.loss_scale.state_dict()


class Remembering(Small):
    notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_extras_and_generators_come_back(tmp_path):
    model = mw.parallelize(Remembering(), rows())
    model.notes = {"seen": 3}
    plain = {
        "out": tmp_path,
        "best": np.float32(0.5),
        "tags": {"a"},
        "nested": {1: (None, b"x")},
        "random": "é",
    }
    mw.save(tmp_path, model, None, order=np.arange(3), average=[nn.Linear(2, 2, bias=False)], **plain)
    draws, model.notes = (random.random(), np.random.rand(), torch.rand(())), None
    extra = mw.load(tmp_path, model, None)
    assert (random.random(), np.random.rand(), torch.rand(())) == draws
    assert extra.pop("order").tolist() == [0, 1, 2]
    assert list(extra.pop("average")[0]) == ["weight"]
    assert extra == plain
    assert model.notes == {"seen": 3}


def extras_by_rank(path):
    run = Run({"fsdp": 2})
    run.save(path, position=dist.get_rank() + 10)
    assert run.load(path) == {"position": dist.get_rank() + 10}
    with pytest.raises(CheckpointError, match=r"'average' holds tensors that are sharded"):
        run.save(path, average=run.model.state_dict())
    with pytest.raises(CheckpointError, match=r"on rank 1.*'hook' is not plain data"):
        run.save(path, hook=print if dist.get_rank() else None)
    with pytest.raises(CheckpointError, match="same path"):
        run.save(path / str(dist.get_rank()))


def test_each_rank_has_its_own_extras_until_their_number_changes(two_ranks, tmp_path):
    two_ranks.run(extras_by_rank, tmp_path)
    assert Run(ALONE).load(tmp_path) == {"position": 10}


def in_background(path):
    run, may_write, write = Run({"fsdp": 2}), threading.Event(), writing.write_archive
    run.train(1)
    with mock.patch.object(writing, "write_archive", lambda *args: may_write.wait(60) and write(*args)):
        pending = run.save(path / "run", mw.save_in_background)
        losses = run.train(2)
        assert not pending.done()
        assert not (path / "run").exists()
        on_first_rank(lambda: (path / "run" / "tokenizer").mkdir(parents=True))
        may_write.set()
        losses += run.train(2)
        run.load(path / "run")
    assert run.train(4) == losses
    run.save(path / "run" / folder.MANIFEST, mw.save_in_background)
    with pytest.raises(CheckpointError, match="is a file"):
        run.save(path / "run")


def test_a_background_save_holds_the_state_at_its_call(two_ranks, tmp_path):
    two_ranks.run(in_background, tmp_path)


def test_only_a_parallel_model_and_its_own_optimizer_are_taken(tmp_path):
    with pytest.raises(UsageError, match=r"mw\.save takes the module"):
        mw.save(tmp_path, Small(), None)
    model = mw.parallelize(Small(), rows())
    with pytest.raises(CheckpointError, match="no parameter of the model"):
        mw.save(tmp_path, model, torch.optim.SGD(Small().parameters()))
    with pytest.raises(CheckpointError, match="optimizer is a dict"):
        mw.save(tmp_path, model, {"step": 3})
    assert not any(tmp_path.iterdir())
