"""Models as papers' code has them, for one device: with loops, branches, state and second derivatives."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, CLASSES = 16, 7


def mlp(into=WIDTH, out=WIDTH, hidden=44):
    return nn.Sequential(nn.Linear(into, hidden), nn.Tanh(), nn.Linear(hidden, out))


class LoopOfExperts(nn.Module):
    """Top-2 routing with a Python loop, which skips an expert that gets no token."""

    def __init__(self, experts=5):
        super().__init__()
        self.router, self.head = nn.Linear(WIDTH, experts), nn.Linear(WIDTH, CLASSES)
        self.experts = nn.ModuleList(mlp() for _ in range(experts))

    def forward(self, x, labels):
        tokens = x.flatten(0, 1)
        chances = self.router(tokens).softmax(-1)
        weights, chosen = chances.topk(2)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            if rows.numel():
                mixed[rows] += weights[rows, slots, None] * expert(tokens[rows])
        load = torch.bincount(chosen.flatten(), minlength=len(self.experts)) / chosen.numel()
        return F.cross_entropy(self.head(mixed.view_as(x).mean(1)), labels) + (load * chances.mean(0)).sum()


class EarlyExit(nn.Module):
    """After each layer, the more confident half of the examples leaves the batch."""

    def __init__(self, depth=4):
        super().__init__()
        self.layers = nn.ModuleList(mlp() for _ in range(depth))
        self.exits = nn.ModuleList(nn.Linear(WIDTH, CLASSES) for _ in range(depth))

    def forward(self, x, labels):
        loss = 0
        for layer, head in zip(self.layers, self.exits):
            x = x + layer(x)
            logits = head(x.mean(1))
            loss = loss + F.cross_entropy(logits, labels)
            confidence = logits.softmax(-1).amax(-1)
            stays = confidence < confidence.median()
            if not stays.any():
                break
            x, labels = x[stays], labels[stays]
        return loss


class MixtureOfDepths(nn.Module):
    """Each block sees only the tokens that its router ranks highest."""

    def __init__(self, depth=2):
        super().__init__()
        self.routers = nn.ModuleList(nn.Linear(WIDTH, 1) for _ in range(depth))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 44, batch_first=True) for _ in range(depth)
        )
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x, labels):
        for router, block in zip(self.routers, self.blocks):
            scores, places = router(x).topk(x.shape[1] // 2, dim=1)
            places = places.expand(-1, -1, WIDTH)
            x = x.scatter_add(1, places, scores.sigmoid() * block(x.gather(1, places)))
        return F.cross_entropy(self.head(x.mean(1)), labels)


class QuantizedAutoencoder(nn.Module):
    """A VQ-VAE whose codebook is a moving average. A code that nothing chose restarts at a random input."""

    def __init__(self, codes=24, size=4):
        super().__init__()
        self.encoder, self.decoder = mlp(out=size), mlp(into=size)
        self.register_buffer("codebook", torch.randn(codes, size) / 2)
        self.register_buffer("sums", self.codebook.clone())
        self.register_buffer("counts", torch.ones(codes))

    def forward(self, x):
        latent = self.encoder(x).flatten(0, 1)
        nearest = torch.cdist(latent, self.codebook).argmin(-1)
        quantized = F.embedding(nearest, self.codebook)
        with torch.no_grad():
            members = F.one_hot(nearest, len(self.codebook)).to(latent.dtype)
            self.counts.lerp_(members.sum(0), 0.1)
            self.sums.lerp_(members.T @ latent, 0.1)
            self.codebook.copy_(self.sums / self.counts[:, None])
            if (dead := self.counts < 0.95).any():
                self.codebook[dead] = latent[torch.randperm(len(latent))[: int(dead.sum())]]
        decoded = self.decoder(latent + (quantized - latent).detach())
        return F.mse_loss(decoded.view_as(x), x) + F.mse_loss(latent, quantized) / 4


class GraphAttention(nn.Module):
    """Message passing over several graphs in one list of nodes, with a softmax over each node's edges."""

    def __init__(self, depth=2):
        super().__init__()
        self.messages = nn.ModuleList(mlp(2 * WIDTH, WIDTH + 1) for _ in range(depth))
        self.norms = nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in range(depth))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, nodes, edges, graph_of, labels):
        source, target = edges
        for message, norm in zip(self.messages, self.norms):
            sent = message(torch.cat([nodes[source], nodes[target]], -1))
            scores, values = sent[:, 0], sent[:, 1:]
            top = scores.new_full((len(nodes),), -math.inf).scatter_reduce(0, target, scores.detach(), "amax")
            weights = (scores - top[target]).exp()
            weights = weights / torch.zeros_like(top).scatter_add_(0, target, weights)[target]
            nodes = norm(nodes.index_add(0, target, weights[:, None] * values))
        pooled = nodes.new_zeros(int(graph_of.max()) + 1, WIDTH).index_add_(0, graph_of, nodes)
        return F.cross_entropy(self.head(pooled / graph_of.bincount()[:, None]), labels)


