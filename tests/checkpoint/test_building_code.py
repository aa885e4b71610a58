"""A `meta` model warns wherever its values may differ in distribution from those of a real build."""

import copy

import pytest
import torch
from torch import nn

import meshwright as mw
from tests.checkpoint.test_loading import filled, on_meta


def small_weights(module):
    if isinstance(module, nn.Linear):
        module.weight.data.normal_(0, 0.001)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)


class ThroughData(Base):
    def __init__(self):
        super().__init__()
        self.layer.weight.data.zero_()


class Rebound(Base):
    def __init__(self):
        super().__init__()
        self.layer.weight.data = torch.eye(8)


class Scaled(Base):
    def __init__(self):
        super().__init__()
        self.layer.weight.data *= 0.1


class Sliced(Base):
    def __init__(self):
        super().__init__()
        self.layer.bias.data[2:4] = 1


class Replaced(Base):
    def __init__(self):
        super().__init__()
        self.layer.weight = nn.Parameter(torch.zeros(8, 8))


class Truncated(Base):
    def __init__(self):
        super().__init__()
        nn.init.trunc_normal_(self.layer.weight, std=0.02)


class ByFunction(Base):
    def __init__(self):
        super().__init__()
        self.apply(small_weights)


class ByOtherMethod(Base):
    def __init__(self):
        super().__init__()
        self.start_small()

    @torch.no_grad()
    def start_small(self):
        nn.init.orthogonal_(self.layer.weight)


class WithArgument(Base):
    def __init__(self):
        super().__init__()
        self.reset_parameters(0.01)

    def reset_parameters(self, std):
        self.layer.weight.data.normal_(0, std)


class Copied(Base):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.layer.weight)
        self.layer = copy.deepcopy(self.layer)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.eye(8))


class ZeroLinear(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.weight = nn.Parameter(torch.zeros(8, 8))


@pytest.mark.parametrize(
    "kind",
    [
        *(ThroughData, Rebound, Scaled, Sliced, Replaced, Truncated, ByFunction, ByOtherMethod),
        *(WithArgument, Copied, Table, ZeroLinear),
    ],
)
def test_a_constructors_write_that_leaves_no_trace_is_reported(kind):
    with pytest.warns(UserWarning, match=r"test_building_code\.py:\d+ seems to set.*reset_parameters\(\)"):
        filled(nn.Sequential(on_meta(kind)))


def test_a_scripts_write_is_reported():
    model = on_meta(lambda: nn.Linear(8, 8)).apply(small_weights)
    with pytest.warns(UserWarning, match="seems to set initial values"):
        mw.parallelize(model, (torch.randn(2, 8),), mesh=mw.Mesh(dp=1))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(8, 8), nn.Linear(8, 8)
        self.embed.weight = self.head.weight


def test_a_tie_between_different_defaults_is_reported():
    with pytest.warns(UserWarning, match=r"different defaults share embed\.weight.*init_weights\(\)"):
        filled(on_meta(Tied))


class Proper(Tied):
    def __init__(self):
        super().__init__()
        self.gain, self.data = nn.Parameter(torch.empty(8)), "a name"
        self.layers = nn.ModuleList(copy.deepcopy(Base().requires_grad_(False)) for _ in range(2))
        self.init_weights()

    def init_weights(self):
        self.gain.data.fill_(2)
        self.apply(small_weights)


@pytest.mark.filterwarnings("error")
def test_code_that_is_run_again_is_not_reported():
    values = filled(on_meta(Proper))
    assert values["gain"].eq(2).all() and values["embed.weight"].abs().max() < 0.01
