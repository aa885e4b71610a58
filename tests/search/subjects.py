"""Small programs at sizes where layouts matter, and made-up clusters."""

import random

import torch
from torch import nn

import meshwright as mw
from tests.passes.subjects import Language


class Feedforward(nn.Module):
    def __init__(self, features, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(features, hidden, bias=False), nn.Linear(hidden, features, bias=False)

    def forward(self, x):
        return self.down(self.up(x).relu()).square().mean()


def feedforward(rows, features, hidden):
    with torch.device("meta"):
        return Feedforward(features, hidden).bfloat16(), {"x": torch.empty(rows, features).bfloat16()}


def language(layers=4, rows=16, length=512, width=1024, vocabulary=4096):
    with torch.device("meta"):
        ids = torch.zeros(rows, length, dtype=torch.long)
        return Language(layers, width, vocabulary, dropout=0).bfloat16(), {"ids": ids, "labels": ids}


def made_up_cluster(rng: random.Random, devices):
    """So slow at arithmetic, or at streaming, that splitting a tiny model pays."""
    per_machine = rng.choice([n for n in range(1, devices + 1) if devices % n == 0])
    cluster = mw.Cluster.load(f"{devices // per_machine}x{per_machine}xA100@{rng.choice([1, 100, 1600])}")
    flops = dict.fromkeys(cluster.device(0).flops, 10 ** rng.uniform(6, 11))
    return cluster.with_devices(flops=flops, memory_bandwidth=10 ** rng.uniform(5, 9), cores=1)
