"""A block that the executor recomputes sees what it saw in forward, or raises."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from meshwright.errors import UsageError
from tests.training.decoder import assert_same_gradients, twins

SETTINGS = {"factor": 1}


class Block(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.linear, self.read = nn.Linear(4, 4), read

    def forward(self, given):
        return self.linear(self.read(given)).tanh()


class Stack(nn.Module):
    def __init__(self, loop, read):
        super().__init__()
        self.first, self.loop = nn.Linear(4, 4), loop
        self.blocks = nn.ModuleList(Block(read) for _ in range(2))

    def forward(self, x):
        return self.loop(self.blocks, self.first(x)).square().mean()


def dense(blocks, h):
    features = [h]
    for block in blocks:
        features.append(block(features))
    return features[-1]


def residual(blocks, h):
    for block in blocks:
        h = h + block(h)
    return h


def residual_in_place(blocks, h):
    for block in blocks:
        h += block(h)
    return h


def with_global(blocks, h):
    for SETTINGS["factor"], block in enumerate(blocks, 1):
        h = block(h)
    return h


MODELS = {
    "a growing list": (dense, sum),
    "a later write": (residual_in_place, lambda h: h * 2),
    "its own write": (lambda blocks, h: blocks[0](h), lambda h: F.leaky_relu(h, 0.2, inplace=True)),
}


def batch():
    return torch.randn(5, 4, dtype=torch.float64)


def recomputing(model, mesh):
    return twins(mesh, model, (batch(),), eager=True, recompute="full")


def same_gradients():
    for loop, read in MODELS.values():
        parallel, single = recomputing(Stack(loop, read), {"fsdp": 2})
        for x in (batch(), batch()):
            parallel(x).backward()
            single(x).backward()
            assert_same_gradients(parallel, single)


def test_arguments_are_as_they_were_in_forward(two_ranks):
    two_ranks.run(same_gradients)


def test_a_global_that_has_changed_is_an_error():
    parallel, _ = recomputing(Stack(with_global, lambda h: h * SETTINGS["factor"]), {"dp": 1})
    with pytest.raises(UsageError, match=r"blocks\.0 gives other results"):
        parallel(batch()).backward()


def test_a_write_that_the_first_step_did_not_make_is_an_error():
    parallel, _ = recomputing(Stack(residual, lambda h: h * 2), {"dp": 1})
    parallel(batch()).backward()
    parallel.loop = residual_in_place
    with pytest.raises(UsageError, match="written to in place"):
        parallel(batch()).backward()
