"""A small language model that gives every pass something to do."""

import torch
from torch import nn

import meshwright as mw
from meshwright.capture.batch import Batch
from meshwright.capture.trace import Request
from meshwright.compiler.compile import compile_step
from meshwright.compiler.options import Options

HINTS = {"*.qkv.weight": ("tp", None), "*.up.weight": ("tp", None)}


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(dropout)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width + 2), nn.Linear(2 * width + 2, width, bias=False)

    def forward(self, x, mask):
        q, k, v = (
            part.unflatten(-1, (4, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1)
        )
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.down(self.drop(nn.functional.gelu(self.up(x))))


class Language(nn.Module):
    def __init__(self, layers=2, width=12, vocabulary=19, dropout=0.2):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, ids, labels):
        steps = torch.arange(ids.shape[1], device=ids.device)
        mask = (steps[:, None] >= steps) & ((labels >= 0) | (steps == 0))[:, None, None, :]
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, mask)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def sentences(counted=(1, 2, 7, 11, 4), length=11, vocabulary=19):
    """Rows with so many counted labels, so that a mean of means shows."""
    ids, labels = torch.randint(vocabulary, (2, len(counted), length))
    return {
        "ids": ids,
        "labels": labels.masked_fill(torch.arange(length) >= torch.tensor(counted)[:, None], -100),
    }


def compiled(model, batch, **options):
    return compile_step(model, Batch.of_example(model, batch), Options.parse(options, 1), Request())


def checked(model, batch, **options):
    plan = mw.plan(model, batch, **{"time_budget": 0, **options})
    assert mw.verify(model, batch, plan)
    return plan


def large(layers=4, rows=16, length=512, **options):
    """The plan of a model whose costs matter, on `meta`."""
    with torch.device("meta"):
        model = Language(layers, width=1024, vocabulary=4096, dropout=0).bfloat16()
        ids = torch.zeros(rows, length, dtype=torch.long)
    return mw.plan(
        model,
        {"ids": ids, "labels": ids},
        **{"cluster": "2x4xA100", "mesh": {"dp": 8}, "time_budget": 0, **options},
    )


def count(plan, op):
    return sum(collective.count for collective in plan.collectives if collective.op == op)
