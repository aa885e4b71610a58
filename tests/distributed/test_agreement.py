"""A mistake on any rank raises on every rank, and leaves the job able to go on."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import meshwright as mw
from meshwright.errors import BatchError, HintError, MeshError, MeshwrightError, UsageError
from tests.training.decoder import Decoder, assert_same_step, text, twins


def different_batches():
    own = dist.get_rank()
    with pytest.raises(BatchError, match="different batches"):
        mw.parallelize(Decoder(), text(rows=4 + own))
    torch.manual_seed(0)
    parallel, single = twins({"dp": 2})
    for batches in ([text(), text()], [text(4), text(5)], [text(), text(padded=True)], [text(), {"id": 1}]):
        with pytest.raises(BatchError, match="different batches"):
            parallel(**batches[own])
    assert_same_step(parallel, single, text())


def test_different_batches(two_ranks):
    two_ranks.run(different_batches)


def different_modes():
    parallel, _ = twins({"dp": 2})
    batch = text()
    with torch.set_grad_enabled(dist.get_rank() == 0), pytest.raises(UsageError, match="different programs"):
        parallel(**batch)
    with pytest.raises(UsageError, match="different programs"):
        parallel.train(dist.get_rank() == 0)(**batch)


def test_different_modes(two_ranks):
    two_ranks.run(different_modes)


def bad_options():
    for error, message, options in (
        (MeshError, "2 x 2 = 4 ranks", {"mesh": mw.Mesh(dp=2, tp=2)}),
        (HintError, "blocks.0.qkv.weight", {"hints": {"*.qvk.weight": ("dp", None)}}),
        (HintError, "names axis 'wide'", {"hints": {"*.qkv.weight": ("wide", None)}}),
        (HintError, "twice", {"hints": {"*.qkv.weight": ("dp", "dp")}}),
    ):
        with pytest.raises(error, match=message):
            mw.parallelize(Decoder(), text(), **options)
    is_odd = dist.get_rank() == 1
    with pytest.raises(MeshwrightError, match="matches no parameter"):
        mw.parallelize(Decoder(), text(), hints={"nothing": (None,)} if is_odd else None)
    with pytest.raises(UsageError, match="different plans"):
        mw.parallelize(Decoder(), text(), mesh=mw.Mesh(fsdp=2) if is_odd else mw.Mesh(dp=2))


def test_bad_meshes_and_hints(two_ranks):
    two_ranks.run(bad_options)


def shared_memory():
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4))
    model[1].weight = nn.Parameter(model[0].weight.T)
    with pytest.raises(UsageError, match=r"0\.weight and 1\.weight share memory"):
        mw.parallelize(model, (torch.randn(3, 4),), mesh=mw.Mesh(fsdp=2))


def test_weights_tied_only_by_their_memory_are_refused(two_ranks):
    two_ranks.run(shared_memory)


def test_backward_after_a_step_or_for_second_derivatives_is_refused():
    parallel, _ = twins({"dp": 1}, eager=False)
    with pytest.raises(UsageError, match="second derivative"):
        torch.autograd.grad(parallel(**text()).loss, parallel.embed.weight, create_graph=True)
    loss = parallel(**text()).loss
    with torch.no_grad():
        parallel.blocks[0].qkv.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
