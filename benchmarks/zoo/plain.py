"""A diffusion U-Net and a recommender, written for one device in plain PyTorch."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import nn


class Residual(nn.Module):
    def __init__(self, into, out, time):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(4, into), nn.SiLU(), nn.Conv2d(into, out, 3, padding=1))
        self.time = nn.Linear(time, 2 * out)
        self.norm = nn.GroupNorm(4, out)
        self.second = nn.Sequential(nn.SiLU(), nn.Dropout(0.1), nn.Conv2d(out, out, 3, padding=1))
        self.skip = nn.Conv2d(into, out, 1) if into != out else nn.Identity()

    def forward(self, x, time):
        scale, shift = self.time(time)[..., None, None].chunk(2, dim=1)
        return self.skip(x) + self.second(self.norm(self.first(x)) * (1 + scale) + shift)


class UNet(nn.Module):
    """It draws its own timesteps and noise, and predicts the noise."""

    def __init__(self, widths=(8, 16), time=12, steps=50):
        super().__init__()
        self.register_buffer("signal", (1 - torch.linspace(1e-4, 0.2, steps)).cumprod(0))
        self.time = nn.Sequential(nn.Linear(time, time), nn.SiLU(), nn.Linear(time, time))
        self.stem = nn.Conv2d(3, widths[0], 3, padding=1)
        pairs = list(itertools.pairwise((widths[0], *widths)))
        self.down = nn.ModuleList(Residual(into, out, time) for into, out in pairs)
        self.attention = nn.MultiheadAttention(widths[-1], 2, batch_first=True)
        self.up = nn.ModuleList(Residual(2 * out, into, time) for into, out in reversed(pairs))
        self.head = nn.Conv2d(widths[0], 3, 3, padding=1)

    def forward(self, images):
        step = torch.randint(len(self.signal), images.shape[:1], device=images.device)
        noise = torch.randn_like(images)
        signal = self.signal[step].view(-1, 1, 1, 1)
        half = self.time[0].in_features // 2
        angles = step[:, None] * torch.exp(-math.log(1e4) * torch.arange(half, device=step.device) / half)
        time = self.time(torch.cat([angles.sin(), angles.cos()], -1))
        x, skips = self.stem(signal.sqrt() * images + (1 - signal).sqrt() * noise), []
        for block in self.down:
            skips.append(block(x, time))
            x = F.avg_pool2d(skips[-1], 2)
        pixels = x.flatten(2).mT
        x = x + self.attention(pixels, pixels, pixels, need_weights=False)[0].mT.reshape(x.shape)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1), time)
        return F.mse_loss(self.head(x), noise)


class Recommender(nn.Module):
    """In the style of DLRM: tables that hold nearly all the weights, and products of their rows."""

    def __init__(self, rows=(100_003, 50_021, 20_011), width=8, dense=5):
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(dense, 14), nn.ReLU(), nn.Linear(14, width), nn.ReLU())
        self.user = nn.Embedding(rows[0], width)
        self.tables = nn.ModuleList(nn.EmbeddingBag(count, width, padding_idx=0) for count in rows[1:])
        pairs = math.comb(len(rows) + 1, 2)
        self.top = nn.Sequential(nn.Linear(width + pairs, 18), nn.ReLU(), nn.Linear(18, 1))

    def forward(self, dense, user, history, clicked):
        bags = [table(history[:, i]) for i, table in enumerate(self.tables)]
        features = torch.stack([self.bottom(dense), self.user(user), *bags], 1)
        first, second = torch.tril_indices(features.shape[1], features.shape[1], -1)
        products = (features @ features.mT)[:, first, second]
        scores = self.top(torch.cat([features[:, 0], products], 1)).squeeze(1)
        return F.binary_cross_entropy_with_logits(scores, clicked)


def unet(rows):
    return UNet(), {"images": torch.randn(rows, 3, 8, 8)}


def recommender(rows):
    return Recommender(), {
        "dense": torch.randn(rows, 5),
        "user": torch.randint(100_003, (rows,)),
        "history": torch.randint(20_011, (rows, 2, 4)) * (torch.rand(rows, 2, 4) < 0.8),
        "clicked": torch.randint(2, (rows,)).float(),
    }