class DeepEquilibrium(nn.Module):
    """Iterates to a fixed point. A hook solves for the implicit gradient, with backward passes of its own."""

    def __init__(self):
        super().__init__()
        self.inject, self.cell, self.head = nn.Linear(WIDTH, WIDTH), mlp(), nn.Linear(WIDTH, CLASSES)

    def step(self, state, injected):
        return torch.tanh(self.cell(state) / 2 + injected)

    @staticmethod
    def solve(function, state):
        for _ in range(20):
            state, before = function(state), state
            if (state - before).norm() < 1e-3 * state.norm():
                break
        return state

    def forward(self, x, labels):
        injected = self.inject(x)
        with torch.no_grad():
            state = self.solve(lambda state: self.step(state, injected), torch.zeros_like(x))
        state = self.step(state, injected)
        at = state.detach().requires_grad_()
        image = self.step(at, injected)

        def implicit(grad):
            return self.solve(lambda g: torch.autograd.grad(image, at, g, retain_graph=True)[0] + grad, grad)

        state.register_hook(implicit)
        return F.cross_entropy(self.head(state.mean(1)), labels)


class NeuralOde(nn.Module):
    """Heun's method, which halves a step whose error is too large, and doubles one whose error is small."""

    def __init__(self):
        super().__init__()
        self.field, self.head = mlp(WIDTH + 1), nn.Linear(WIDTH, CLASSES)

    def slope(self, time, x):
        return self.field(F.pad(x, (0, 1), value=time))

    def forward(self, x, labels):
        time, step = 0.0, 1.0
        while time < 1:
            first = self.slope(time, x)
            second = self.slope(time + step, x + step * first)
            error = (step * (second - first)).abs().max().item()
            if error > 0.05:
                step /= 2
                continue
            x, time = x + step * (first + second) / 2, time + step
            step = min(step * (2 if error < 0.01 else 1), 1 - time)
        return F.cross_entropy(self.head(x.mean(1)), labels)


class CriticWithPenalty(nn.Module):
    """The critic's step of a WGAN, with spectral norm and a penalty on the gradient of its input."""

    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.ConvTranspose2d(4, 8, 4), nn.ReLU(), nn.ConvTranspose2d(8, 3, 2, 2))
        self.critic = nn.Sequential(
            nn.Conv2d(3, 12, 3, 2, 1),
            nn.GroupNorm(2, 12),
            nn.SiLU(),
            nn.utils.parametrizations.spectral_norm(nn.Conv2d(12, 8, 3, 2, 1)),
            nn.Flatten(),
            mlp(32, 1),
        )

    def forward(self, images):
        fakes = self.generator(images.new_empty(len(images), 4, 1, 1).normal_()).detach()
        between = images.lerp(fakes, torch.rand(len(images), 1, 1, 1, device=images.device)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        return self.critic(fakes).mean() - self.critic(images).mean() + 10 * penalty


class Maml(nn.Module):
    """Adapts its weights by two steps on each task's support set, and differentiates through them."""

    def __init__(self):
        super().__init__()
        self.learner = mlp(WIDTH - 1, 1)

    def error(self, weights, points):
        return F.mse_loss(torch.func.functional_call(self.learner, weights, points[:, 1:]), points[:, :1])

    def forward(self, x):
        losses = []
        for task in x:
            weights = dict(self.learner.named_parameters())
            for _ in range(2):
                grads = torch.autograd.grad(
                    self.error(weights, task[:3]), weights.values(), create_graph=True
                )
                weights = {name: w - 0.1 * grad for (name, w), grad in zip(weights.items(), grads)}
            losses.append(self.error(weights, task[3:]))
        return torch.stack(losses).mean()


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, potential):
        ctx.save_for_backward(potential)
        return (potential > 0).to(potential.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + 5 * ctx.saved_tensors[0].abs()).square()


class Spiking(nn.Module):
    """Leaky neurons with a surrogate gradient, whose potentials are kept in a plain attribute."""

    def __init__(self, neurons=44):
        super().__init__()
        self.into, self.head = nn.Linear(WIDTH, neurons), nn.Linear(neurons, CLASSES)
        self.leak, self.potential = nn.Parameter(torch.ones(neurons)), None

    def forward(self, x, labels):
        self.potential, spikes = 0.0, []
        for now in x.unbind(1):
            self.potential = self.leak.sigmoid() * self.potential + self.into(now)
            spikes.append(_Spike.apply(self.potential - 0.5))
            self.potential = self.potential - spikes[-1].detach()
        self.potential = self.potential.detach()
        return F.cross_entropy(self.head(torch.stack(spikes).mean(0)), labels)


