"""Small models, each with one kind of code that capture cannot take."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, CLASSES = 6, 5


def batch(rows=5):
    return {"x": torch.randn(rows, 3, WIDTH, dtype=torch.float64), "y": torch.randint(CLASSES, (rows, 3))}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH))
            for _ in range(3)
        )
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x, y):
        logits = self.head(self.body(x))
        return {"loss": F.cross_entropy(logits.transpose(1, 2), y) + self.penalty(x, y), "logits": logits}

    def body(self, h):
        for block in self.blocks:
            h = h + block(h)
        return h

    def penalty(self, x, y):
        return 0


class Branching(Net):
    def body(self, h):
        for block in self.blocks:
            h = h + block(h) if h.mean() > 0 else h - block(h) / h.abs().max().item()
        return h


class Selecting(Net):
    def penalty(self, x, y):
        h = self.blocks[0](x)
        return h[h > 0].square().mean() + self.head.bias[torch.unique((h[..., 0] > 0).long())].sum()


class ExpertLoop(Net):
    """No token ever reaches the last expert."""

    def body(self, h):
        tokens, weights = h.flatten(0, 1), self.head(h).flatten(0, 1)[:, :2].softmax(-1)
        mixed, choice = torch.zeros_like(tokens), weights.argmax(-1)
        for number, expert in enumerate(self.blocks):
            (rows,) = torch.where(choice == number)
            if len(rows):
                mixed.index_add_(0, rows, expert(tokens[rows]) * weights[rows, number, None])
        return mixed.view_as(h)


class Stateful(Net):
    calls, previous = 0, None

    def body(self, h):
        self.calls += 1
        h = super().body(h if self.previous is None else h + self.previous.mean(0)) / self.calls
        self.previous = h.detach()
        return h


class LayerDrop(Net):
    def body(self, h):
        for block in self.blocks:
            if torch.rand([]) > 0.3:
                h = h + block(h) * random.random() + torch.from_numpy(np.random.rand(*h.shape))
        return h


class GradientPenalty(Net):
    @torch.enable_grad()
    def penalty(self, x, y):
        x = x.clone().requires_grad_()
        h = self.body(x).unflatten(-1, (2, 3)).transpose(1, 2)
        h = F.scaled_dot_product_attention(h, h, h[..., :2], is_causal=True).transpose(1, 2).flatten(2)
        (slope,) = torch.autograd.grad(
            F.cross_entropy(h.flatten(0, 1), y.flatten() % 4), x, create_graph=True
        )
        return slope.norm() * float(slope.detach().abs().max() > 0)


class Checkpointed(Net):
    """Batch norm writes to its buffers again when it is recomputed, and counts the batches in Python."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3, momentum=None)

    def body(self, h):
        h = checkpoint(
            lambda h: self.norm(self.blocks[0](h)) @ self.blocks[1][1].weight[:WIDTH], h, use_reentrant=False
        )
        return checkpoint(self.blocks[2], h, use_reentrant=True)


class Writing(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(CLASSES, WIDTH, max_norm=1)
        self.register_buffer("seen", torch.zeros(0))

    def penalty(self, x, y):
        self.blocks[0][1].bias.data = self.blocks[0][1].bias.data.clamp(-0.2, 0.2)
        self.seen = torch.cat([self.seen, x.detach().mean((1, 2))])
        return (self.table(y) * x).mean() * float(self.seen.sum())


class Packed(Net):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def body(self, h):
        lengths = (h[:, :, 0] > 0).sum(1).clamp(min=1)
        packed = nn.utils.rnn.pack_padded_sequence(self.blocks[0](h), lengths, True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], True, total_length=3)[0]


class ThroughNumpy(Net):
    def body(self, h):
        return super().body(h) * float(np.median(h.detach().numpy()))


MODELS = [
    Branching,
    Selecting,
    ExpertLoop,
    Stateful,
    LayerDrop,
    GradientPenalty,
    Checkpointed,
    Writing,
    Packed,
    ThroughNumpy,
]
