"""`torch.library` ops that write, draw or have no fake kernel are right, or refused."""

import pytest
import torch
from torch import Tensor
from torch.library import custom_op

import meshwright as mw
from meshwright.errors import CaptureError, RuleError, UsageError
from meshwright.rules.factories import is_random
from tests.models import plain_plan, verified_plan
from tests.rules.samples import real
from tests.rules.test_user_functions import MESH, model_of


@custom_op("meshwright_tests::running_sum", mutates_args=["out"])
def running_sum(x: Tensor, out: Tensor) -> Tensor:
    out.add_(x.cumsum(-1))
    return x.cos()


running_sum.register_fake(lambda x, out: torch.empty_like(x))


def writes_to_a_view(x, weight):
    both = x.new_ones(2, *x.shape)
    return x * weight * running_sum(x.detach(), both[1]) * both.prod(0)


def test_an_op_may_write_to_its_arguments():
    model, batch = model_of(writes_to_a_view), (real(5, 4),)
    assert [f.op for f in verified_plan(model, batch, MESH).fallbacks] == [str(running_sum._opoverload)]
    mw.register_rule(running_sum, "b h, b h -> b h, b h")
    with pytest.raises(RuleError, match=r"result 1 differs.*Pin 'h'"):
        mw.check_rule(running_sum, real(5, 6), real(5, 6))
    mw.register_rule(running_sum, "batch only")
    assert not verified_plan(model, batch, MESH).fallbacks


@custom_op("meshwright_tests::shake", mutates_args=["x"])
def shake(x: Tensor) -> None:
    x.add_(torch.rand_like(x))


@custom_op("meshwright_tests::noise", mutates_args=())
def noise(x: Tensor) -> Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


@custom_op("meshwright_tests::largest", mutates_args=())
def largest(x: Tensor) -> float:
    return float(x.max())


@custom_op("meshwright_tests::not_negative", mutates_args=())
def not_negative(x: Tensor) -> Tensor:
    return x[x >= 0]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: (shake(own := x.clone()), own)[1], UsageError, "draws random numbers"),
        (noise, UsageError, "draws random numbers"),
        (largest, CaptureError, "returns a Python value"),
        (lambda x: not_negative(x).mean(), RuleError, "not their values"),
    ],
)
def test_what_a_program_cannot_know_is_not_guessed(function, error, message):
    model, batch = model_of(lambda x, w: x * w * function(x.detach())), (real(5, 4),)
    with pytest.raises(error, match=message):
        mw.parallelize(model, batch, eager=False)(*batch)


@custom_op("meshwright_tests::ramp", mutates_args=())
def ramp(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True) * torch.arange(6)


ramp.register_fake(torch.empty_like)


def test_a_factor_that_no_operand_has_stays_whole():
    mw.register_rule(ramp, "b h -> b k")
    model = model_of(lambda x, w: x * (w * ramp(x.detach().flip(1))))
    plan = plain_plan(model, (real(5, 4),), MESH, {"weight": ("tp",), "layer.weight": (None, None)})
    assert mw.verify(model, (real(5, 4),), plan)
    assert mw.check_rule(ramp, real(5, 6))


def test_an_op_that_is_tagged_as_random_is_so_whatever_its_name():
    @custom_op("meshwright_tests::attention", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
    def attention(x: Tensor) -> Tensor:
        return torch.rand_like(x)

    assert is_random(attention._opoverload)
