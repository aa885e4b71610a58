"""Rules that users give for their own ops."""

import pytest
import torch

import meshwright as mw
from meshwright.errors import RuleError, VerificationError
from meshwright.rules.registry import temporary_overrides
from meshwright.verification.check_rule import check_every_strategy
from tests.models import Lambda
from tests.rules.checking import record
from tests.rules.samples import real


@torch.library.custom_op("meshwright_tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    # Like most hand-written kernels, it reads its operands' memory as dense.
    return x.view(-1).view(x.shape) @ weight.view(-1).view(weight.shape)


@project.register_fake
def _(x, weight):
    return x.new_empty(x.shape[0], weight.shape[1])


@pytest.fixture(autouse=True)
def forget_rule():
    with temporary_overrides():
        yield


def planned():
    model = Lambda(lambda m, x: (project(x, m.weight.detach()) * m.scale).square().sum(), **members())
    batch = (real(5, 6),)
    return model, batch, mw.plan(model, batch, mesh=mw.Mesh(dp=2, tp=3), hints={"weight": ("tp", None)})


def members():
    return {"weight": real(6, 4), "scale": real(4)}


def test_without_a_rule_the_op_is_right_and_listed():
    model, batch, plan = planned()
    assert [fallback.op for fallback in plan.fallbacks] == ["meshwright_tests.project.default"]
    assert max(mw.verify(model, batch, plan).values()) < 1e-12


@pytest.mark.parametrize(
    "op",
    [project, torch.ops.meshwright_tests.project, "meshwright_tests::project"],
    ids=["function", "packet", "name"],
)
def test_a_rule_keeps_the_operands_sharded(op):
    mw.register_rule(op, "m k, k n -> m n")
    model, batch, plan = planned()
    assert plan.fallbacks == []
    assert ("dp",) not in [c.axes for c in plan.collectives if c.op == "all_gather"]
    assert max(mw.verify(model, batch, plan).values()) < 1e-12


@pytest.mark.parametrize("notation", ["m k, k n -> m n", "... k, k _ -> ... _"])
def test_every_strategy_of_a_registered_rule_is_right(notation):
    mw.register_rule(project, notation, linear=[[0], [1]])
    recorded = record(project, real(5, 6), real(6, 4), training=False)
    check_every_strategy(*recorded.program.ops, recorded.contents)


def test_a_pinned_factor_is_gathered():
    mw.register_rule(project, "m k, k n -> m n", pinned="k")
    assert ("all_gather", ("tp",)) in [(c.op, c.axes) for c in planned()[2].collectives]


def test_verify_catches_a_wrong_rule():
    mw.register_rule(project, "m k, k n -> m n", linear=[[0, 1]])
    function = lambda m, x: project(x @ m.left, m.right.T @ m.right).square().sum() * m.scale  # noqa: E731
    model = Lambda(function, left=real(6, 4), right=real(6, 4), scale=real())
    model.left.requires_grad_(False), model.right.requires_grad_(False)
    batch, hints = (real(5, 6),), {"left": ("tp", None), "right": ("tp", None)}
    with pytest.raises(VerificationError, match="registered a rule"):
        mw.verify(model, batch, mw.plan(model, batch, mesh=mw.Mesh(tp=2), hints=hints))


@pytest.mark.parametrize(
    ("notation", "options", "message"),
    [
        ("m k, k n", {}, "must read like"),
        ("m k -> k n -> m n", {}, "must read like"),
        ("m (k, k) n -> m n", {}, "must read like"),
        ("... ..., k n -> m n", {}, "must read like"),
        ("m k, k n -> m n", {"pinned": "h"}, "no factor 'h'"),
        ("m k, k n -> m n", {"linear": [0, 1]}, "groups of positions"),
        ("m k, k n -> m n", {"linear": [[2]]}, "groups of positions"),
    ],
)
def test_a_malformed_rule_is_refused_at_once(notation, options, message):
    with pytest.raises(RuleError, match=message) as error:
        mw.register_rule(project, notation, **options)
    assert "project" in str(error.value)


@pytest.mark.parametrize(
    ("notation", "message"),
    [
        ("m k -> m n", "lists 1 tensors"),
        ("b m k, k n -> m n", "describes a tensor of shape"),
        ("m k, n k -> m n", "cannot fit"),
        ("m (i j), _ n -> m n", "cannot fit"),
    ],
)
def test_a_rule_that_does_not_suit_the_call_names_the_op(notation, message):
    mw.register_rule(project, notation)
    with pytest.raises(RuleError, match=message) as error:
        planned()
    assert "project" in str(error.value)


@pytest.mark.parametrize("op", [torch.relu, "meshwright_tests::absent", None])
def test_only_an_op_can_have_a_rule(op):
    with pytest.raises(RuleError, match="takes an op"):
        mw.register_rule(op, "m -> m")
