"""No loss that treats rows apart builds whole logits, and each gives the results of one device."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.ir.row_loop import RowLoop
from meshwright.kernels import loss as loss_kernels

CLASSES = 51
SPLIT = {"mesh": mw.Mesh(dp=2, tp=2), "hints": {"head.weight": ("tp", None)}}


def plain(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def z_loss(logits):
    return 0.01 * logits.logsumexp(-1).square().mean()


def capped(logits):
    return 3 * torch.tanh(logits / 3)


def everything(logits, labels):
    logits = capped(logits.float())
    return plain(logits[:, :-1], labels[:, 1:], label_smoothing=0.1) + z_loss(logits)


def by_row(logits, labels):
    return plain(logits, labels, reduction="none").view(labels.shape)


ONE_LOOP = {
    "plain": lambda z, y: plain(z.float(), y),
    "smoothed": lambda z, y: plain(z, y, label_smoothing=0.1),
    "capped": lambda z, y: plain(capped(z), y),
    "z-loss": lambda z, y: plain(z, y) + z_loss(z),
    "shifted": lambda z, y: F.cross_entropy(
        z[..., :-1, :].contiguous().view(-1, CLASSES), y[:, 1:].flatten()
    ),
    "transposed": lambda z, y: F.cross_entropy(z[:, 2:].transpose(1, 2), y[:, :-2]),
    "log_softmax": lambda z, y: -z.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None]).mean(),
    "focal": lambda z, y: ((1 - (-by_row(z, y)).exp()).square() * by_row(z, y)).mean(),
    "root": lambda z, y: plain(capped(z), y).sqrt(),
    "accuracy": lambda z, y: {"loss": plain(z, y), "right": (z.argmax(-1) == y).float().mean()},
    "everything": everything,
}
TWO_LOOPS = {"by sequence": lambda z, y: F.logsigmoid(-0.1 * by_row(z, y).sum(1)).mean()}
NO_LOOP = {
    "centred": lambda z, y: plain(z - z.mean(1, keepdim=True), y),
    "two shifts": lambda z, y: plain(z[:, :-1], y[:, 1:]) + plain(z[:, :-2], y[:, 2:]),
}
LOSSES = ONE_LOOP | TWO_LOOPS | NO_LOOP


class Model(nn.Module):
    def __init__(self, loss, bias=False):
        super().__init__()
        self.table, self.head, self.loss = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES, bias=bias), loss

    def forward(self, ids, labels):
        return self.loss(self.head(self.table(ids).tanh()), labels)


def batch(rows=5, length=7):
    ids, labels = torch.randint(CLASSES, (2, rows, length))
    return ids, labels.masked_fill(labels % 7 == 0, -100)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(loss_kernels, "loss_chunk_rows", lambda features: 4)


def checked(model, **options):
    """Returns the ops of the step, once it is verified."""
    seen, example = [], batch()
    passes = mw.passes.PassManager(mw.passes.STANDARD, watch=lambda name, before, after: seen.append(after))
    plan = mw.plan(model, example, search=False, passes=passes, **options)
    ops = seen[-1].step.ops
    mw.verify(model, example, plan)
    return ops


def whole_logits(ops):
    return [v for op in ops for v in op.outputs if v.shape[-1:] == (CLASSES,) and any(map(is_batch, v.shape))]


def is_batch(size):
    return not isinstance(size, int)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("layout", [{"mesh": mw.Mesh(fsdp=2)}, SPLIT], ids=["whole", "split"])
@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_builds_no_whole_logits(name, layout, bias):
    ops = checked(Model(LOSSES[name], bias), **layout)
    loops = sum(isinstance(op.target, RowLoop) or op.target is loss_kernels.projected_loss for op in ops)
    assert loops == (name in ONE_LOOP) + 2 * (name in TWO_LOOPS)
    assert bool(whole_logits(ops)) == (name in NO_LOOP)


@pytest.mark.parametrize(
    "options",
    [
        SPLIT | {"precision": "bf16"},
        SPLIT | {"precision": "fp16"},
        SPLIT | {"microbatches": 2, "zero": 2},
        {"mesh": mw.Mesh(dp=4, tp=2), "hints": SPLIT["hints"]},
        {"mesh": mw.Mesh(pp=2), "schedule": "zero-bubble", "microbatches": 2},
    ],
    ids=["bf16", "fp16", "microbatches", "an empty rank", "pipeline"],
)
def test_the_loop_suits_other_options(options):
    assert not whole_logits(checked(Model(everything, bias=True), **options))


def test_a_z_loss_over_split_classes_gathers_none():
    example = batch()
    plan = mw.plan(Model(LOSSES["z-loss"]), example, search=False, **SPLIT)
    assert {collective.op for collective in plan.collectives} == {"all_reduce"}


def test_the_weights_gradient_is_summed_over_chunks_in_fp32():
    x, weight = torch.ones(4096, 8).bfloat16(), torch.zeros(8, 8).bfloat16()
    projection = loss_kernels.Projection(x, weight, None, (False, True))
    for chunk in projection.chunks:
        projection.backward(chunk, torch.ones(4, 8).bfloat16())
    assert torch.equal(projection.gradients()[1], torch.full((8, 8), 4096.0).bfloat16())