class FourierOperator(nn.Module):
    """Multiplies the lowest frequencies of a field by complex weights."""

    def __init__(self, modes=3):
        super().__init__()
        self.lift, self.project = nn.Conv2d(3, WIDTH, 1), mlp(out=3)
        self.spectral = nn.Parameter(torch.randn(WIDTH, WIDTH, modes, modes, 2) / WIDTH)

    def forward(self, images):
        field, modes = self.lift(images), self.spectral.shape[2]
        spectrum = torch.fft.rfft2(field)
        mixed, weights = torch.zeros_like(spectrum), torch.view_as_complex(self.spectral)
        mixed[..., :modes, :modes] = torch.einsum("bixy,ioxy->boxy", spectrum[..., :modes, :modes], weights)
        field = F.gelu(field + torch.fft.irfft2(mixed, field.shape[-2:]))
        return F.mse_loss(self.project(field.movedim(1, -1)), images.roll(1, -1).movedim(1, -1))


class Flow(nn.Module):
    """A step of Glow: a norm that its first batch initialises, an invertible matrix, and a coupling."""

    def __init__(self):
        super().__init__()
        self.shift, self.log_scale = nn.Parameter(torch.zeros(WIDTH)), nn.Parameter(torch.zeros(WIDTH))
        self.matrix = nn.Parameter(torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q.contiguous())
        self.coupling = mlp(WIDTH // 2)
        self.register_buffer("is_initialised", torch.tensor(False))

    def forward(self, x):
        if not self.is_initialised:
            self.shift.data.copy_(-x.mean((0, 1)))
            self.log_scale.data.copy_(-x.std((0, 1)).log())
            self.is_initialised.fill_(True)
        kept, changed = ((x + self.shift) * self.log_scale.exp() @ self.matrix).chunk(2, -1)
        log_scale, shift = self.coupling(kept).chunk(2, -1)
        latent = torch.cat([kept, changed * log_scale.exp() + shift], -1)
        log_volume = self.log_scale.sum() + self.matrix.slogdet().logabsdet + log_scale.sum(-1)
        return -(torch.distributions.Normal(0, 1).log_prob(latent).sum(-1) + log_volume).mean()


class Tagger(nn.Module):
    """A bidirectional LSTM over packed sequences, under a conditional random field."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, 8, batch_first=True, bidirectional=True)
        self.emit, self.moves = mlp(out=CLASSES), nn.Parameter(torch.zeros(CLASSES, CLASSES))

    def forward(self, x, tags, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        scores = self.emit(nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])
        is_word = torch.arange(scores.shape[1], device=x.device) < lengths[:, None]
        right = scores.gather(-1, tags[..., None])[is_word].sum()
        right = right + self.moves[tags[:, :-1], tags[:, 1:]][is_word[:, 1:]].sum()
        paths = scores[:, 0]
        for step in range(1, scores.shape[1]):
            longer = (paths[..., None] + self.moves).logsumexp(1) + scores[:, step]
            paths = torch.where(is_word[:, step, None], longer, paths)
        return (paths.logsumexp(-1).sum() - right) / len(x)


def sequences(rows):
    return {"x": torch.randn(rows, 5, WIDTH)}


def labelled(rows):
    return {**sequences(rows), "labels": torch.randint(CLASSES, (rows,))}


def tagged(rows):
    return {
        **sequences(rows),
        "tags": torch.randint(CLASSES, (rows, 5)),
        "lengths": 5 - torch.arange(rows) % 3,
    }


def images(rows):
    return {"images": torch.randn(rows, 3, 8, 8)}


def graphs(rows, size=5, edges=70):
    within = torch.randint(size, (2, edges)) + size * torch.randint(rows, (edges,))
    return {
        "nodes": torch.randn(rows * size, WIDTH),
        "edges": within,
        "graph_of": torch.arange(rows).repeat_interleave(size),
        "labels": torch.randint(CLASSES, (rows,)),
    }


MODELS = {
    "loop-of-experts": (LoopOfExperts, labelled),
    "early-exit": (EarlyExit, labelled),
    "mixture-of-depths": (MixtureOfDepths, labelled),
    "vq-ema": (QuantizedAutoencoder, sequences),
    "graph-attention": (GraphAttention, graphs),
    "deep-equilibrium": (DeepEquilibrium, labelled),
    "neural-ode": (NeuralOde, labelled),
    "wgan-gp": (CriticWithPenalty, images),
    "maml": (Maml, sequences),
    "spiking": (Spiking, labelled),
    "fourier-operator": (FourierOperator, images),
    "glow": (Flow, sequences),
    "lstm-crf": (Tagger, tagged),
}


def build(name, rows):
    model, make_batch = MODELS[name]
    return model(), make_batch(rows)
