"""Norms, dropout and recurrent layers on CUDA's path: their values, and how many kernels they launch."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn

import meshwright as mw
from tests.gpu.twins import assert_close
from tests.passes.test_native_kernels import RECURRENT, convolutions, wrapped
from tests.rig import counting

LAYERS = {
    "batch norm": convolutions,
    "rms norm": lambda: wrapped(nn.Linear(3, 4), nn.RMSNorm(4)),
    "gru": lambda: wrapped(nn.Linear(3, 4), nn.GRU(4, 5, num_layers=2, bidirectional=True, batch_first=True)),
    **{
        name: lambda name=name: wrapped(nn.Linear(3, 4), RECURRENT[name]())
        for name in ("lstm cell", "gru cell")
    },
}


def kernels_of_a_step_that_equals_the_cpus(name):
    single, x = LAYERS[name]().double(), torch.randn(5, 6, 3).double()
    mesh = mw.Mesh(dp=dist.get_world_size() if dist.is_initialized() else 1)
    parallel = mw.parallelize(
        copy.deepcopy(single).cuda(), (x.cuda(),), mesh=mesh, search=False, compile=False
    )
    found = []
    with counting() as counts:
        for model, batch in ((parallel, x.cuda()), (single, x)):
            (loss := model(batch)).backward()
            found.append({"loss": loss, **model.state_dict()})
            found[-1] |= {f"{key}.grad": p.grad for key, p in model.named_parameters()}
    assert_close({key: tensor.cpu() for key, tensor in found[0].items()}, found[1], 1e-9)
    assert not parallel.plan.fallbacks
    return set(counts.kernels)


@pytest.mark.parametrize(
    ("name", "ranks", "expected"),
    [
        ("batch norm", 1, {"native_batch_norm", "native_batch_norm_backward"}),
        ("batch norm", 2, {"batch_norm_stats", "batch_norm_elemt", "batch_norm_backward_elemt"}),
        ("rms norm", 2, {"_fused_rms_norm", "_fused_rms_norm_backward"}),
        ("gru", 2, {"_thnn_fused_gru_cell"}),
        ("gru cell", 2, {"_thnn_fused_gru_cell", "_thnn_fused_gru_cell_backward"}),
        ("lstm cell", 2, {"_thnn_fused_lstm_cell", "_thnn_fused_lstm_cell_backward_impl"}),
    ],
)
def test_a_layer_runs_cudas_kernels(rig, name, ranks, expected):
    assert all(
        expected <= kernels for kernels in rig(ranks).run(kernels_of_a_step_that_equals_the_cpus, name)
    )


def kernels_of_a_resnet(depths):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 12, 16, 20], depths=depths, num_labels=3)
    single = hf.ResNetForImageClassification(config).cuda().train()
    batch = {"pixel_values": torch.randn(2, 3, 64, 64).cuda(), "labels": torch.tensor([0, 2]).cuda()}
    found = []
    for model in (mw.parallelize(copy.deepcopy(single), batch, compile=False), single):
        with counting() as counts:
            model(**batch).loss.backward()
        found.append(counts.kernels)
    return found


def test_resnet_50_launches_about_as_many_kernels_as_it_does_eagerly(rig):
    ((ours, eager),) = rig(1).run(kernels_of_a_resnet, [3, 4, 6, 3])
    assert ours.total() <= 1.1 * eager.total()
