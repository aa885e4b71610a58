"""Small random models, with random hints on a random mesh."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw

MESHES = [
    {"dp": 2},
    {"tp": 4},
    {"fsdp": 4},
    {"dp": 2, "tp": 3},
    {"tp": 2, "fsdp": 3},
    {"dp": 2, "fsdp": 2},
    {"a": 2, "b": 2},
    {"a": 3, "b": 2},
    {"dp": 2, "a": 2, "b": 2},
]


def random_spec(rng, ndim, mesh):
    spec = [() for _ in range(ndim)]
    for axis in rng.sample(mesh.axes, len(mesh.axes)):
        if ndim and rng.random() < 0.7:
            spec[rng.randrange(ndim)] += (axis,)
    return tuple(axes or None for axes in spec)


def heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


class Block(nn.Module):
    """Steps that each keep the shape `[rows, length, width]`, and may read any earlier result."""

    def __init__(self, seed, width, mesh):
        super().__init__()
        rng = random.Random(seed)
        self.width, self.weights = width, nn.ParameterList()
        self.steps = []
        for position in range(rng.randint(2, 4)):
            name = rng.choice(sorted(STEPS))
            shapes, _ = STEPS[name]
            first = len(self.weights)
            self.weights.extend(torch.randn(shape).double() / math.sqrt(shape[-1]) for shape in shapes(width))
            hint = random_spec(rng, 3, mesh) if rng.random() < 0.3 else None
            self.steps.append((name, rng.randrange(position + 1), range(first, len(self.weights)), hint))

    def forward(self, x):
        results = [x]
        for name, other, weights, hint in self.steps:
            x = STEPS[name][1](x, results[other], *(self.weights[position] for position in weights))
            results.append(x if hint is None else mw.shard(x, *hint))
        return x


def _attend(x, y, fused):
    q, k, v = (heads(part, 3) for part in F.linear(x, fused).chunk(3, -1))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def _gated(x, y, fused, down):
    gate, up = (x @ fused).chunk(2, -1)
    return (gate.sigmoid() * up) @ down


def _written(x, y):
    x = x.clone()
    x[:, 0] = y[:, -1]
    x[..., 3:] *= 2
    return x


def _routed(x, y, table):
    return F.embedding(y.argmax(-1) % table.shape[0], table) + x


def _none(width):
    return []


# No step grows faster than its operand, or a chain of them would magnify rounding past any tolerance.
STEPS = {
    "linear": (lambda w: [(w, w), (w,)], lambda x, y, weight, bias: F.linear(x, weight, bias)),
    "two_products": (lambda w: [(w, w)] * 2, lambda x, y, a, b: (x @ a - F.linear(y, b) * 2) / 3),
    "one_weight_twice": (lambda w: [(5, w)], lambda x, y, a: F.linear(x, a) @ a),
    "product_of_weights": (lambda w: [(w, 6), (6, w)], lambda x, y, a, b: x @ (a @ b)),
    "folded": (lambda w: [(w, w)], lambda x, y, a: (x.flatten(0, 1) @ a).view(x.shape)),
    "gated": (lambda w: [(w, 10), (5, w)], _gated),
    "attend": (lambda w: [(3 * w, w)], _attend),
    "scores": (_none, lambda x, y: (x @ y.mT).softmax(-1) @ x),
    "norm": (lambda w: [(w,)] * 2, lambda x, y, scale, bias: F.layer_norm(x, scale.shape, scale, bias)),
    "groups": (lambda w: [(w,)], lambda x, y, scale: F.group_norm(x.mT, 2, scale).mT),
    "convolve": (lambda w: [(w, w, 3)], lambda x, y, kernel: F.conv1d(x.mT, kernel, padding=1).mT),
    "routed": (lambda w: [(6, w)], _routed),
    "scale": (lambda w: [(w,)], lambda x, y, scale: x * scale),
    "add": (_none, lambda x, y: x + y),
    "multiply": (_none, lambda x, y: x * y.tanh()),
    "shift": (_none, lambda x, y: (x + 1).clamp(max=1.5)),
    "centre": (_none, lambda x, y: x - y.mean((0, 1))),
    "top": (_none, lambda x, y: x - y.amax((0, 2), keepdim=True)),
    "rotate": (_none, lambda x, y: torch.cat([-x[..., 3:], y[..., :3]], -1)),
    "shuffle": (_none, lambda x, y: x.unflatten(-1, (3, -1)).mT.flatten(2)),
    "scramble": (_none, lambda x, y: x.transpose(0, 1).reshape(x.shape)),
    "flat": (_none, lambda x, y: (x.flatten() * y.flatten().sigmoid()).view(x.shape)),
    "stack": (_none, lambda x, y: torch.stack([x, y], 1).sum(1)),
    "scan": (_none, lambda x, y: x.cumsum(1).flip(0) / 2),
    "positions": (_none, lambda x, y: x * (torch.arange(x.shape[1])[:, None] + 1)),
    "own_row": (_none, lambda x, y: x + y[torch.arange(x.shape[0]), x[..., 0].argmax(1)][:, None]),
    "delay": (_none, lambda x, y: torch.cat([y[:, :1], x[:, :-1]], 1)),
    "tile": (_none, lambda x, y: x + y[..., :3].repeat(1, 1, x.shape[-1] // 3)),
    "written": (_none, _written),
    "dropout": (_none, lambda x, y: F.dropout(x, 0.3)),
    "no_rule": (_none, lambda x, y: x + y.median(0).values),
}


class RandomModel(nn.Module):
    def __init__(self, rng, width, mesh):
        super().__init__()
        seeds = [rng.random()] * rng.randint(1, 3) + [rng.random()] * rng.randint(0, 1)
        self.entry = nn.Linear(width, width, dtype=torch.float64)
        self.blocks = nn.ModuleList(Block(seed, width, mesh) for seed in seeds)
        self.classifies = rng.random() < 0.5

    def forward(self, x, labels):
        x = self.entry(x)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(x.flatten(0, 1), labels.flatten()) if self.classifies else x.sin().mean()


def random_case(seed):
    """A model, its batch and the options of its plan."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    mesh = mw.Mesh(**rng.choice(MESHES))
    shape = rng.choice([1, 2, 3, 5, 6]), rng.choice([2, 4, 7]), rng.choice([6, 12])
    model = RandomModel(rng, shape[-1], mesh)
    x = torch.randn(shape, dtype=torch.float64, requires_grad=rng.random() < 0.3)
    batch = {"x": x, "labels": torch.randint(shape[-1], shape[:2])}
    ndims = {name: tensor.ndim for name, tensor in (*model.named_parameters(), *batch.items())}
    ndims |= {f"blocks.{position}": 3 for position in range(len(model.blocks))}
    # Hints that suit every layer alike let the layers share one function.
    ndims |= {f"blocks.[012].weights.{i}": w.ndim for i, w in enumerate(model.blocks[0].weights)}
    alike = len(model.blocks) < 4 and len({str(block.steps) for block in model.blocks}) == 1
    by_layer = alike and rng.random() < 0.7
    names = [name for name in ndims if ".weights." not in name or ("[" in name) == by_layer]
    hints = {name: random_spec(rng, ndims[name], mesh) for name in names if rng.random() < 0.35}
    return model, batch, {"mesh": mesh, "hints": hints, "search": rng.random() < 0.5}
