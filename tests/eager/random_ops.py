"""Random sequences of operations, run on a parallel model's tensors and on those of its plain twin."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn

from tests.training.decoder import HINTS, Decoder, text, twins

POOL = 14


class OddShapes(Decoder):
    def __init__(self):
        super().__init__(layers=2)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.cube = nn.Parameter(torch.randn(3, 5, 2))
        self.row = nn.Parameter(torch.randn(1, 5))

    def forward(self, ids, labels):
        result = super().forward(ids, labels)
        result.loss = result.loss * self.scale + (self.cube.sum(2) * self.row).square().mean()
        return result


def pair(mesh, **options):
    hints = {**HINTS, "*.down.weight": (None, "tp"), "cube": (None, "tp", None)} if "tp" in mesh else None
    return twins(mesh, OddShapes(), text(4), search=False, hints=hints, **options)


def _dim(r, x):
    return r.randrange(-x.ndim, x.ndim)


def _plain(r, shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(r.randrange(1000)))


def _broadcastable(r, x):
    return _plain(r, [r.choice([size, size, 1]) for size in x.shape][r.randint(0, x.ndim) :])


def _index(r, x):
    def entry(size):
        start = r.randint(-size, size)
        return r.choice(
            [r.randrange(-size, size), slice(None), slice(start, None), slice(0, start, r.randint(1, 3))]
        )

    return tuple(map(entry, x.shape[: r.randint(1, x.ndim)]))


def _rows(r, x, dim=0):
    return torch.tensor(r.sample(range(x.shape[dim]), r.randint(1, x.shape[dim])))


def _factored(r, x):
    first = r.choice([n for n in range(1, x.numel() + 1) if x.numel() % n == 0])
    return first, -1


def _assign(r, x, y):
    index = _index(r, x)
    x[index] = r.choice([0.5, _broadcastable(r, x[index])])


def _assign_rows(r, x, y):
    rows = _rows(r, x)
    x[rows] = _plain(r, (len(rows), *x.shape[1:]))


def _assign_masked(r, x, y):
    x[x > 0.2] = r.choice([0.25, -1])


def _scale_slice(r, x, y):
    x[_index(r, x)] *= 0.5


def _rebind(r, x, y):
    x.data = r.choice([lambda: x.data * 0.5, lambda: _plain(r, x.shape), lambda: _like(y, x).clone()])()


def _like(y, x):
    """Some elements of `y`, in the shape of `x`, so that two layouts meet."""
    return y.flatten().repeat(x.numel() // y.numel() + 1)[: x.numel()].view(x.shape)


def _seeded(r, draw):
    torch.manual_seed(r.randrange(1000))
    return draw()


def _in_inference_mode(r, x, y):
    with torch.inference_mode():
        return (x[_index(r, x)] @ x[0].new_ones(x.shape[-1]) if x.ndim > 2 else x.t().norm()).tolist()


VIEWS = [
    lambda r, x, y: x[_index(r, x)],
    lambda r, x, y: x.data,
    lambda r, x, y: x.view(-1),
    lambda r, x, y: x.reshape(_factored(r, x)),
    lambda r, x, y: x.transpose(_dim(r, x), _dim(r, x)),
    lambda r, x, y: x.unsqueeze(_dim(r, x)),
    lambda r, x, y: x.squeeze(),
    lambda r, x, y: x.contiguous(),
    lambda r, x, y: r.choice(x.chunk(r.randint(2, 3), _dim(r, x))),
    lambda r, x, y: r.choice(x.unbind(_dim(r, x))),
    lambda r, x, y: x.diagonal(r.randint(0, 1)),
    lambda r, x, y: x.unfold(_dim(r, x), 2, 2),
    lambda r, x, y: x.detach().t_(),
    lambda r, x, y: x.view(torch.int64).view(torch.float64),
]
WRITES = [
    _assign,
    _assign_rows,
    _assign_masked,
    _scale_slice,
    _rebind,
    lambda r, x, y: x.mul_(0.9),
    lambda r, x, y: x.add_(_broadcastable(r, x), alpha=0.3),
    lambda r, x, y: x.copy_(_plain(r, x.shape)),
    lambda r, x, y: x.lerp_(_like(y, x), 0.5),
    lambda r, x, y: x.sub_(y.mean()),
    lambda r, x, y: x.div_(x.norm() + 1),
    lambda r, x, y: x.clamp_(-0.5, 0.7),
    lambda r, x, y: x.fill_diagonal_(2),
    lambda r, x, y: x.masked_fill_(_broadcastable(r, x) > 0, 0.1),
    lambda r, x, y: x.index_fill_(0, _rows(r, x), 3),
    lambda r, x, y: x.index_add_(0, torch.arange(len(x)).flip(0), _plain(r, x.shape)),
    lambda r, x, y: x.scatter_(-1, _plain(r, x.shape).argmax(-1, keepdim=True), 0.3),
    lambda r, x, y: x.tril_(),
    lambda r, x, y: x.cumsum_(_dim(r, x)),
    lambda r, x, y: x.renorm_(2, 0, 0.5),
    lambda r, x, y: torch.mul(_like(y, x), 0.5, out=x),
    lambda r, x, y: _plain(r, x.shape).add_(x),
    lambda r, x, y: torch._foreach_mul_([x], [_like(y, x).tanh()]),
    lambda r, x, y: torch._foreach_mul_([x, y.clone()], y.mean().cos()),
    lambda r, x, y: _seeded(r, lambda: x.normal_()),
    lambda r, x, y: _seeded(r, lambda: nn.init.orthogonal_(x)),
]
RESULTS = [
    lambda r, x, y: x * _broadcastable(r, x),
    lambda r, x, y: x + _like(y, x),
    lambda r, x, y: torch.where(x > 0, x, y.max()),
    lambda r, x, y: x.sum(_dim(r, x), keepdim=r.random() < 0.5),
    lambda r, x, y: x.mean(_dim(r, x)),
    lambda r, x, y: x.amin(_dim(r, x)),
    lambda r, x, y: x.max(_dim(r, x)).values,
    lambda r, x, y: x.var(_dim(r, x), correction=0),
    lambda r, x, y: x.norm(dim=_dim(r, x)),
    lambda r, x, y: x.softmax(_dim(r, x)),
    lambda r, x, y: x.sort(_dim(r, x)).values,
    lambda r, x, y: x.flip(_dim(r, x)),
    lambda r, x, y: x @ x.mT / len(x),
    lambda r, x, y: x.mT @ x / len(x),
    lambda r, x, y: F.linear(_plain(r, (2, x.shape[-1])), x, x[..., 0]),
    lambda r, x, y: F.embedding(_rows(r, x), x),
    lambda r, x, y: x[_rows(r, x)],
    lambda r, x, y: x[x > 0.2],
    lambda r, x, y: torch.cat([x.flatten(), y.flatten()]),
    lambda r, x, y: torch.cat([x, x], _dim(r, x)),
    lambda r, x, y: torch.stack([x, _like(y, x)], _dim(r, x)),
    lambda r, x, y: x.expand(2, *x.shape).clone(),
    lambda r, x, y: torch.linalg.svdvals(x),
    lambda r, x, y: x.float().double(),
    lambda r, x, y: x.new_ones(r.choice([x.shape, y.shape])),
    lambda r, x, y: torch.zeros_like(x) + 0,
    lambda r, x, y: x.pow(1),
    lambda r, x, y: copy.deepcopy(x.detach()).clone(memory_format=torch.contiguous_format),
    lambda r, x, y: torch._foreach_add([x, y], [_like(y, x), y])[0],
    lambda r, x, y: _seeded(r, lambda: torch.randn_like(x)),
    lambda r, x, y: torch.sum(x, _dim(r, x), out=x.new_empty(0)),
]
READS = [
    lambda r, x, y: x.norm(r.choice([1, 2, 3, torch.inf, 0])).item(),
    lambda r, x, y: float(x.sum()),
    lambda r, x, y: [int((x > 0).sum()), bool((x > 0.5).any()), bool(x.isfinite().all())],
    lambda r, x, y: [x.max().item(), x.min().item(), x.median().item(), x.std(correction=0).item()],
    lambda r, x, y: x.flatten().dot(_like(y, x).flatten()).item(),
    lambda r, x, y: x.tolist(),
    lambda r, x, y: x.detach().numpy().tolist(),
    lambda r, x, y: [torch.equal(x, x.clone()), torch.allclose(x, _like(y, x) + 1)],
    lambda r, x, y: float(f"{x.mean():.3e}") - float(f"{x.mean().item():.3e}"),
    lambda r, x, y: torch.tensor([x.sum(), y.sum()]).tolist(),
    lambda r, x, y: [norm.item() for norm in torch._foreach_norm([x, y])],
    _in_inference_mode,
]


def _outcome(operation, seed, x, y):
    try:
        return operation(random.Random(seed), x, y)
    except (RuntimeError, ValueError, IndexError, TypeError, ZeroDivisionError) as error:
        return error


def _assert_same(ours, theirs, history):
    if isinstance(ours, torch.Tensor):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), history
        assert ours.is_contiguous() == theirs.is_contiguous(), history
        ours = ours.full_tensor() if hasattr(ours, "full_tensor") else ours
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-7, msg=lambda text: f"{text}\n{history}")


@torch.no_grad()
def run_sequence(parallel, single, seed, length):
    """Returns how many operations ran. Those that plain tensors refuse are left out."""
    choices, history, count = random.Random(seed), [seed], 0
    named = [(name, p, single.get_parameter(name)) for name, p in parallel.named_parameters()]
    originals = [(name, p, q) for name, p, q in named if q.grad is not None]
    originals += [(f"{name}.grad", p.grad, q.grad) for name, p, q in originals]
    pool = choices.sample(originals, 3)
    for step in range(length):
        operation = choices.choice(choices.choice([VIEWS, VIEWS, WRITES, WRITES, RESULTS, READS]))
        first, second, own_seed = choices.choice(pool), choices.choice(pool), choices.random()
        trial = _outcome(operation, own_seed, *copy.deepcopy((first[2].detach(), second[2].detach())))
        if isinstance(trial, Exception):
            continue
        history.append(f"{step} = line {operation.__code__.co_firstlineno} on {first[0]}, {second[0]}")
        theirs = operation(random.Random(own_seed), first[2], second[2])
        ours = _outcome(operation, own_seed, first[1], second[1])
        if isinstance(ours, Exception):
            raise AssertionError(history) from ours
        count += 1
        if theirs is not None:
            _assert_same(ours, theirs, history)
        if isinstance(theirs, torch.Tensor) and 0 < theirs.numel() < 2000 and theirs is not first[2]:
            pool = [*pool[1 - POOL :], (str(step), ours, theirs)]
        if operation in WRITES:
            _, ours, theirs = choices.choice(pool)
            _assert_same(ours, theirs, history)
    for name, ours, theirs in originals + pool:
        _assert_same(ours, theirs, [*history, name])
    return count
