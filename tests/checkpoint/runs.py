"""A small run that uses every kind of state, on any plan. Ranks need no transformers for it."""

import torch
import torch.distributed as dist
from torch import nn

import meshwright as mw
from tests.training.decoder import HINTS, Block, Decoder, text


class Model(Decoder):
    def __init__(self, dropout=0.0, blocks=3):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.blocks[0].norm = nn.Sequential(nn.LayerNorm(12), nn.Dropout(dropout))
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("calls", torch.zeros(()))

    def reset_parameters(self):
        nn.init.ones_(self.gain)
        self.calls.zero_()

    def forward(self, ids, labels):
        self.calls += 1
        return super().forward(ids, labels).loss * self.gain


class Small(nn.Module):
    def __init__(self, features=6, hidden=10):
        super().__init__()
        self.up, self.down = nn.Linear(features, hidden), nn.Linear(hidden, features)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.down(self.up(x).tanh()).square().mean() * self.gain


def rows(count=5, features=6):
    return {"x": torch.randn(count, features)}


def batch_for(model):
    if hasattr(model, "embed"):
        return text(6)
    return {"x": torch.randn(6, 6, dtype=model.up.weight.dtype)}


def parallel(model, mesh, **options):
    with torch.random.fork_rng(devices=[]):
        example = batch_for(model)
    return mw.parallelize(
        model, example, mesh=mw.Mesh(**mesh), hints=HINTS if "tp" in mesh else None, **options
    )


class Run:
    def __init__(self, mesh, build=Small, seed=0, **options):
        """With no mesh, it is the unmodified model."""
        torch.manual_seed(seed)
        self.model = build() if mesh is None else parallel(build(), mesh, **options)
        self.start(torch.optim.AdamW)

    def start(self, optimizer):
        groups = [[p for p in self.model.parameters() if (p.ndim > 1) == is_matrix] for is_matrix in (1, 0)]
        self.optimizer = optimizer([{"params": groups[0]}, {"params": groups[1], "lr": 0.02}], lr=0.01)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def train(self, steps):
        """Batches come from the global generator, so they too depend on what is restored."""
        losses = []
        for _ in range(steps):
            loss = self.model(**batch_for(self.model))
            loss.backward()
            self.optimizer.step()
            self.schedule.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def save(self, path, saver=mw.save, **extra):
        return saver(path, self.model, self.optimizer, schedule=self.schedule, **extra)

    def load(self, path):
        extra = mw.load(path, self.model, self.optimizer)
        self.schedule.load_state_dict(extra.pop("schedule"))
        return extra

    def weights(self):
        return mw.full_state_dict(self.model)


def listed(state):
    return {name: tensor.tolist() for name, tensor in state.items()}


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def on_first_rank(action):
    if not dist.is_initialized():
        action()
        return
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()
