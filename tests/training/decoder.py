"""A small language model in plain torch, so that ranks need not import transformers, and its twin."""

import copy
import dataclasses
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.training import step_cache as step_cache

VOCABULARY = 13
HINTS = {"*.qkv.weight": ("tp", None), "*.up.weight": ("tp", None), "embed.weight": ("tp", None)}


@dataclasses.dataclass
class Output:
    loss: torch.Tensor
    logits: torch.Tensor


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(12)
        self.qkv, self.out = nn.Linear(12, 36, bias=False), nn.Linear(12, 12)
        self.up, self.down = nn.Linear(12, 7), nn.Linear(7, 12)

    def forward(self, h, mask):
        q, k, v = (x.unflatten(-1, (3, 4)).transpose(1, 2) for x in self.qkv(self.norm(h)).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        h = h + self.out(mixed.transpose(1, 2).flatten(2))
        return h + self.down(F.gelu(self.up(h)))


class Decoder(nn.Module):
    def __init__(self, layers=1):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 12), nn.Linear(12, VOCABULARY)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.unused = nn.Linear(3, 3)
        self.temperature = 2.0

    def forward(self, ids, labels, mask=None):
        h = self.embed(ids)
        for block in self.blocks:
            h = block(h, None if mask is None else mask[:, None, None])
        logits = self.head(h) / (self.temperature if self.training else 1.0)
        return Output(F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits)


def text(rows=5, length=8, padded=False):
    ids, labels = torch.randint(VOCABULARY, (2, rows, length))
    if not padded:
        return {"ids": ids, "labels": labels}
    mask = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
    return {"ids": ids, "labels": labels.masked_fill(~mask, -100), "mask": mask}


def twins(mesh, model=None, batch=None, **options):
    """A parallel model and the same one on one device, in float64."""
    if model is None:
        model, batch = Decoder(), text()
        options.setdefault("hints", HINTS if "tp" in mesh else None)
    single = copy.deepcopy(model.double())
    return mw.parallelize(model, batch, mesh=mw.Mesh(**mesh), **{"time_budget": 0, **options}), single


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-8, atol=1e-10)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same_gradients(parallel, single):
    """Also clears them."""
    ours = {name: whole(p.grad) for name, p in parallel.named_parameters() if p.grad is not None}
    assert_equal(ours, {name: p.grad for name, p in single.named_parameters() if p.grad is not None})
    assert ours
    parallel.zero_grad()
    single.zero_grad()


def assert_same_step(parallel, single, batch):
    losses = [model(**batch).loss for model in (parallel, single)]
    assert_equal(*losses)
    for loss in losses:
        loss.backward()
    assert_same_gradients(parallel, single)


def counting_captures():
    """Counts the captures that a failed guard causes. Those that only check a step do not count."""
    return mock.patch.object(step_cache, "capture_step", wraps=step_cache.capture_step)


def is_absent(parameter):
    """Whether only other pipeline stages hold it."""
    return hasattr(parameter, "shard") and not parameter.shard.distribution.is_held
