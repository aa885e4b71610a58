"""Programs at the edge of what each pass expects: it gives the results of one device, or says why not."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import meshwright as mw
from meshwright.ir.analysis import is_collective
from meshwright.ir.rewrite import scaled_op, with_setup_step
from tests.models import Lambda
from tests.passes.subjects import checked, compiled, count

PAIR = mw.Mesh(dp=2)


def heads(function):
    model = Lambda(
        function, a=nn.Linear(3, 5, bias=False), b=nn.Linear(3, 5, bias=False), t=torch.tensor(0.7)
    )
    model.register_buffer("copy", torch.zeros(5, 3))
    return model


def labelled():
    return torch.randn(7, 3), torch.randint(5, (7,))


def _with_part(self, x, y):
    part = cross_entropy(self.a(x), y)
    return {"loss": part + self.b(x).square().mean(), "part": part}


@pytest.mark.parametrize(
    "function",
    [lambda self, x, y: cross_entropy(self.a(x), y) * cross_entropy(self.b(x), y), _with_part],
    ids=["product of two", "also returned"],
)
def test_a_loss_is_fused_whatever_becomes_of_its_scalar(function):
    assert "fuse_loss" in checked(heads(function), labelled(), mesh=PAIR).passes


def test_no_pass_undoes_the_callers_own_loss_scale():
    model = heads(lambda self, x, y: cross_entropy(self.a(x), y))
    with torch.autocast("cpu", torch.float16):
        seen = []
        manager = mw.passes.PassManager(["fuse_loss"], watch=lambda name, before, after: seen.append(after))
        mw.plan(model, labelled(), passes=manager, search=False)
        # The gradients come from a second loop, which sees the scaled cotangent.
        assert [op.name for op in seen[-1].step.backward].count("mw.chunked_loss") == 1
        with pytest.raises(mw.MeshwrightError, match="GradScaler comes too late"):
            mw.plan(model, labelled(), microbatches=2)
    assert "fuse_loss" in checked(model, labelled(), precision="fp16").passes


def test_a_sum_over_the_batch_is_spread_over_each_microbatch():
    def normalised(self, x, y):
        return (self.a(x) * y / y.sum(0, keepdim=True).expand_as(y)).sum()

    batch = torch.randn(7, 3), torch.rand(7, 1)
    assert "microbatches" in checked(heads(normalised), batch, microbatches=3).passes


class Bent(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bend):
        ctx.bend = bend
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.bend(grad), None


@pytest.mark.parametrize("options", [{"microbatches": 2}, {"precision": "fp16"}], ids=str)
@pytest.mark.parametrize(
    "bend", [lambda grad: grad.clamp(-0.1, 0.1), lambda grad: grad + 1], ids=["clip", "add"]
)
def test_a_backward_that_is_not_linear_is_never_rescaled(bend, options):
    model = heads(lambda self, x, y: cross_entropy(Bent.apply(self.a(x), bend), y))
    with pytest.raises(mw.MeshwrightError, match=r"aten.(clamp|add).* is not linear"):
        mw.plan(model, labelled(), **options)


def test_a_clipped_loss_gradient_is_clipped_at_its_own_scale():
    def clipped(self, x, y):
        rows = cross_entropy(self.a(x), y, reduction="none")
        return Bent.apply(rows, lambda grad: grad.clamp(max=0.1)).mean()

    model, batch = heads(clipped), labelled()
    (expected,) = torch.autograd.grad(model(*batch) / 2, model.a.weight)
    (mw.parallelize(model, batch)(*batch) / 2).backward()
    torch.testing.assert_close(model.a.weight.grad, expected)


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"zero": 1}], ids=str)
def test_parameters_that_are_returned_as_they_are(options):
    model = heads(lambda self, x, y: {"loss": cross_entropy(self.a(x), y), "t": self.t, "w": self.b.weight})
    assert len(checked(model, labelled(), mesh=PAIR, outputs=["w"], passes=[], **options).passes) == 1


def test_zero_leaves_frozen_weights_whole():
    model = heads(lambda self, x, y: cross_entropy(self.a(x) + self.b(x), y))
    model.b.requires_grad_(False)
    assert count(checked(model, labelled(), mesh=PAIR, zero=1, passes=["simplify"]), "all_gather") == 1


COMPILE = mw.passes.create("compile", backend="eager")


def test_a_region_takes_arguments_that_source_code_cannot_spell():
    model = heads(lambda self, x, y: self.a(x).tanh()[torch.arange(x.shape[0]), y].mean())
    assert checked(model, labelled(), mesh=PAIR, passes=[COMPILE]).passes == ["compile"]


def test_a_region_leaves_the_gradients_of_an_unused_output_none():
    model = heads(lambda self, x, y: {"loss": self.a(x).square().mean(), "other": self.b(x).square().mean()})
    mw.parallelize(model, batch := labelled(), passes=[COMPILE])(*batch)["loss"].backward()
    assert model.a.weight.grad is not None and model.b.weight.grad is None


def test_an_overflow_inside_a_closure_skips_the_step():
    model, (x, y) = heads(lambda self, x, y: cross_entropy(self.a(x), y)), labelled()
    parallel = mw.parallelize(model, (x, y), precision="fp16")
    optimizer, before = torch.optim.SGD(parallel.parameters(), lr=1), model.a.weight.detach().clone()
    optimizer.step(lambda: parallel(x * 1e6, y).backward())
    optimizer.step(closure=lambda: parallel(x * 1e6, y).backward())
    assert torch.equal(model.a.weight, before)
    optimizer.step(lambda: parallel(x, y).backward())
    assert model.a.weight.isfinite().all() and not torch.equal(model.a.weight, before)


def test_the_loss_scale_survives_a_long_run_of_overflows():
    model, (x, y) = heads(lambda self, x, y: cross_entropy(self.a(x), y)), labelled()
    parallel = mw.parallelize(model, (x, y), precision="fp16")
    optimizer = torch.optim.SGD(parallel.parameters(), lr=1)
    with pytest.warns(UserWarning, match="Steps are being skipped"):
        for _ in range(200):
            model.a.weight.grad = torch.full((5, 3), torch.nan)
            optimizer.step()
    parallel(x, y).backward()
    assert model.a.weight.grad.isfinite().all()


def test_every_sum_over_replicas_is_in_fp32():
    def with_positions(self, x):
        return (self.positions(torch.arange(x.shape[1])) + x).float().square().mean()

    model, batch = (
        Lambda(with_positions, positions=nn.Embedding(40, 3)).bfloat16(),
        (torch.randn(4, 5, 3).bfloat16(),),
    )
    backward = compiled(model, batch, mesh=PAIR, precision="bf16").program.backward
    assert {op.output.dtype for op in backward if is_collective(op)} == {torch.float32}
    checked(model, batch, mesh=PAIR, precision="bf16")


def test_a_wrong_step_in_microbatches_is_traced_to_its_module():
    class Doubling(mw.passes.Pass):
        name, kind = "doubling", mw.passes.Kind.COMPUTATION

        def run(self, programs, context):
            steps = {"a.weight": lambda value: scaled_op(torch.ops.aten.mul.Tensor, value, 2, "a")}
            return mw.passes.Programs(programs.step, with_setup_step(programs.setup, steps))

    model = heads(lambda self, x, y: cross_entropy(self.a(x), y))
    with pytest.raises(mw.MeshwrightError, match="first to differ is the output of module a"):
        checked(model, labelled(), microbatches=2, passes=[Doubling()])
