"""Each op's record, and the costs that users give their own ops."""

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.cost.pricing import Pricer
from meshwright.errors import RuleError
from meshwright.kernels.linear import linear_with_bias
from meshwright.rules.op_info import Treatment
from meshwright.rules.registry import is_matmul, op_info, register
from meshwright.rules.user import describe_declared_rules
from tests.models import UNSEARCHED, Lambda, verified_plan
from tests.passes.subjects import compiled
from tests.rules.test_register_rule import project

aten = torch.ops.aten
NOTATION = "m k, k n -> m n"


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


def step_of(model, x, mesh, **options):
    return compiled(model, {"x": x}, mesh=mw.Mesh(**mesh), **{**UNSEARCHED, "passes": [], **options}).program


def matmul_prices(multiply, mesh, hints=None):
    """The price of each matmul of `[8, 12] @ [12, 6]` and its backward, on one rank."""
    model = Lambda(lambda m, x: multiply(x, m.weight).square().sum(), weight=torch.randn(12, 6))
    step = step_of(model, torch.randn(8, 12), mesh, hints=hints)
    cluster = mw.plan(
        model, (torch.randn(8, 12),), mesh=mesh, cluster="1x4xA100", **UNSEARCHED
    ).options.cluster
    prices = Pricer(step, mw.Mesh(**mesh), cluster, cluster.device(0)).prices()
    return [price for op, price in zip(step.ops, prices) if is_matmul(op)]


def test_an_unregistered_op_gets_its_facts_from_its_schema_and_tags():
    assert op_info(aten.sin.default).treatment is Treatment.ELEMENTWISE
    assert op_info(aten.sin.default).rule and not op_info(aten.sin.default).is_nonlinear
    assert op_info(aten.as_strided.default).may_alias and not op_info(aten.as_strided.default).rule
    assert op_info(aten.take.default).treatment is None
    assert op_info(aten.clamp.Tensor).is_nonlinear  # Its packet is registered.


def test_a_misspelt_fact_is_refused():
    with pytest.raises(TypeError, match="is_matmull"):
        register(aten.sin.default, is_matmull=True)


def test_a_matmul_is_still_one_with_its_bias_fused_in():
    def forward(model, x):
        return torch.addmm(model.bias, model.layer(x), model.weight).square().sum()

    model = Lambda(forward, layer=nn.Linear(4, 6), weight=torch.randn(6, 3), bias=torch.randn(3))
    step = step_of(model, torch.randn(5, 4), {"dp": 1}, passes=["fuse_bias"])
    assert [op.target for op in filter(is_matmul, step.forward)] == [linear_with_bias, aten.addmm.default]


@pytest.mark.parametrize(
    "cost", ["matmul", lambda x, weight: [(x[0], weight[1], x[1])]], ids=["word", "function"]
)
def test_a_users_matmul_is_priced_as_torchs_own(cost):
    mesh, hints = {"dp": 2, "tp": 2}, {"weight": ("tp", None)}
    mw.register_rule(Project, NOTATION)
    assert matmul_prices(Project.apply, mesh, hints) == []
    mw.register_rule(Project, NOTATION, cost=cost)
    forward, backward = matmul_prices(Project.apply, mesh, hints)
    assert forward == matmul_prices(torch.matmul, mesh, hints)[0]
    assert forward.flops == 2 * 4 * 6 * 6
    # It runs forward again. Only the weight needs a gradient, which a function of shapes cannot say.
    assert backward.flops == forward.flops * (3 if callable(cost) else 2)


def test_a_library_op_is_priced_by_its_latest_cost():
    def flops():
        prices = matmul_prices(lambda x, weight: project(x, weight.detach()) * weight[0], {"dp": 2})
        return [price.flops for price in prices]

    mw.register_rule(project, NOTATION, cost="matmul")
    assert flops() == [2 * 4 * 12 * 6]
    mw.register_rule(project, "batch only", cost=lambda x, weight: [(3, x[0], 1, 1), (1, 1, 1)])
    assert flops() == [2 * (3 * 4 + 1)]
    mw.register_rule(project, NOTATION)
    assert flops() == []


def test_a_new_rule_leaves_a_built_in_op_its_cost():
    before = matmul_prices(torch.mm, {"dp": 1})
    mw.register_rule(aten.mm.default, "m _, _ _ -> m _")
    assert matmul_prices(torch.mm, {"dp": 1}) == before != []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(6, 6)), nn.Parameter(torch.randn(6, 6))

    def forward(self, x):
        return Project.apply(Project.apply(x, self.up).sin(), self.down).sin()


def test_selective_recomputation_saves_a_users_matmul():
    model = Lambda(lambda m, x: m.blocks(x).sum(), blocks=nn.Sequential(*(Block() for _ in range(3))))
    mw.register_rule(Project, NOTATION, cost="matmul")
    step = step_of(model, torch.randn(4, 6), {"dp": 2}, passes=["recompute"])
    again = [op.name for op in step.backward]
    assert "aten.sin.default" in again and "Project.forward" not in again


def test_a_pipeline_may_be_cut_at_a_users_matmul():
    model, batch = (
        Lambda(lambda m, x: m.block(x).sum(), block=Block()).double(),
        (torch.randn(4, 6).double(),),
    )
    mw.register_rule(Project, NOTATION, cost="matmul")
    plan = verified_plan(model, batch, {"pp": 2})
    assert [list(stage.parameters) for stage in plan.stages] == [["block.up"], ["block.down"]]


def test_the_key_of_a_cached_search_follows_the_cost():
    keys = set()
    for cost in (None, "matmul", lambda x, weight: [(1, 2, 3)], lambda x, weight: [(1, 2, 4)]):
        mw.register_rule(Project, NOTATION, cost=cost)
        keys.add(
            describe_declared_rules(
                step_of(Lambda(lambda m, x: m.b(x).sum(), b=Block()), torch.randn(4, 6), {"dp": 1})
            )
        )
    assert len(keys) == 4


@pytest.mark.parametrize(
    ("notation", "cost", "message"),
    [
        (NOTATION, "gemm", "Give 'matmul', or a function"),
        ("batch only", "matmul", "must sum over a factor"),
        ("m k -> m", "matmul", "must sum over a factor"),
        ("m k, m k -> m k", "matmul", "must sum over a factor"),
        ("m k, k _ -> m _", "matmul", "name every dim"),
    ],
)
def test_a_cost_that_cannot_be_used_is_refused_at_once(notation, cost, message):
    with pytest.raises(RuleError, match=message):
        mw.register_rule(Project, notation, cost=cost)


@pytest.mark.parametrize("returned", [1e9, (8, 6, 12), [], [(8, 6)], [(8, 6, 0.5)]], ids=str)
def test_a_cost_function_must_return_sizes(returned):
    mw.register_rule(Project, NOTATION, cost=lambda x, weight: returned)
    with pytest.raises(RuleError, match=r"cost function of Project.*\(m, n, k\)"):
        matmul_prices(Project.apply, {"dp": 2})
