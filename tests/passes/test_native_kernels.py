"""Norms, dropout and recurrent layers get their own kernels where layouts allow."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import meshwright as mw
from meshwright.ir.program import Reshard
from meshwright.kernels.recurrent import recurrent_layer, recurrent_layer_backward
from tests.models import Lambda, randomised
from tests.passes.subjects import checked, compiled


def _loss(self, x):
    result = self.layer(x)
    tensors = torch.utils._pytree.tree_leaves(result)
    return sum((part * (part + 1).sin()).mean() for part in tensors)


def wrapped(*layers):
    return randomised(Lambda(_loss, layer=nn.Sequential(*layers)))


def kernels(model, x, mesh, **options):
    step = compiled(model, (x,), mesh=mesh, search=False, **options)
    return Counter(op.name.removeprefix("mw.") for op in step.ops)


def convolutions(**norm):
    return wrapped(
        *(
            layer
            for _ in range(2)
            for layer in (nn.Conv1d(6, 6, 1, bias=False), nn.BatchNorm1d(6, **norm), nn.Tanh())
        )
    )


CHANNELS = {"layer.0.weight": ("tp", None, None), "layer.3.weight": ("tp", None, None)}


@pytest.mark.parametrize(
    ("mesh", "options", "is_whole"),
    [
        ({"dp": 1}, {}, True),
        ({"dp": 1}, {"recompute": "full", "precision": "bf16"}, True),
        ({"tp": 4}, {"hints": CHANNELS}, True),
        ({"dp": 4}, {}, False),
        ({"fsdp": 2, "tp": 2}, {"hints": CHANNELS, "recompute": "full"}, False),
    ],
)
def test_batch_norm_is_one_kernel_unless_the_batch_is_split(mesh, options, is_whole):
    model, x = convolutions(), torch.randn(5, 6, 3)
    found = kernels(model, x, mesh, **options)
    assert (found["batch_norm"] >= 2, found["batch_norm_backward"] == 2) == (is_whole, is_whole)
    assert bool(found["batch_normalize"]) != is_whole
    checked(model, (x,), mesh=mesh, **options)


def test_a_split_batch_norm_takes_one_all_reduce_in_forward():
    step = compiled(convolutions(), (torch.randn(5, 6, 3),), mesh={"dp": 2}, search=False)
    assert sum(op.target is Reshard.ALL_REDUCE and op.module == "layer.1" for op in step.program.forward) == 1


def test_a_split_batch_norm_loses_no_digits_to_a_large_mean():
    """In fp32, a mean square less a squared mean would be all rounding here."""
    norm, x = nn.BatchNorm1d(3, momentum=1.0), torch.randn(8, 3, 50) + 200
    errors = mw.verify(*(model := wrapped(norm), (x,)), mw.plan(model, (x,), mesh={"dp": 2}, search=False))
    assert errors["layer.0.running_var"] < 1e-4


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("norm", [{"affine": False}, {"track_running_stats": False}, {"momentum": 0.7}])
def test_batch_norm_with_each_option(norm, ranks):
    checked(convolutions(**norm), (torch.randn(5, 6, 3),), mesh={"dp": ranks})


def test_frozen_batch_norm_keeps_the_statistics_that_it_saw():
    def both_modes(self, x):
        return self.norm.train()(self.norm.eval()(x * self.scale).sin()).cos().mean()

    model = randomised(Lambda(both_modes, norm=nn.BatchNorm1d(6), scale=torch.randn(6)))
    checked(model, (torch.randn(5, 6),), mesh={"dp": 2})


@pytest.mark.parametrize(("mesh", "is_whole"), [({"fsdp": 2}, True), ({"tp": 4}, False)])
def test_rms_norm_is_one_kernel_unless_its_features_are_split(mesh, is_whole):
    model, x = wrapped(nn.Linear(4, 6), nn.RMSNorm(6)), torch.randn(5, 3, 4)
    hints = {"layer.0.weight": ("tp", None)} if "tp" in mesh else None
    found = kernels(model, x, mesh, hints=hints)
    assert (found["rms_norm"], found["rms_norm_backward"], found["rms_norm_sum"]) == (
        is_whole,
        is_whole,
        1 - is_whole,
    )
    checked(model, (x,), mesh=mesh, hints=hints)


def dropping():
    blocks = (
        nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Linear(4, 4), nn.Dropout(0.4)) for _ in range(2)
    )
    return wrapped(*blocks).double()


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_dropout_is_one_op_and_drops_what_it_did_in_several(recompute):
    model, x = dropping(), torch.randn(5, 4).double()
    found = kernels(model, x, {"dp": 2}, recompute=recompute)
    assert found["dropout"] >= 4 and not found["aten.bernoulli.p"]
    results = []
    for passes in (["native_kernels"], []):
        parallel = mw.parallelize(copy.deepcopy(model), (x,), recompute=recompute, passes=passes)
        torch.manual_seed(0)
        (loss := parallel(x)).backward()
        results.append([loss, *(p.grad for p in parallel.parameters())])
    torch.testing.assert_close(*results)


def test_a_global_draw_stays_apart_so_that_no_activation_is_gathered():
    model, x = dropping(), torch.randn(5, 4).double()
    found = kernels(model, x, {"dp": 2}, rng="global")
    assert (found["aten.bernoulli.p"], found["aten.native_dropout_backward.default"]) == (4, 8)
    assert not found["dropout"] and not found["all_gather"]
    checked(model, (x,), mesh={"dp": 2}, rng="global")


class Steps(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return self.cell(x[:, 1], self.cell(x[:, 0]))


DEEP = {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.3}
RECURRENT = {
    "lstm": lambda: nn.LSTM(4, 6, **DEEP),
    "projected lstm": lambda: nn.LSTM(4, 6, proj_size=2, bias=False, **DEEP),
    "gru": lambda: nn.GRU(4, 6, **DEEP),
    "rnn": lambda: nn.RNN(4, 6, nonlinearity="relu", batch_first=True),
    "lstm cell": lambda: Steps(nn.LSTMCell(4, 6)),
    "gru cell": lambda: Steps(nn.GRUCell(4, 6, bias=False)),
    "rnn cell": lambda: Steps(nn.RNNCell(4, 6)),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_splits_by_batch_and_into_microbatches(name):
    model, x = wrapped(RECURRENT[name]()), torch.randn(7, 3, 4)
    assert not kernels(model, x, {"dp": 2})["all_gather"]
    assert not checked(model, (x,), mesh={"dp": 2}, microbatches=2).fallbacks


def test_a_recurrent_layer_takes_any_length_with_one_capture():
    model = wrapped(nn.GRU(4, 6, batch_first=True))
    parallel = mw.parallelize(copy.deepcopy(model), (torch.randn(2, 3, 4),))
    torch.testing.assert_close(parallel(x := torch.randn(5, 9, 4)), model(x))
    assert len(parallel._meshwright_runner.step_cache._steps) == 1


@pytest.mark.parametrize("name", ["lstm", "gru cell"])
def test_a_recurrent_layer_in_bf16(name):
    checked(wrapped(RECURRENT[name]()), (torch.randn(7, 3, 4),), mesh={"dp": 2}, precision="bf16")


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(3),
    "rms norm": lambda: nn.RMSNorm(4),
    "lstm": lambda: nn.LSTM(4, 2, batch_first=True, bidirectional=True),
    **{name: RECURRENT[name] for name in ("lstm cell", "gru cell")},
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_gradient_penalty_goes_through_each_layer(name):
    def penalised(self, x):
        x = x * self.scale
        (slope,) = torch.autograd.grad(loss := _loss(self, x), x, create_graph=True)
        return loss + slope.square().sum()

    model = randomised(Lambda(penalised, layer=LAYERS[name](), scale=torch.randn(4))).double()
    checked(model, (torch.randn(5, 3, 4).double(),), mesh={"dp": 2})


@pytest.mark.parametrize(
    ("mesh", "options"),
    [({"dp": 1}, {}), ({"dp": 2, "tp": 2}, {"hints": {"layer.0.3.weight": ("tp", None)}})],
    ids=["whole", "in steps"],
)
@pytest.mark.filterwarnings("error::meshwright.errors.CompileWarning")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_the_kernels_are_compiled_with_their_neighbours(backend, mesh, options):
    """Under a compiler they are plain arithmetic, where they would otherwise call a native kernel."""
    norms = nn.Conv1d(3, 3, 1, bias=False), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(4, 4), nn.RMSNorm(4)
    model, x = wrapped(nn.Sequential(*norms), RECURRENT["lstm cell"]()), torch.randn(6, 3, 4)
    options = {**options, "passes": [*mw.passes.STANDARD, {"name": "compile", "backend": backend}]}
    step = compiled(model, (x,), mesh=mesh, search=False, **options)
    assert all(
        op.fusion for op in step.ops if op.name in ("mw.rms_norm", "mw.rms_normalize", "mw.batch_norm")
    )
    checked(model, (x,), mesh=mesh, **options)


def test_a_compiler_keeps_a_recurrent_layer_whole():
    x, state, weights = (
        torch.randn(7, 2, 3),
        torch.randn(1, 2, 4),
        list(nn.GRU(3, 4).requires_grad_(False).parameters()),
    )

    def both_ways(x, state, weights):
        results = recurrent_layer("gru", x, [state], weights)
        return recurrent_layer_backward("gru", results, x, [state], weights, (0, 2))

    traced = make_fx(both_ways, tracing_mode="symbolic")(x, state, weights)
    longer = torch.randn(9, 2, 3)
    torch.testing.assert_close(traced(longer, state, weights), both_ways(longer, state, weights))
