"""Models for pipelines, and a check of several simulated steps."""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn

from meshwright.capture.batch import Batch
from meshwright.verification.reference import run_eagerly, run_simulated

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble", "zero-bubble-v"]


class UNet(nn.Module):
    def __init__(self, widths=(2, 4, 6, 8)):
        super().__init__()

        def block(wide, narrow):
            return nn.Sequential(nn.Conv2d(wide, narrow, 3, padding=1), nn.GroupNorm(2, narrow), nn.SiLU())

        self.stem, self.middle = nn.Conv2d(3, widths[0], 1), block(widths[-1], widths[-1])
        self.down = nn.ModuleList(block(a, b) for a, b in itertools.pairwise(widths))
        self.up = nn.ModuleList(block(2 * b, a) for a, b in zip(widths[-2::-1], widths[::-1]))
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, x, y):
        h, skips = self.stem(x), []
        for block in self.down:
            skips.append(block(h))
            h = F.avg_pool2d(skips[-1], 2)
        h = self.middle(h)
        for block in self.up:
            h = block(torch.cat([F.interpolate(h, scale_factor=2.0), skips.pop()], 1))
        return F.mse_loss(self.head(h), y)


def pictures(rows=5, padded=False):
    return {"x": torch.randn(rows, 3, 8, 8), "y": torch.randn(rows, 3, 8, 8)}


class Chain(nn.Module):
    def __init__(self, widths=(6, 7, 8, 9, 6)):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in itertools.pairwise(widths))

    def forward(self, x, y):
        for layer in self.layers:
            x = layer(x).tanh()
        return F.mse_loss(x, y)


def assert_three_steps_equal(model, step, mesh, make_batch):
    """Each side goes on from its own weights, on a new batch."""
    ours, theirs = copy.deepcopy(model), copy.deepcopy(model)
    for seed in range(3):
        batch = Batch.of_example(model, make_batch())
        simulated, eager = (
            run_simulated(ours, batch, step, mesh, seed),
            run_eagerly(theirs, batch, step, seed),
        )
        torch.testing.assert_close(simulated.outputs, {n: eager.outputs[n] for n in simulated.outputs})
        torch.testing.assert_close(simulated.gradients, eager.gradients, rtol=1e-4, atol=1e-5)
        for trained, outcome in ((ours, simulated), (theirs, eager)):
            for name, gradient in outcome.gradients.items():
                trained.get_parameter(name).data.add_(gradient, alpha=-0.05)
