import functools

import pytest
import torch
from torch import nn

import meshwright as mw
from tests.models import COLUMN, MLP, UNSEARCHED, pairs


class Stack(nn.Module):
    def __init__(self, layers=4):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.square().mean()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(1024, 4096), nn.Linear(4096, 1024)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


HINTS = {"*.up.weight": COLUMN}
SETTINGS = {
    "flat": {"mesh": mw.Mesh(fsdp=4, tp=2), "hints": HINTS, "precision": "bf16"},
    "microbatches": {"mesh": mw.Mesh(dp=2), "microbatches": 3, "zero": 1},
    "pipeline": {"mesh": mw.Mesh(pp=2, dp=2, tp=2), "hints": HINTS, "microbatches": 4, "zero": 1},
    "zero-bubble": {"mesh": mw.Mesh(pp=2, fsdp=2), "microbatches": 4, "schedule": "zero-bubble-v"},
    "searched": {"time_budget": None, "cluster": "1x2xH100"},
}


@pytest.fixture(scope="session")
def plans():
    @functools.cache
    def plan(kind):
        if kind == "one device":
            return mw.plan(MLP(), pairs(), **UNSEARCHED)
        with torch.device("meta"):
            model, batch = Stack(), (torch.empty(24, 512, 1024),)
        return mw.plan(model, batch, **{"cluster": "2x4xH100", **UNSEARCHED, **SETTINGS[kind]})

    return plan
