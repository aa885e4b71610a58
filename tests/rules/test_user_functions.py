"""Users' functions and ops: untouched, with a rule, under the checker, and on local shards."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.errors import CaptureError, HintError, PlanError, RuleError, UsageError
from meshwright.torch_internals import APPLY_IS_PYTHON
from tests.models import Lambda, plain_plan, verified_plan
from tests.rules.samples import real

MESH = {"dp": 2, "tp": 3}


class ScaledSine(torch.autograd.Function):
    """Its kernels cannot be traced."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return torch.from_numpy(np.sin(x.detach().numpy()) * weight.detach().numpy())

    @staticmethod
    def backward(ctx, grad):
        x, weight = (tensor.detach().numpy() for tensor in ctx.saved_tensors)
        for_weight = (grad.numpy() * np.sin(x)).reshape(-1, len(weight)).sum(0)
        return torch.from_numpy(grad.numpy() * np.cos(x) * weight), torch.from_numpy(for_weight)


class TracedForward(ScaledSine):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x.sin() * weight


@torch.library.custom_op("meshwright_tests::sine", mutates_args=())
def sine(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x.sin() * weight


@torch.library.custom_op("meshwright_tests::sine_backward", mutates_args=())
def sine_backward(grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
    return [grad * x.cos() * weight, (grad * x.sin()).flatten(0, -2).sum(0)]


sine.register_fake(lambda x, weight: torch.empty_like(x))  # Its backward has none.
sine.register_autograd(
    lambda ctx, grad: tuple(sine_backward(grad, *ctx.saved_tensors)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def applying(function):
    """Bound before the capture, as in `gelu = Gelu.apply`, where torch lets that be seen."""
    return function.apply if APPLY_IS_PYTHON else lambda *args: function.apply(*args)


KINDS = {"numpy": applying(ScaledSine), "numpy backward": applying(TracedForward), "library": sine}
RULED = {"numpy": ScaledSine.apply, "numpy backward": TracedForward, "library": sine}


def model_of(function):
    def forward(m, x):
        return function(m.layer(x), m.weight).square().mean()

    return Lambda(forward, layer=nn.Linear(4, 6, dtype=torch.float64), weight=real(6))


@pytest.mark.parametrize("kind", KINDS)
def test_untouched_it_is_right_and_listed(kind):
    plan = verified_plan(model_of(KINDS[kind]), (real(5, 3, 4),), MESH)
    assert plan.fallbacks
    assert all("sine" in f.op.lower() or "TracedForward" in f.op for f in plan.fallbacks)


@pytest.mark.parametrize("notation", ["b s h, h -> b s h", "batch only"])
@pytest.mark.parametrize("kind", KINDS)
def test_one_line_shards_forward_and_backward(kind, notation):
    mw.register_rule(RULED[kind], notation)
    assert mw.check_rule(RULED[kind], real(5, 3, 6), real(6)) > 0
    model, batch = model_of(KINDS[kind]), (real(6, 3, 4),)  # As many rows as the weight has.
    plan = verified_plan(model, batch, MESH, microbatches=2)
    assert not plan.fallbacks
    assert not [c for c in plan.collectives if c.op == "all_gather" and "dp" in c.axes]


def test_other_sizes_take_effect():
    single = model_of(KINDS["numpy"])
    mw.register_rule(ScaledSine, "batch only")
    parallel = mw.parallelize(copy.deepcopy(single), (real(5, 3, 4),))
    for x in (real(2, 3, 4), real(4, 7, 4)):
        torch.testing.assert_close(parallel(x), single(x))


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.softmax(-1)

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()  # It couples the rows, and is not linear.


@pytest.mark.parametrize(
    ("notation", "x", "message"),
    [
        ("b h -> b h", real(5, 6), r"Softmax.forward is wrong.*Pin 'h'"),
        ("batch only", real(5, 6), r"Softmax.backward is wrong.*Pin 'batch'"),
        ("b _ -> b _", real(1, 6), "along 'b', since its size is 1"),
        (None, real(5, 6), "no rule of yours"),
    ],
)
def test_the_checker_says_what_is_wrong(notation, x, message):
    if notation:
        mw.register_rule(Softmax, notation)
    with pytest.raises(RuleError, match=message):
        mw.check_rule(Softmax, x)


def test_a_backward_that_is_not_linear_is_not_run_in_microbatches():
    mw.register_rule(Softmax, "batch only")
    with pytest.raises(PlanError, match="not linear"):
        plain_plan(model_of(lambda x, w: Softmax.apply(x * w)), (real(6, 4),), {"dp": 1}, microbatches=2)


def test_batch_only_does_not_guess_when_a_weight_has_as_many_rows():
    mw.register_rule(sine, "batch only")
    with pytest.raises(CaptureError, match="cannot tell which operands"):
        plain_plan(model_of(lambda x, w: sine(x.reshape(6, 6), w)), (real(6, 4),), {"dp": 2})


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy() * np.random.rand())


def test_chance_that_backward_could_not_repeat_is_refused():
    with pytest.raises(CaptureError, match="draws random numbers"):
        plain_plan(model_of(lambda x, w: Noisy.apply(x * w)), (real(5, 4),), {"dp": 2})


def mlp(ranks, x, up, down, bias):
    return ranks.all_reduce((x @ up).tanh() @ down, "tp") + bias


def mlp_by_sequence(ranks, x, up, down, bias):
    whole = ranks.all_gather(x, "tp", dim=1)
    return ranks.reduce_scatter((whole @ up).tanh() @ down, "tp", dim=1) + bias


def region(function=mlp, rows=("dp", None, None)):
    mapped = mw.local_map(function, [rows, (None, "tp"), ("tp", None), (None,)], [rows])

    def forward(m, x):
        return mapped(x * m.bias, m.up, m.down, m.bias).square().mean()

    return Lambda(forward, up=real(4, 5), down=real(5, 4), bias=real(4))


@pytest.mark.parametrize("mesh", [MESH, {"dp": 1, "tp": 4}], ids=str)
@pytest.mark.parametrize(
    ("function", "rows"), [(mlp, ("dp", None, None)), (mlp_by_sequence, ("dp", "tp", None))]
)
def test_a_region_equals_one_device_on_uneven_and_empty_shards(function, rows, mesh):
    plan = verified_plan(region(function, rows), (real(5, 7, 4),), mesh)
    assert not plan.fallbacks
    assert plan.layout("up") == (None, "tp")


def train_a_region():
    single, x = region(mlp_by_sequence, (None, "tp", None)), real(2, 7, 4)
    parallel = mw.parallelize(copy.deepcopy(single), (x,), mesh=mw.Mesh(tp=2))
    for model in (single, parallel):
        model(x).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(mw.full_state_dict(parallel), dict(single.state_dict()))


def test_a_region_on_real_ranks(two_ranks):
    two_ranks.run(train_a_region)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda m: lambda ranks, x: x * m.w, CaptureError, "Pass in whatever it needs"),
        (lambda m: lambda ranks, x: ranks.all_reduce(x, "tp"), UsageError, "specs name only"),
        (lambda m: lambda ranks, x: (x, x), HintError, "1 specs for the 2 outputs"),
    ],
)
def test_mistakes_in_a_region(function, error, message):
    model = Lambda(lambda m, x: mw.local_map(function(m), [("dp",)], [("dp",)])(x * m.w).sum(), w=real())
    with pytest.raises(error, match=message):
        plain_plan(model, (real(4),), MESH)
